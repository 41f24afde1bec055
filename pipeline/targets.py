"""What is legal and fast on each runtime. The first of each choice is the default."""

from dataclasses import dataclass, field
from typing import Any

PORTABLE_BLOCKS = (32, 16, 64, 128)


@dataclass(frozen=True)
class Target:
    provider: str | None  # its name in genai_config.json
    choices: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # a setting that is not here is free
    positive_scales: bool = False


LEVEL_0_FIRST = (0, 1, 2, 3, 4)
TARGETS = {
    "cpu": Target(None),
    "cuda": Target("cuda", {"block_size": PORTABLE_BLOCKS, "accuracy_level": LEVEL_0_FIRST}),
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
    ),
}
