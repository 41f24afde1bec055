"""The integer grid that weights are rounded to, and a weight on that grid."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Grid:
    """Each run of `block_size` input channels in a column has its own scale and zero point."""

    bits: int
    block_size: int
    symmetric: bool
    scale_type: np.dtype
    positive: bool = False  # whether a symmetric grid must do without negative scales
    float_zeros: bool = False  # whether zero points may lie between codes

    @property
    def top(self) -> int:
        return 2**self.bits - 1

    def blocks(self, channels: int) -> int:
        return -(-channels // self.block_size)

    def padded(self, W: np.ndarray) -> np.ndarray:
        """`W` in fp32, filled with zero rows to whole blocks. Every grid holds zero, so they change no fit."""
        missing = -len(W) % self.block_size
        return np.ascontiguousarray(np.pad(W, ((0, missing), (0, 0))) if missing else W, dtype=np.float32)


@dataclass(frozen=True)
class Quantized:
    """A weight as `(codes - zeros) * scales`."""

    codes: np.ndarray  # uint8 [blocks, block_size, N]
    scales: np.ndarray  # fp32 [blocks, N], each exactly representable in the grid's scale type
    zeros: np.ndarray  # fp32 [blocks, N], whole numbers unless the grid has float zero points

    @classmethod
    def empty(cls, grid: Grid, k: int, n: int) -> "Quantized":
        shape = (grid.blocks(k), n)
        codes = np.empty((shape[0], grid.block_size, n), np.uint8)
        return cls(codes, np.empty(shape, np.float32), np.empty(shape, np.float32))

    def __getitem__(self, columns: slice) -> "Quantized":
        return Quantized(self.codes[..., columns], self.scales[:, columns], self.zeros[:, columns])

    def __setitem__(self, columns: slice, piece: "Quantized") -> None:
        self.codes[..., columns], self.scales[:, columns] = piece.codes, piece.scales
        self.zeros[:, columns] = piece.zeros

    def values(self, k: int) -> np.ndarray:
        """The `[K, N]` matrix that the codes stand for."""
        values = self.codes - self.zeros[:, None]
        values *= self.scales[:, None]
        return values.reshape(-1, values.shape[2])[:k]
