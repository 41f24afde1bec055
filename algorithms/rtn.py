"""Round to nearest: every block on its min-max grid, with no data."""

import numpy as np

from algorithms import kernels
from algorithms.fitting import MIN_MAX, Fitter
from algorithms.grid import Grid, Quantized


def quantize(W: np.ndarray, grid: Grid) -> Quantized:
    blocks = grid.padded(W).reshape(-1, grid.block_size, W.shape[1])
    scales, zeros = Fitter(grid, MIN_MAX).fit(blocks, np.ones(blocks.shape[:2], np.float32))
    codes = np.empty(blocks.shape, np.uint8)
    kernels.round_blocks(blocks, scales, zeros, np.float32(grid.top), codes)
    return Quantized(codes, scales, zeros)
