"""usage: awkward_checkpoints.py CHECKPOINT FOLDER

Writes two checkpoints for the exporters, of shapes that the small real models lack. They are only good for timing.
"""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig

VOCABULARY = 151_936
SHAPES: dict[str, Any] = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 384}
SHAPES |= {"num_hidden_layers": 4, "hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4}


def main(checkpoint: str, folder: str) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    wordy = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    wordy.resize_token_embeddings(VOCABULARY)
    routed = AutoModelForCausalLM.from_config(Qwen3MoeConfig(vocab_size=len(tokenizer), **SHAPES))
    for name, model in {"vocabulary": wordy, "experts": routed}.items():
        model.save_pretrained(f"{folder}/{name}")
        tokenizer.save_pretrained(f"{folder}/{name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
