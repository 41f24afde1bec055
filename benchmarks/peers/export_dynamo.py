"""usage: export_dynamo.py CHECKPOINT OUTPUT. Export a decoder, without a cache, by torch's dynamo exporter.

Run it in an environment of its own, with transformers 4.57 and onnxscript.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


class Logits(torch.nn.Module):
    def __init__(self, checkpoint: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, attn_implementation="eager")

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, position_ids: torch.Tensor
    ) -> torch.Tensor:
        return self.model(input_ids, attention_mask, position_ids, use_cache=False).logits


def main(checkpoint: str, output: str) -> None:
    ids, axes = torch.arange(16).repeat(2, 1), {0: "batch", 1: "length"}
    Path(output).mkdir()
    example = (ids, torch.ones_like(ids), ids.clone())
    path = Path(output, "model.onnx")
    torch.onnx.export(Logits(checkpoint).eval(), example, path, dynamic_shapes=[axes] * 3, output_names=["logits"])


if __name__ == "__main__":
    main(*sys.argv[1:])
