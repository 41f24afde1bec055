"""AWQ (Lin et al., 2023): equalize the channels, clip each block, and round to nearest.

Both searches read the Hessian, so their cost does not grow with the tokens.
"""

from collections.abc import Sequence

import numpy as np

from algorithms.compute.device import CPU, Device
from algorithms.compute.tiles import column_tiles, for_each, sample_of
from algorithms.grids.grid import Grid, Quantized
from algorithms.solver.equalize import channel_gains, weight_energy
from algorithms.solver.fitting import range_search, round_to_nearest
from algorithms.statistics.hessian import Hessian

EXPONENTS = (0.2, 0.3, 0.4, 0.5, 0.65)
SEARCHED_COLUMNS = 64  # of each weight
# A channel that was quiet in calibration may not be on other text.
MEDIAN_SHARE = 0.3


def gains(hessian: Hessian, weights: Sequence[np.ndarray], grid: Grid) -> np.ndarray:
    """Those of the exponent that leaves the least error in the site's output."""
    sample = np.concatenate([W[:, sample_of(W.shape[1], SEARCHED_COLUMNS)] for W in weights], axis=1)
    energy, sizes = hessian.energy, weight_energy(weights)
    candidates = [channel_gains(energy, sizes, exponent, exponent) for exponent in EXPONENTS]
    errors = [
        Solver(hessian, tried, grid.block_size).quantize(sample, grid).values(len(sample)) / tried[:, None] - sample
        for tried in candidates
    ]
    losses = hessian.losses(np.concatenate(errors, axis=1)).reshape(len(candidates), -1).sum(axis=1)
    return candidates[losses.argmin()]


class Solver:
    def __init__(self, hessian: Hessian, gains: np.ndarray, block_size: int, device: Device = CPU) -> None:
        energy = hessian.energy / gains**2
        importance = energy + MEDIAN_SHARE * np.median(energy[energy > 0])
        self._gains, self._importance, self._threads = gains[:, None], importance / importance.max(), device.threads

    def quantize(self, W: np.ndarray, grid: Grid) -> Quantized:
        """Round `gains * W`."""
        result = Quantized.empty(grid, *W.shape)

        def round_tile(columns: slice) -> None:
            result[columns] = round_to_nearest(W[:, columns] * self._gains, grid, range_search(grid), self._importance)

        for_each(round_tile, column_tiles(W.shape[1]), self._threads)
        return result
