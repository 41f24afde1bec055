"""The running Gram matrix `H = XᵀX` of one activation."""

import numpy as np

from algorithms.tiles import for_each, tiles

TILE = 512


class Gram:
    """Only the lower triangle of `H` is kept up to date."""

    def __init__(self, channels: int) -> None:
        self.H = np.zeros((channels, channels), np.float32)
        self.tokens = 0

    def add(self, X: np.ndarray, threads: int = 1) -> None:
        """Add the rows of `X`, shaped `[tokens, channels]`."""
        X = X.astype(np.float32, copy=False)

        def add_band(rows: slice) -> None:
            band = X[:, rows]
            with np.errstate(over="ignore", invalid="ignore"):  # the caller checks `finite` and names the sample
                self.H[rows, rows] += band.T @ band
                self.H[rows, : rows.start] += band.T @ X[:, : rows.start]

        for_each(add_band, tiles(len(self.H), TILE)[::-1], threads)
        self.tokens += len(X)

    @property
    def energy(self) -> np.ndarray:
        """Each channel's sum of squares."""
        return self.H.diagonal()

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.energy).all())
