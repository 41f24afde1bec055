"""What is legal and fast on each runtime. The first of each choice is the default."""

from dataclasses import dataclass, field
from typing import Any

from algorithms.methods.registry import METHODS

PORTABLE_BLOCKS = (32, 16, 64, 128)
ACTIVATION_FORMATS = {"smoothquant": ("qoperator", "qdq"), "static": ("qdq", "qoperator"), "dynamic": ("qoperator",)}


@dataclass(frozen=True)
class Target:
    provider: str | None  # its name in genai_config.json
    choices: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # a setting that is not here is free
    positive_scales: bool = False
    needs_fp16: bool = False  # for its fused attention, so a checkpoint's graph is built so
    # In place of `choices`, for the methods that quantize activations.
    activation_choices: dict[str, tuple[Any, ...]] = field(
        default_factory=lambda: {"format": ("qdq",), "weight_type": ("int8", "uint8", "safe")}
    )

    def choices_for(self, method: str) -> dict[str, tuple[Any, ...]]:
        if method not in METHODS or not METHODS[method].activations:
            return {"format": ("nbits", "qdq")} | self.choices
        return self.choices | {"bits": (8,), "format": ACTIVATION_FORMATS[method]} | self.activation_choices


LEVEL_0_FIRST = (0, 1, 2, 3, 4)
TARGETS = {
    "cpu": Target(None, activation_choices={}),
    "cuda": Target("cuda", {"block_size": PORTABLE_BLOCKS, "accuracy_level": LEVEL_0_FIRST}, needs_fp16=True),
    "webgpu": Target(
        "webgpu", {"block_size": PORTABLE_BLOCKS, "format": ("nbits",), "bits": (4, 8), "zero_points": ("integer",)}
    ),
    # DirectML has no GatherBlockQuantized.
    "dml": Target(
        "dml",
        {
            "block_size": PORTABLE_BLOCKS,
            "accuracy_level": LEVEL_0_FIRST,
            "head_bits": ("float", 8, 4),
            "bits": (4, 8),
            "zero_points": ("integer",),
        },
        needs_fp16=True,
    ),
    # TensorRT takes blocks only of signed 4-bit weights.
    "tensorrt": Target(
        "NvTensorRtRtx",
        {
            "format": ("qdq",),
            "bits": (4,),
            "symmetric": (True,),
            "block_size": (128, 64),
            "head_bits": ("float", 4),
            "accuracy_level": (0,),
        },
        positive_scales=True,
        needs_fp16=True,
        activation_choices={"format": ("qdq",), "activations": ("int8", "fp8"), "weight_type": ("int8",)},
    ),
}
