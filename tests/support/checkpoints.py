"""A small safetensors checkpoint. `python -m tests.support.checkpoints FOLDER` writes it."""

import json
import shutil
import sys
from pathlib import Path

from tests.support import speakers


def llama(folder):
    """Trained for a moment, since the gate refuses a model that only guesses."""
    import torch
    import transformers

    torch.manual_seed(0)
    shapes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=speakers.VOCABULARY, max_position_embeddings=256, **shapes)
    model, text = transformers.LlamaForCausalLM(config), torch.tensor(speakers.training_ids())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(20):
        rows = text[torch.randint(len(text) - 64, (8, 1)) + torch.arange(64)]
        optimizer.zero_grad()
        model(rows, labels=rows).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer = speakers.byte_tokenizer()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=speakers.TEMPLATE).save_pretrained(
        folder
    )
    return folder


def edited(checkpoint, folder, edit=None, **settings):
    """A copy. `edit` changes its dictionary of torch tensors, and `settings` go into its config."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(shutil.copytree(checkpoint, folder) / "model.safetensors")
    if edit:
        edit(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return folder


def reference_logits(model, ids):
    """Those of transformers, for a model or its folder."""
    import torch
    import transformers

    if isinstance(model, Path):
        model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return model(input_ids=torch.tensor([list(ids)]), use_cache=False).logits[0].numpy()


if __name__ == "__main__":
    llama(Path(sys.argv[1]))
