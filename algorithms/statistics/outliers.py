"""Find the tokens that dwarf the others, by their size, wherever they stand.

An attention sink can have thousands of times the norm of an ordinary token, and so millions of times its say in a sum
of squares. The model's next norm divides that size out again, so its errors matter far less than such a sum says.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from algorithms.compute.device import CPU, Device

LARGEST_NORM = 3.0  # in medians of its row: no token counts as larger than this
SPIKE = 30  # a channel's square, in medians of its token's, above which the token is concentrated there


def token_norms(X: np.ndarray, device: Device = CPU) -> np.ndarray:
    """Of `[tokens, channels]` on the device. The result is on the host."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.sqrt(device.to_host(device.xp.einsum("tk,tk->t", X, X)))


def typical_norm(norms: np.ndarray) -> float:
    """The lower median of those above zero, so that neither padding nor one sink in two tokens sets it."""
    live = np.sort(norms[norms > 0])
    return float(live[(len(live) - 1) // 2]) if len(live) else 0


def shrink_factors(X: np.ndarray, lengths: Sequence[int] = (), device: Device = CPU) -> np.ndarray:
    """What to multiply each token by, so that none is over `LARGEST_NORM`. It is 1 for ordinary tokens.

    `lengths` are of the rows that the tokens came from. Each row is measured alone, so batching changes nothing.
    """
    norms, factors = token_norms(X, device), np.ones(len(X), np.float32)
    for start, stop in pairwise(accumulate(lengths or [len(norms)], initial=0)):
        row = norms[start:stop]
        limit = LARGEST_NORM * typical_norm(row)
        np.divide(limit, row, out=factors[start:stop], where=(row > limit) & np.isfinite(row))
    return factors


def channel_energy(X: np.ndarray, factors: np.ndarray, device: Device = CPU) -> np.ndarray:
    """Each channel's sum of squares, with tokens shrunk by their `factors` but for their spikes.

    A sink is huge in a few channels, and the model relies on those. Left whole here, they get a finer grid.
    """
    xp, outliers = device.xp, np.flatnonzero(factors < 1)
    if not len(outliers):
        return device.to_host(xp.einsum("tk,tk->k", X, X))
    shrunk, squares = X * xp.asarray(factors[:, None]), np.square(device.to_host(X[xp.asarray(outliers)]))
    spikes = np.maximum(squares - SPIKE * np.median(squares, axis=1, keepdims=True), 0)
    restored = (1 - factors[outliers] ** 2) @ spikes
    return device.to_host(xp.einsum("tk,tk->k", shrunk, shrunk)) + restored
