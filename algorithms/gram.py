"""The running Gram matrix `H = XᵀX` of one activation."""

from collections.abc import Iterator

import numpy as np

from algorithms.device import CPU, Device
from algorithms.tiles import tiles

TILE = 512


class Gram:
    """Only the lower triangle of `H` is kept up to date."""

    def __init__(self, channels: int, device: Device = CPU) -> None:
        self.H = device.xp.zeros((channels, channels), np.float32)
        self.tokens = 0
        self._device = device

    def add(self, X: np.ndarray) -> None:
        """Add the rows of `X`, shaped `[tokens, channels]`."""
        X = X.astype(np.float32, copy=False)

        def add_band(rows: slice) -> None:
            with np.errstate(over="ignore", invalid="ignore"):  # the caller checks `finite` and names the sample
                self.H[rows, rows] += X[:, rows].T @ X[:, rows]
                if rows.start:
                    self.H[rows, : rows.start] += X[:, rows].T @ X[:, : rows.start]

        self._device.for_each(add_band, tiles(len(self.H), TILE)[::-1])
        self.tokens += len(X)

    @property
    def energy(self) -> np.ndarray:
        """Each channel's sum of squares."""
        return self._device.to_host(self.H.diagonal().copy())

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.energy).all())

    def bands(self) -> Iterator[np.ndarray]:
        """The token count, and then the triangle in pieces, to carry to another machine."""
        yield np.full((1, 1), self.tokens, np.float32)
        yield from (self._device.to_host(self.H[rows, : rows.stop]) for rows in tiles(len(self.H), TILE))

    def band_shapes(self) -> list[tuple[int, int]]:
        return [(1, 1), *((rows.stop - rows.start, rows.stop) for rows in tiles(len(self.H), TILE))]

    def restore(self, bands: Iterator[np.ndarray]) -> None:
        self.tokens = int(next(bands).item())
        for rows, band in zip(tiles(len(self.H), TILE), bands, strict=True):
            self.H[rows, : rows.stop] = self._device.xp.asarray(band)
