"""SmoothQuant (Xiao et al., 2023): move an activation's outliers into the weights, until both fit 8 bits."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from algorithms.compute.device import CPU, Device
from algorithms.grids.balancing import Moments
from algorithms.grids.linear import Linear
from algorithms.metrics.sampling import TINY, sampled_columns
from algorithms.solver.equalize import channel_gains, weight_energy
from algorithms.statistics.ranges import Range

STRENGTHS = tuple(round(0.05 * step, 2) for step in range(21))
# Stronger smoothing brings more channels near the range's ends, where other data is clipped. So it must pay this well.
TOLERANCE = 1.5
# In median peaks. A channel that was quiet in calibration would be magnified, and clipped when it wakes.
LEAST_PEAK = 1.5
AMPLE_TOKENS = 2**13


class Channels:
    """The running range and energy of each of an activation's channels. It stands where a `Hessian` does."""

    def __init__(self, channels: int, device: Device = CPU) -> None:
        self.low, self.high = np.zeros((2, channels), np.float32)
        self.moments = Moments()
        self._device = device

    def add(self, X: np.ndarray, lengths: Sequence[int] = ()) -> None:
        X = self._device.to_host(X)
        self.moments.add(X)
        self._widen(X.min(axis=0, initial=0), X.max(axis=0, initial=0))

    @property
    def tokens(self) -> int:
        return self.moments.count

    @property
    def energy(self) -> np.ndarray:
        return self.moments.sums[1]

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.energy).all())

    def range_after(self, gains: np.ndarray) -> Range:
        """Smoothing brings many channels' extremes near its ends, so after few tokens it leaves room for larger ones.

        The largest of n normal values grows as the root of log n.
        """
        room = max(1, math.log(AMPLE_TOKENS, max(self.tokens, 2))) ** 0.5
        return room * float((self.low / gains).min()), room * float((self.high / gains).max())

    def bands(self) -> Iterator[np.ndarray]:
        return iter([self.low, self.high, *self.moments.bands()])

    def merge(self, bands: Iterator[np.ndarray]) -> None:
        self._widen(next(bands), next(bands))
        self.moments.merge(bands)

    def _widen(self, low: np.ndarray, high: np.ndarray) -> None:
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)


def smooth(
    seen: Channels, weights: Sequence[np.ndarray], activation: Linear | None, grid: Linear, strength: float | None
) -> tuple[float, np.ndarray]:
    """The strength and its gains. If none is given, it is the weakest whose roundings add about the least noise.

    With no grid for the `activation`, only the weights are rounded.
    """
    peaks = np.maximum(-seen.low, seen.high).astype(np.float64)
    peaks = np.hypot(peaks, LEAST_PEAK * np.median(peaks))
    sizes = np.max([np.maximum(-W.min(axis=1), W.max(axis=1)) for W in weights], axis=0).astype(np.float64)
    sample = np.concatenate([W[:, sampled_columns(W.shape[1])] for W in weights], axis=1)
    energy = weight_energy([sample])

    def gains_at(strength: float) -> np.ndarray:
        return channel_gains(peaks**2, sizes**2, strength, 1 - strength)

    def noise(strength: float) -> float:
        gains = gains_at(strength)
        step = activation.fit(*seen.range_after(gains))[0].astype(np.float64) if activation else 0
        weight_steps = np.broadcast_to(grid.fit_columns(sample * gains[:, None])[0], sample.shape[1]).astype(np.float64)
        from_activation = seen.tokens * step**2 * (energy * gains**2).sum()
        return float(from_activation + (weight_steps**2).sum() * (seen.energy / gains**2).sum())

    if strength is None:
        noises = np.array([*map(noise, STRENGTHS)])
        strength = STRENGTHS[int(np.argmax(noises <= (TOLERANCE if activation else 1) * noises.min()))]
    return strength, gains_at(strength)


def token_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The mean of each token's relative squared error. Over all tokens at once, one huge token would hide the rest."""
    miss, size = (np.square(values, dtype=np.float64).sum(axis=1) for values in (actual - expected, expected))
    return float(np.minimum(miss / np.maximum(size, TINY), 1).mean()) if len(miss) else 0
