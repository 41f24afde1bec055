"""The one grid fitter: scales and zero points for blocks of weights."""

import numpy as np
from ml_dtypes import finfo

from algorithms import kernels
from algorithms.grid import Grid

MIN_MAX = np.ones(1, np.float32)
RANGE_SEARCH = np.linspace(1.06, 0.78, 24, dtype=np.float32)


def fit(W: np.ndarray, grid: Grid, importance: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Scales and zero points for `W` of shape `[blocks, block_size, N]`.

    With `importance` per channel, the range is searched; without, it is the block's own, widened to hold zero.
    """
    blocks, block_size, n = W.shape
    factors = MIN_MAX if importance is None else RANGE_SEARCH
    if importance is None:
        importance = np.ones((blocks, block_size), np.float32)
    scales = np.empty((blocks, n), np.float32)
    zeros = np.empty((blocks, n), np.uint8)
    scratch = np.empty((kernels.SEARCH_SCRATCH_ROWS, n), np.float32)
    kernels.search_ranges(W, importance, factors, np.float32(grid.top), grid.symmetric, scales, zeros, scratch)
    return _as_stored(scales, grid.scale_type), zeros


def _as_stored(scales: np.ndarray, scale_type: np.dtype) -> np.ndarray:
    """Codes must be chosen for the scale that the runtime will see, and that scale must be finite and not zero."""
    if scale_type == np.float32:
        return scales
    limits = finfo(scale_type)
    magnitude = np.clip(np.abs(scales), float(limits.smallest_subnormal), float(limits.max))
    return np.copysign(magnitude, scales).astype(scale_type).astype(np.float32)
