"""Fill a weight's stored tensors from integer codes, a rectangle at a time."""

import numpy as np

from algorithms.grid import Quantized
from algorithms.packing import pack_columns
from shards.layout import by_column
from shards.spec import Weight


class ColumnPacker:
    """For MatMulNBits, GatherBlockQuantized and QMoE."""

    def __init__(self, weight: Weight) -> None:
        self._bits = weight.grid.bits
        self._parts = {part: np.empty(shape, dtype) for part, (dtype, shape) in by_column(weight).items()}

    def put(self, piece: Quantized, first_block: int = 0, first_column: int = 0) -> None:
        """`first_block` must fall on a whole byte of zero points."""
        parts, (blocks, _, n) = self._parts, piece.codes.shape
        columns = slice(first_column, first_column + n)
        where = (columns, slice(first_block, first_block + blocks))
        parts["codes"][where] = pack_columns(piece.codes.reshape(-1, n), self._bits).reshape(n, blocks, -1)
        parts["scales"][where] = piece.scales.T
        if "zeros" in parts:
            zeros = pack_columns(piece.zeros, self._bits)
            first_byte = first_block * self._bits // 8
            parts["zeros"][columns, first_byte : first_byte + zeros.shape[1]] = zeros

    def parts(self) -> dict[str, np.ndarray]:
        return self._parts


class FlatPacker:
    """For DequantizeLinear, whose 4-bit tensors are packed straight through, with no padding after a row."""

    def __init__(self, weight: Weight) -> None:
        self._weight, grid = weight, weight.grid
        shape = (grid.blocks(weight.k), weight.n)
        self._codes = np.empty((shape[0], grid.block_size, weight.n), np.uint8)
        self._scales, self._zeros = np.empty(shape, grid.scale_type), np.empty(shape, np.uint8)

    def put(self, piece: Quantized, first_block: int = 0, first_column: int = 0) -> None:
        blocks, _, n = piece.codes.shape
        where = (slice(first_block, first_block + blocks), ..., slice(first_column, first_column + n))
        self._codes[where], self._scales[where], self._zeros[where] = piece.codes, piece.scales, piece.zeros

    def parts(self) -> dict[str, np.ndarray]:
        grid = self._weight.grid
        codes = self._codes.reshape(-1, self._weight.n)[: self._weight.k]
        if grid.symmetric:  # flipping the top bit subtracts the middle code, in two's complement
            return {"codes": self._flat(codes ^ np.uint8(2 ** (grid.bits - 1))), "scales": self._scales}
        return {"codes": self._flat(codes), "scales": self._scales, "zeros": self._flat(self._zeros)}

    def _flat(self, codes: np.ndarray) -> np.ndarray:
        if self._weight.grid.bits == 8:
            return codes
        flat = codes.reshape(-1)
        packed = flat[::2].copy()
        packed[: len(flat) // 2] |= flat[1::2] << 4
        return packed


def packer_for(weight: Weight) -> ColumnPacker | FlatPacker:
    return FlatPacker(weight) if weight.form == "qdq" else ColumnPacker(weight)
