"""The running Gram matrix `H = XᵀX` of one activation."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from algorithms.device import CPU, Device
from algorithms.outer import TILE, add_outer
from algorithms.tiles import tiles

# Every later token attends to a row's first, so its errors count for as much as this share of the row's.
FIRST_TOKEN_SHARE = 0.5


def first_tokens(lengths: Sequence[int]) -> list[int]:
    return [0, *accumulate(lengths)][:-1]


class Gram:
    """Only the tiles on and below the diagonal of `H` are kept up to date."""

    def __init__(self, channels: int, device: Device = CPU) -> None:
        self.H = device.xp.zeros((channels, channels), np.float32)
        self.tokens = 0
        self._emphasis = np.zeros(channels, np.float32)  # the part of the diagonal that first tokens have in excess
        self._device = device

    def add(self, X: np.ndarray, lengths: Sequence[int] = ()) -> None:
        """Add `X`, shaped `[tokens, channels]`. `lengths` are of the rows of text that it came from."""
        is_whole = sum(lengths) == len(X) > 0  # an expert sees only some tokens
        X, xp = X.astype(np.float32, copy=is_whole), self._device.xp
        if is_whole:
            firsts = xp.asarray(np.array(first_tokens(lengths)))
            weights = 1 + FIRST_TOKEN_SHARE * np.array(lengths, np.float32)[:, None]
            with np.errstate(over="ignore", invalid="ignore"):
                self._emphasis += ((weights - 1) * self._device.to_host(X[firsts]) ** 2).sum(axis=0)
                X[firsts] *= xp.asarray(np.sqrt(weights))

        add_outer(self.H, X, X, first_tokens(lengths) if is_whole else [], self._device)
        self.tokens += len(X)

    @property
    def energy(self) -> np.ndarray:
        """Each channel's sum of squares, with all tokens alike."""
        with np.errstate(invalid="ignore"):
            return np.maximum(self._device.to_host(self.H.diagonal().copy()) - self._emphasis, 0)

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.energy).all())

    def losses(self, errors: np.ndarray) -> np.ndarray:
        """`eᵀ H e` for each column of a weight's `errors`: the squared error that it puts into the output."""
        device, E = self._device, self._device.xp.asarray(errors)
        sums = np.zeros((-(-len(E) // TILE), E.shape[1]), np.float32)

        def sum_band(rows: slice) -> None:
            product = self.H[rows, rows] @ E[rows] + self.H[rows, : rows.start] @ E[: rows.start] * np.float32(2)
            sums[rows.start // TILE] = device.to_host(product * E[rows]).sum(axis=0)

        device.for_each(sum_band, tiles(len(E), TILE)[::-1])
        return sums.sum(axis=0)

    def add_to_diagonal(self, amount: float) -> None:
        self._device.xp.fill_diagonal(self.H, self.H.diagonal() + np.float32(amount))

    def bands(self) -> Iterator[np.ndarray]:
        """All of it in pieces, to carry to another machine."""
        yield np.array([self.tokens])
        yield self._emphasis
        yield from (self._device.to_host(self.H[rows, : rows.stop]) for rows in tiles(len(self.H), TILE))

    def merge(self, bands: Iterator[np.ndarray]) -> None:
        """Add another's `bands`, and take no more than those."""
        self.tokens += int(next(bands).item())
        self._emphasis += next(bands)
        for rows, band in zip(tiles(len(self.H), TILE), bands, strict=False):
            self.H[rows, : rows.stop] += self._device.xp.asarray(band)
