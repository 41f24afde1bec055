"""The one grid fitter: scales and zero points for blocks of weights."""

from typing import Any

import numpy as np
from ml_dtypes import finfo

from algorithms.device import CPU, Device
from algorithms.grid import Grid
from algorithms.kernels import SEARCH_SCRATCH_ROWS

MIN_MAX = np.ones(1, np.float32)
RANGE_SEARCH = np.linspace(1.06, 0.78, 24, dtype=np.float32)


class Fitter:
    """Tries each of `factors` times a block's own range, which is widened to hold zero."""

    def __init__(self, grid: Grid, factors: np.ndarray, device: Device = CPU) -> None:
        self._grid = grid
        self._xp = device.xp
        self._search = device.kernels.search_ranges
        self._factors = device.xp.asarray(factors)

    def fit(self, W: np.ndarray, importance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Scales and zero points for `W` of shape `[blocks, block_size, N]`, with errors weighted by channel."""
        grid, xp, (blocks, _, n) = self._grid, self._xp, W.shape
        scales, zeros = xp.empty((blocks, n), np.float32), xp.empty((blocks, n), np.uint8)
        scratch = xp.empty((SEARCH_SCRATCH_ROWS, n), np.float32)
        self._search(
            W, importance, self._factors, np.float32(grid.top), grid.symmetric, grid.positive, scales, zeros, scratch
        )
        return _as_stored(scales, grid.scale_type, xp), zeros


def _as_stored(scales: np.ndarray, scale_type: np.dtype, xp: Any) -> np.ndarray:
    """Codes must be chosen for the scale that the runtime will see, and that scale must be finite and not zero."""
    if scale_type == np.float32:
        return scales
    limits = finfo(scale_type)
    least = np.float32(limits.smallest_subnormal)
    magnitude = xp.clip(xp.abs(scales), least, np.float32(limits.max))
    # By arithmetic, not by a cast, so that a GPU needs no bf16 type.
    step = xp.maximum(xp.ldexp(np.float32(limits.eps) / np.float32(2), xp.frexp(magnitude)[1]), least)
    return xp.copysign(xp.rint(magnitude / step) * step, scales)
