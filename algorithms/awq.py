"""AWQ (Lin et al., 2023): equalize the channels, clip each block, and round to nearest.

Both searches read the Gram matrix, so their cost does not grow with the tokens.
"""

from collections.abc import Sequence

import numpy as np

from algorithms.device import CPU, Device
from algorithms.equalize import channel_gains, weight_energy
from algorithms.fitting import range_search, round_to_nearest
from algorithms.gram import Gram
from algorithms.grid import Grid, Quantized
from algorithms.tiles import column_tiles, for_each, sample_of

EXPONENTS = (0.2, 0.3, 0.4, 0.5, 0.65)
SEARCHED_COLUMNS = 64  # of each weight
# A channel that was quiet in calibration may not be on other text.
MEDIAN_SHARE = 0.3


def gains(gram: Gram, weights: Sequence[np.ndarray], grid: Grid) -> np.ndarray:
    """Those of the exponent that leaves the least error in the site's output."""
    sample = np.concatenate([W[:, sample_of(W.shape[1], SEARCHED_COLUMNS)] for W in weights], axis=1)
    energy, sizes = gram.energy, weight_energy(weights)
    candidates = [channel_gains(energy, sizes, exponent, exponent) for exponent in EXPONENTS]
    errors = [
        Solver(gram, tried, grid.block_size).quantize(sample, grid).values(len(sample)) / tried[:, None] - sample
        for tried in candidates
    ]
    losses = gram.losses(np.concatenate(errors, axis=1)).reshape(len(candidates), -1).sum(axis=1)
    return candidates[losses.argmin()]


class Solver:
    def __init__(self, gram: Gram, gains: np.ndarray, block_size: int, device: Device = CPU) -> None:
        energy = gram.energy / gains**2
        importance = energy + MEDIAN_SHARE * np.median(energy[energy > 0])
        self._gains, self._importance, self._threads = gains[:, None], importance / importance.max(), device.threads

    def quantize(self, W: np.ndarray, grid: Grid) -> Quantized:
        """Round `gains * W`."""
        result = Quantized.empty(grid, *W.shape)

        def round_tile(columns: slice) -> None:
            result[columns] = round_to_nearest(W[:, columns] * self._gains, grid, range_search(grid), self._importance)

        for_each(round_tile, column_tiles(W.shape[1]), self._threads)
        return result
