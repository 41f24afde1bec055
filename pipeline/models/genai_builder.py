"""Run the onnxruntime-genai builder in a process of its own: `python genai_builder.py CHECKPOINT OUTPUT CACHE`.

Its command line crashes on Python 3.14, so this calls its Python API. A failure ends standard error with its cause.
"""

import sys
from collections.abc import Collection
from typing import Any

from onnxruntime_genai.models import builder
from transformers import PreTrainedModel

NAMES_SHOWN = 3


def refuse_incomplete_checkpoints() -> None:
    """transformers fills a tensor that it cannot find with random values, and only logs that."""
    load = PreTrainedModel.from_pretrained.__func__  # type: ignore[attr-defined]

    def load_whole(cls: type[PreTrainedModel], *arguments: Any, **options: Any) -> PreTrainedModel:
        model, found = load(cls, *arguments, **options, output_loading_info=True, ignore_mismatched_sizes=True)
        missing, unknown = found["missing_keys"], found["unexpected_keys"]
        if not missing:
            # Another task's head beside the model changes nothing. A tensor inside it would have.
            unknown = [name for name in unknown if name.startswith((f"{model.base_model_prefix}.", "lm_head."))]
        faults = {
            "it lacks": missing,
            f"{cls.__name__} has no place for": unknown,
            "config.json gives another shape to": [name for name, *_ in found["mismatched_keys"]],
        }
        if causes := [f"{fault} {_listed(names)}" for fault, names in faults.items() if names]:
            sys.exit("; ".join(causes))
        return model

    PreTrainedModel.from_pretrained = classmethod(load_whole)  # type: ignore[assignment, method-assign]


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(map(repr, sorted(names)[:NAMES_SHOWN]))
    return f"{shown} and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else shown


def convert(checkpoint: str, output: str, cache: str) -> None:
    refuse_incomplete_checkpoints()
    arguments = (None, checkpoint, output, "fp32", "cpu", cache)
    # The builder would otherwise run Python files that a checkpoint's config names.
    options = builder.parse_extra_options(*arguments, ["hf_token=false", "hf_remote=false"])
    builder.create_model(*arguments, **options)


if __name__ == "__main__":
    convert(*sys.argv[1:])
