"""The running Hessian `H = XᵀX` of one activation."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from algorithms.compute.device import CPU, Device
from algorithms.compute.tiles import tiles
from algorithms.statistics.outer_products import TILE, TOKENS_AT_ONCE, add_outer
from algorithms.statistics.outliers import channel_energy, shrink_factors

# Every later token attends to a row's first, so its errors count for as much as this share of the row's.
FIRST_TOKEN_SHARE = 0.5
LARGEST = float(np.finfo(np.float32).max)


def buffered_tokens(channels: int) -> int:
    """Few enough that a wide site's buffer is small beside its `H`."""
    return min(max(TILE, channels // 4 // TILE * TILE), TOKENS_AT_ONCE)


class Hessian:
    """Tokens wait in a buffer, since each update passes over all of `H`, however few they are."""

    def __init__(self, channels: int, device: Device = CPU) -> None:
        self.tokens = 0
        self.energy = np.zeros(channels, np.float32)  # each channel's sum of squares, with first tokens not weighted
        self._H = device.xp.zeros((channels, channels), np.float32)
        self._device = device
        self._buffer: Any = None
        self._waiting = 0

    def add(self, X: np.ndarray, lengths: Sequence[int] = ()) -> None:
        """Add `X`, shaped `[tokens, channels]`. `lengths` are of the rows of text that it came from.

        Outlier tokens are shrunk, or GPTQ would spoil all the others to make them exact.
        """
        X, device = X.astype(np.float32, copy=False), self._device
        lengths = lengths if sum(lengths) == len(X) else ()  # an expert sees only some tokens
        factors = shrink_factors(X, lengths, device)
        weighted = factors.copy()
        for first, length in zip(accumulate(lengths, initial=0), lengths, strict=False):
            weighted[first] *= (1 + FIRST_TOKEN_SHARE * length) ** 0.5
        with np.errstate(over="ignore", invalid="ignore"):  # callers check `finite`, and name the sample
            self._hold(X, device.xp.asarray(weighted[:, None]))
            # This comes last because it waits for a GPU, and the caller may then reuse `X`.
            self.energy += channel_energy(X, factors, device)
        self.tokens += len(X)

    def _hold(self, X: np.ndarray, factors: np.ndarray) -> None:
        if self._buffer is None:
            self._buffer = self._device.xp.empty((buffered_tokens(X.shape[1]), X.shape[1]), np.float32)
        taken = 0
        while taken < len(X):
            space = self._buffer[self._waiting :][: len(X) - taken]
            part = slice(taken, taken + len(space))
            self._device.xp.multiply(X[part], factors[part], space)
            taken, self._waiting = part.stop, self._waiting + len(space)
            if self._waiting == len(self._buffer):
                self._sum_up()

    def _sum_up(self) -> None:
        X = self._buffer[: self._waiting]
        add_outer(self._H, X, X, self._device)
        self._waiting = 0

    @property
    def H(self) -> np.ndarray:
        """Only the tiles on and below the diagonal are filled. Ask for it before starting threads."""
        if self._waiting:
            self._sum_up()
        self._buffer = None
        return self._H

    @property
    def finite(self) -> bool:
        """Whether `H` will be, even if all the energy is in first tokens."""
        return bool((self.energy < LARGEST / (1 + self.tokens)).all())

    def losses(self, errors: np.ndarray) -> np.ndarray:
        """`eᵀ H e` for each column of a weight's `errors`: the squared error that it puts into the output."""
        device, H, E = self._device, self.H, self._device.xp.asarray(errors)
        sums = np.zeros((-(-len(E) // TILE), E.shape[1]), np.float32)

        def sum_band(rows: slice) -> None:
            product = H[rows, rows] @ E[rows] + H[rows, : rows.start] @ E[: rows.start] * np.float32(2)
            sums[rows.start // TILE] = device.to_host(product * E[rows]).sum(axis=0)

        device.for_each(sum_band, tiles(len(E), TILE)[::-1])
        return sums.sum(axis=0)

    def add_to_diagonal(self, amount: float) -> None:
        self._device.xp.fill_diagonal(self.H, self.H.diagonal() + np.float32(amount))
        self.energy += np.float32(amount)

    def empty(self) -> "Hessian":
        return Hessian(len(self.energy), self._device)

    def borrow(self, other: "Hessian", tokens: int, weight: float) -> None:
        """Add as much of `other` as so many of its tokens would."""
        share = np.float32(weight * tokens / other.tokens)
        self._H = self.H + other.H * share
        self.energy += other.energy * share
        self.tokens += tokens

    def bands(self) -> Iterator[np.ndarray]:
        """All of it in pieces, to carry to another machine."""
        yield np.array([self.tokens])
        yield self.energy
        yield from (self._device.to_host(self.H[rows, : rows.stop]) for rows in tiles(len(self.H), TILE))

    def merge(self, bands: Iterator[np.ndarray]) -> None:
        """Add another's `bands`, and take no more than those."""
        self.tokens += int(next(bands).item())
        self.energy += next(bands)
        for rows, band in zip(tiles(len(self.H), TILE), bands, strict=False):
            self.H[rows, : rows.stop] += self._device.xp.asarray(band)
