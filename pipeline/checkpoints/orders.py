"""What goes to the builders' process, and what comes back."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shards.recipes import Recipe


@dataclass(frozen=True)
class Order:
    files: dict[str, bytes]  # the configs and the tokenizer
    tensors: Mapping[str, Recipe]
    provider: str  # as genai_config.json names it
    is_fp16: bool  # whether the decoder is built so
    ends_in_fp16: bool  # whether the output will be, so that its other graphs must be built so
    wants_fellows: bool  # a multimodal model's vision and embedding graphs


@dataclass(frozen=True)
class Built:
    graphs: dict[str, bytes]  # the decoder's comes first
    made: bytes  # the tensors that are not the checkpoint's, end to end
    files: dict[str, bytes]  # configs and the tokenizer, as the runtime wants them
    notes: list[str]  # for the user, such as of a part that was left out


@dataclass(frozen=True)
class Workshop:
    """What a builder works with."""

    order: Order
    model: Any  # of transformers, with traced weights
    folder: Path  # holds the order's files
    output: Path  # gets the builder's configs
