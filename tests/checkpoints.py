"""A small safetensors checkpoint. `python -m tests.checkpoints FOLDER` writes it."""

import sys
from pathlib import Path

from tests import graphs


def llama(folder):
    import torch
    import transformers
    from tokenizers import Tokenizer, models

    torch.manual_seed(0)
    shapes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=graphs.VOCABULARY, max_position_embeddings=256, **shapes)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(index): index for index in range(graphs.VOCABULARY)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    llama(Path(sys.argv[1]))
