"""Channel equalization: give busy input channels larger weights, and so a finer grid (after AWQ, Lin et al., 2023)."""

from collections.abc import Iterable

import numpy as np

EXPONENT = 0.25
# Keeps an almost dead channel from flattening its block, and fp16 activations from overflowing.
LIMIT = 16.0


def channel_gains(energy: np.ndarray, weights: Iterable[np.ndarray]) -> np.ndarray:
    """What to multiply each row of a site's weights by, and so to divide its activation by."""
    weight_energy = sum(np.einsum("kn,kn->k", W, W).astype(np.float64) for W in weights)
    live = (energy > 0) & (weight_energy > 0) & np.isfinite(weight_energy)
    gains = np.ones(len(energy), np.float32)
    if live.any():
        logs = EXPONENT / 2 * np.log(energy[live] / np.asarray(weight_energy)[live])
        gains[live] = np.clip(np.exp(logs - logs.mean()), 1 / LIMIT, LIMIT)
    return gains
