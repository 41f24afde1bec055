"""Fill a weight's stored tensors from integer codes, a rectangle at a time; and read them back."""

from collections.abc import Mapping

import numpy as np

from algorithms.grids.grid import Quantized
from algorithms.grids.packing import pack_columns, unpack_rows
from shards.spec import Weight
from shards.weights.layout import by_column


class ColumnPacker:
    """For MatMulNBits, GatherBlockQuantized and QMoE."""

    def __init__(self, weight: Weight) -> None:
        self._bits, self._float_zeros = weight.grid.bits, weight.grid.float_zeros
        self._parts = {part: np.empty(shape, dtype) for part, (dtype, shape) in by_column(weight).items()}

    def put(self, piece: Quantized, first_block: int = 0, first_column: int = 0) -> None:
        """`first_block` must fall on a whole byte of zero points."""
        parts, (blocks, _, n) = self._parts, piece.codes.shape
        columns = slice(first_column, first_column + n)
        where = (columns, slice(first_block, first_block + blocks))
        parts["codes"][where] = pack_columns(piece.codes.reshape(-1, n), self._bits).reshape(n, blocks, -1)
        parts["scales"][where] = piece.scales.T
        if self._float_zeros:
            parts["zeros"][where] = piece.zeros.T
        elif "zeros" in parts:
            zeros = pack_columns(piece.zeros.astype(np.uint8), self._bits)
            first_byte = first_block * self._bits // 8
            parts["zeros"][columns, first_byte : first_byte + zeros.shape[1]] = zeros

    def parts(self) -> dict[str, np.ndarray]:
        return self._parts


class FlatPacker:
    """For DequantizeLinear, whose narrow tensors are packed straight through, with no padding after a row."""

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
        bits, flat = self._weight.grid.bits, codes.reshape(-1)
        packed = flat[:: 8 // bits].copy()
        for place in range(1, 8 // bits):
            later = flat[place :: 8 // bits]
            packed[: len(later)] |= later << place * bits
        return packed


def packer_for(weight: Weight) -> ColumnPacker | FlatPacker:
    return FlatPacker(weight) if weight.form == "qdq" else ColumnPacker(weight)


def unpacked(weight: Weight, parts: Mapping[str, np.ndarray]) -> np.ndarray:
    """The `[K, N]` values that a weight's stored bytes stand for. Its zero points must be whole."""
    grid, n, blocks = weight.grid, weight.n, weight.grid.blocks(weight.k)
    is_flat, middle = weight.form == "qdq", np.uint8(2 ** (grid.bits - 1))

    def codes_of(part: str, rows: int) -> np.ndarray:
        if is_flat:
            return unpack_rows(parts[part][None], grid.bits, rows * n).reshape(rows, n)
        return unpack_rows(parts[part].reshape(n, -1), grid.bits, rows).T

    codes = codes_of("codes", weight.k) ^ (middle if is_flat and grid.symmetric else np.uint8(0))
    scales = parts["scales"].view(grid.scale_type).astype(np.float32)
    scales = scales.reshape(blocks, n) if is_flat else scales.reshape(n, blocks).T
    zeros = np.full((blocks, n), middle) if grid.symmetric else codes_of("zeros", blocks)
    return Quantized(grid.padded(codes).reshape(blocks, -1, n), scales, zeros.astype(np.float32)).values(weight.k)
