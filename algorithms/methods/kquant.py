"""After llama.cpp's k-quants: each block's range is searched with large weights counting for more. It needs no data."""

import numpy as np

from algorithms.grids.grid import Grid, Quantized
from algorithms.solver.fitting import range_search, round_to_nearest


def quantize(W: np.ndarray, grid: Grid) -> Quantized:
    return round_to_nearest(W, grid, range_search(grid, by_magnitude=True))
