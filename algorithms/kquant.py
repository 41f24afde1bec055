"""After llama.cpp's k-quants: each block's range is searched with large weights counting for more. It needs no data."""

import numpy as np

from algorithms.fitting import range_search, round_to_nearest
from algorithms.grid import Grid, Quantized


def quantize(W: np.ndarray, grid: Grid) -> Quantized:
    return round_to_nearest(W, grid, range_search(grid, by_magnitude=True))
