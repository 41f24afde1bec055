"""The tensors that a quantized weight is stored as, in each form."""

import math

import ml_dtypes
import numpy as np

from shards.spec import Weight

UINT8 = np.dtype(np.uint8)
# By bits and symmetry. DequantizeLinear's default zero point is 0, so a symmetric grid needs a signed type.
QDQ_TYPES = {
    (2, False): ml_dtypes.uint2,
    (2, True): ml_dtypes.int2,
    (4, False): ml_dtypes.uint4,
    (4, True): ml_dtypes.int4,
    (8, False): np.uint8,
    (8, True): np.int8,
}
Layout = dict[str, tuple[np.dtype, tuple[int, ...]]]


def layout(weight: Weight) -> Layout:
    """Each stored part's type and shape, in the order of the operator's inputs."""
    if linear := weight.linear:
        shape = weight.kernel or ((weight.n, weight.k) if weight.by_rows else (weight.k, weight.n))
        grids = (weight.n,) if linear.per_channel else ()
        return {"codes": (linear.dtype, shape), "scales": (np.dtype(np.float32), grids), "zeros": (linear.dtype, grids)}
    if weight.form != "qdq":
        return by_column(weight)
    grid = weight.grid
    code_type, shape = np.dtype(QDQ_TYPES[grid.bits, grid.symmetric]), (grid.blocks(weight.k), weight.n)
    parts: Layout = {"codes": (code_type, (weight.k, weight.n)), "scales": (grid.scale_type, shape)}
    return parts if grid.symmetric else parts | {"zeros": (code_type, shape)}


def by_column(weight: Weight) -> Layout:
    """The layout of MatMulNBits, whose bytes GatherBlockQuantized and QMoE share."""
    grid, n = weight.grid, weight.n
    blocks = grid.blocks(weight.k)
    parts: Layout = {
        "codes": (UINT8, (n, blocks, grid.block_size * grid.bits // 8)),
        "scales": (grid.scale_type, (n, blocks)),
    }
    if grid.float_zeros:
        return parts | {"zeros": parts["scales"]}
    return parts if grid.symmetric else parts | {"zeros": (UINT8, (n, -(-blocks * grid.bits // 8)))}


def size(weight: Weight) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in by_column(weight).values())
