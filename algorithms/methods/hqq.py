"""After HQQ (Badri and Shaji, 2023): fit each block's grid to its weights alone, and then move its zero point.

The paper's robust loss is plain squared error for errors as small as rounding leaves, so that is what is minimised.
A whole zero point cannot move by so little, and its scale is searched instead.
"""

import numpy as np

from algorithms.compute.device import CPU
from algorithms.grids.grid import Grid, Quantized
from algorithms.solver.fitting import as_stored, range_search, round_to_nearest

ALTERNATIONS = 2


def quantize(W: np.ndarray, grid: Grid) -> Quantized:
    result = round_to_nearest(W, grid, range_search(grid))
    if grid.float_zeros:
        blocks = grid.padded(W).reshape(result.codes.shape)
        centres = blocks.mean(axis=1) / result.scales
        for _ in range(ALTERNATIONS):
            result.zeros[:] = as_stored(result.codes.mean(axis=1, dtype=np.float32) - centres, grid.scale_type)
            CPU.kernels.round_blocks(blocks, result.scales, result.zeros, np.float32(grid.top), result.codes)
    return result
