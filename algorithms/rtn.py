"""Round to nearest: every block on its min-max grid, with no data."""

import numpy as np

from algorithms import kernels
from algorithms.fitting import fit
from algorithms.grid import Grid, Quantized


def quantize(W: np.ndarray, grid: Grid) -> Quantized:
    blocks = grid.padded(W).reshape(-1, grid.block_size, W.shape[1])
    scales, zeros = fit(blocks, grid)
    codes = np.empty(blocks.shape, np.uint8)
    kernels.round_blocks(blocks, scales, zeros, np.float32(grid.top), codes)
    return Quantized(codes, scales, zeros)
