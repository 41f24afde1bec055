"""After HQQ (Badri and Shaji, 2023): the grid with the least absolute error, found by search. It needs no data."""

import numpy as np

from algorithms.fitting import range_search, round_to_nearest
from algorithms.grid import Grid, Quantized
from algorithms.kernels import ABSOLUTE


def quantize(W: np.ndarray, grid: Grid) -> Quantized:
    return round_to_nearest(W, grid, range_search(grid, ABSOLUTE))
