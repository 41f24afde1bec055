"""The tensor layout of MatMulNBits, which GatherBlockQuantized shares."""

import math

import numpy as np

from shards.spec import Weight

UINT8 = np.dtype(np.uint8)


def layout(weight: Weight) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
    """Each stored part's type and shape, in the order of the operator's inputs."""
    grid, n = weight.grid, weight.n
    blocks = grid.blocks(weight.k)
    parts: dict[str, tuple[np.dtype, tuple[int, ...]]] = {
        "codes": (UINT8, (n, blocks, grid.block_size * grid.bits // 8)),
        "scales": (grid.scale_type, (n, blocks)),
    }
    if not grid.symmetric:
        parts["zeros"] = (UINT8, (n, -(-blocks * grid.bits // 8)))
    return parts


def size(weight: Weight) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in layout(weight).values())
