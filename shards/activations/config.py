"""The settings of a method that quantizes activations."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from algorithms.grids.linear import FP8, TYPES, Linear
from algorithms.statistics.histogram import Histogram
from algorithms.statistics.ranges import choose_range
from shards.activations.operator_table import QUANTIZABLE
from shards.errors import InputError

ALL = "all"


@dataclass(frozen=True)
class ActivationConfig:
    method: str
    is_qdq: bool
    activations: str
    weight_type: str
    symmetric: bool
    per_channel: bool
    ranges: str
    percentile: float
    strength: float | None
    operators: tuple[str, ...]  # those to quantize; with none, each is where that pays

    def __post_init__(self) -> None:
        if (unknown := next((name for name in self.operators if name not in (ALL, *QUANTIZABLE)), None)) is not None:
            remedy = f"Use {ALL}, or some of {', '.join(QUANTIZABLE)}."
            raise InputError(f"--operators cannot have {unknown[:60]!r}.", remedy)

    @property
    def grid(self) -> Linear:
        """That of the activations."""
        return Linear(TYPES[self.activations], self.symmetric or self.is_fp8)

    @property
    def opset(self) -> int:
        """The first with a scale for each channel, with FP8, or with 16 bits."""
        return 13 if self.is_bytes else 19 if self.is_fp8 else 21

    @property
    def is_fp8(self) -> bool:
        return self.activations == "fp8"

    @property
    def is_bytes(self) -> bool:
        """Whether ONNX Runtime has integer operators for its types."""
        return self.activations in ("uint8", "int8")

    @property
    def is_dynamic(self) -> bool:
        return self.method == "dynamic"

    @property
    def is_static(self) -> bool:
        return self.method == "static"

    @property
    def smooths(self) -> bool:
        return self.method == "smoothquant"

    def names(self, op_type: str) -> bool:
        return ALL in self.operators or op_type in self.operators

    def ranges_of(self, histograms: Mapping[str, Histogram]) -> dict[str, list[float]]:
        form = self.ranges, self.grid.steps, self.grid.symmetric, self.percentile
        return {name: [*choose_range(seen, *form)] for name, seen in histograms.items() if seen.finite}

    def weight_grid(self, kernel: tuple[int, ...]) -> Linear:
        """`kernel` is the size of a convolution's window."""
        grid = Linear(FP8 if self.is_fp8 else TYPES["int8"], True, self.per_channel, taps=math.prod(kernel))
        if self.weight_type == "uint8":  # the convolution kernels take one zero point for all channels
            return replace(grid, dtype=TYPES["uint8"], symmetric=self.symmetric or bool(kernel))
        return replace(grid, paired=self.weight_type == "safe" and self.is_bytes)
