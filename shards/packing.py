"""Fill the tensors of MatMulNBits from integer codes."""

import numpy as np

from algorithms.grid import Quantized
from algorithms.packing import pack_columns
from shards.nbits import layout
from shards.spec import Weight


def allocate(weight: Weight) -> dict[str, np.ndarray]:
    return {part: np.empty(shape, dtype) for part, (dtype, shape) in layout(weight).items()}


def pack_into(
    parts: dict[str, np.ndarray], piece: Quantized, bits: int, first_block: int = 0, first_column: int = 0
) -> None:
    """Store a rectangle of a weight. `first_block` must fall on a whole byte of zero points."""
    blocks, _, n = piece.codes.shape
    columns = slice(first_column, first_column + n)
    where = (columns, slice(first_block, first_block + blocks))
    parts["codes"][where] = pack_columns(piece.codes.reshape(-1, n), bits).reshape(n, blocks, -1)
    parts["scales"][where] = piece.scales.T
    if "zeros" in parts:
        zeros = pack_columns(piece.zeros, bits)
        first_byte = first_block * bits // 8
        parts["zeros"][columns, first_byte : first_byte + zeros.shape[1]] = zeros
