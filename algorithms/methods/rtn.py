"""Round to nearest: every block on its min-max grid, with no data."""

import numpy as np

from algorithms.grids.grid import Grid, Quantized
from algorithms.solver.fitting import MIN_MAX, round_to_nearest


def quantize(W: np.ndarray, grid: Grid) -> Quantized:
    return round_to_nearest(W, grid, MIN_MAX)
