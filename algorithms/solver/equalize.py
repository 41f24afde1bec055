"""Channel equalization: give busy input channels larger weights, and so a finer grid (after AWQ, Lin et al., 2023)."""

from collections.abc import Iterable

import numpy as np

# Keeps an almost dead channel from flattening its block, and fp16 activations from overflowing.
LIMIT = 16.0


def weight_energy(weights: Iterable[np.ndarray]) -> np.ndarray:
    """Each input channel's sum of squares, over all of a site's weights."""
    return np.array([np.einsum("kn,kn->k", W, W) for W in weights], np.float64).sum(axis=0)


def channel_gains(energy: np.ndarray, sizes: np.ndarray, exponent: float, size_exponent: float) -> np.ndarray:
    """What to multiply each row of a site's weights by, and so to divide its activation by.

    It is the activation's rms to `exponent`, over the weights' rms to `size_exponent`. `sizes` is their energy.
    """
    live = (energy > 0) & (sizes > 0) & np.isfinite(sizes)
    gains = np.ones(len(energy), np.float32)
    if live.any():
        logs = (exponent * np.log(energy[live]) - size_exponent * np.log(sizes[live])) / 2
        gains[live] = np.clip(np.exp(logs - logs.mean()), 1 / LIMIT, LIMIT)
    return gains
