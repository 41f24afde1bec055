"""Grids with one scale for a whole tensor or a whole output channel, as integer kernels need."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from algorithms.compute.tiles import column_tiles, for_each, tiles
from algorithms.grids.balancing import Moments, balanced

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
TYPES = {name: np.dtype(name) for name in ("uint8", "int8", "uint16", "int16")} | {"fp8": FP8}
FP8_STEPS = 2**15  # its steps shrink with the values, so clipping gains it as little as it does a fine grid
# A nearly dead channel gets at least this share of the largest scale, or its bias would not fit int32.
LEAST_SHARE = 2.0**-12
LEAST_SCALE = 1e-30
EMPTY_SCALE = 2.0**-8


@dataclass(frozen=True)
class Linear:
    """Values are `(codes - zero) * scale`."""

    dtype: np.dtype
    symmetric: bool
    per_channel: bool = False
    # Without VNNI, x86 adds two neighbouring products of uint8 and int8 in 16 bits, which holds 255 * 128.
    paired: bool = False  # whether the sum of two neighbouring codes must keep within 128
    taps: int = 1  # of a convolution, whose kernels take input channels innermost

    @property
    def ends(self) -> tuple[int, int]:
        if self.dtype == FP8:
            top = int(ml_dtypes.finfo(FP8).max)
            return -top, top
        return int(np.iinfo(self.dtype).min), int(np.iinfo(self.dtype).max)

    @property
    def steps(self) -> int:
        return FP8_STEPS if self.dtype == FP8 else self.ends[1] - self.ends[0]

    def fit(self, low: np.ndarray | float, high: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """The scales and zero points that span ranges, which hold zero."""
        bottom, top = self.ends
        middle, low, high = (bottom + top + 1) // 2, np.asarray(low, np.float64), np.asarray(high, np.float64)
        scales = np.maximum(-low, high) / (top - middle) if self.symmetric else (high - low) / (top - bottom)
        least = LEAST_SHARE * scales.max() if scales.max() > LEAST_SCALE else EMPTY_SCALE
        scales = np.asarray(np.maximum(scales, least), np.float32)
        zeros = (
            np.full(scales.shape, middle) if self.symmetric else np.clip(np.rint(bottom - low / scales), bottom, top)
        )
        return scales, np.asarray(zeros).astype(self.dtype)

    def codes(self, values: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        steps = values / scales
        if self.dtype != FP8:
            steps = np.rint(steps) + zeros
        return np.asarray(np.clip(steps, *self.ends)).astype(self.dtype)

    def rounded(self, values: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        return (self.codes(values, scales, zeros).astype(np.float32) - zeros.astype(np.float32)) * scales

    def fit_columns(self, W: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low, high = W.min(axis=0, initial=0), W.max(axis=0, initial=0)
        if self.paired:
            # The largest code is 127, and rounding both of a pair up adds less than two.
            rows = W.reshape(-1, self.taps, W.shape[1]).swapaxes(0, 1).reshape(W.shape)
            high = np.maximum(high, np.abs(rows[1:] + rows[:-1]).max(axis=0, initial=0))
        return self.fit(low, high) if self.per_channel else self.fit(low.min(), high.max())

    def quantize(self, W: np.ndarray, moments: Moments | None = None, threads: int = 1) -> dict[str, np.ndarray]:
        """The codes, scales and zero points of `W`, which is `[K, N]`. `moments` are those of its input."""
        scales, zeros = self.fit_columns(W)
        (k, n), codes = W.shape, np.empty(W.shape, self.dtype)
        moments = moments if moments and moments.usable and self.dtype != FP8 else None
        groups = moments.sums.shape[1] * self.taps // k if moments else 1  # of a convolution

        def round_tile(columns: slice) -> None:
            scale, zero = (part[columns] if self.per_channel else part for part in (scales, zeros))
            steps = W[:, columns] / scale
            if moments:
                steps = balanced(steps, moments, columns.start * groups // n * k // self.taps, self.taps)
            codes[:, columns] = self.codes(steps, np.ones((), np.float32), zero)

        for_each(round_tile, column_tiles(n) if groups == 1 else tiles(n, n // groups), threads)
        return {"codes": codes, "scales": scales, "zeros": zeros}
