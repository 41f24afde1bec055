"""usage: llm_compressor.py quantize CHECKPOINT TOKENS.parquet OUTPUT, or kl CHECKPOINT OUTPUT TOKENS.parquet

Its best recipe is GPTQ with the `imatrix_mse` observer.
Run it in an environment of its own, with llmcompressor 0.15. Its output is a PyTorch checkpoint, not ONNX.
"""

import json
import sys

import pyarrow.parquet as pq
import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

SAMPLES, LENGTH, JUDGED_ROWS = 16, 512, 8


def quantize(checkpoint: str, tokens: str, output: str) -> None:
    rows = pq.read_table(tokens)["input_ids"].to_pylist()[:SAMPLES]
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    grid = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 32}
    scheme = {"targets": ["Linear"], "weights": grid | {"observer": "imatrix_mse"}}
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(checkpoint),
        dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * LENGTH] * len(rows)}),
        recipe=GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head"]),
        num_calibration_samples=len(rows),
        max_seq_length=LENGTH,
        shuffle_calibration_samples=False,
    )
    model.save_pretrained(output)


def kl(checkpoint: str, output: str, tokens: str) -> None:
    models = [AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (checkpoint, output)]
    figures = []
    with torch.no_grad():
        for row in pq.read_table(tokens)["input_ids"].to_pylist()[:JUDGED_ROWS]:
            p, q = (model(torch.tensor([row])).logits[0, :-1].log_softmax(-1) for model in models)
            figures.append(float((p.exp() * (p - q)).sum(-1).mean()))
    print(json.dumps({"kl": sum(figures) / len(figures)}))


if __name__ == "__main__":
    (quantize if sys.argv[1] == "quantize" else kl)(*sys.argv[2:])
