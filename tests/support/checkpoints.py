"""A small safetensors checkpoint. `python -m tests.support.checkpoints FOLDER` writes it."""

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


if __name__ == "__main__":
    llama(Path(sys.argv[1]))
