"""The one grid fitter: scales and zero points for blocks of weights."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from ml_dtypes import finfo

from algorithms.compute.device import CPU, Device
from algorithms.grids.grid import Grid, Quantized

CANDIDATES = 24
# The widest and narrowest range to try, as multiples of a block's own. Fewer codes pay for more clipping.
RANGES = {2: (1.0, 0.5), 4: (1.06, 0.78), 8: (1.04, 0.985)}
FLOAT_ZERO_SHIFTS = (-0.375, -0.125, 0.125, 0.375)


@dataclass(frozen=True)
class Search:
    """The grids to try for each block; `CPU.kernels.search_ranges` says how."""

    factors: np.ndarray
    shifts: np.ndarray
    by_magnitude: bool = False


MIN_MAX = Search(np.ones(1, np.float32), np.zeros(1, np.float32))


@cache
def range_search(grid: Grid, by_magnitude: bool = False) -> Search:
    factors, shifts = np.meshgrid(
        np.linspace(*RANGES[grid.bits], CANDIDATES), FLOAT_ZERO_SHIFTS if grid.float_zeros else 0
    )
    return Search(factors.ravel().astype(np.float32), shifts.ravel().astype(np.float32), by_magnitude)


class Fitter:
    """A block's own range is widened to hold zero."""

    def __init__(self, grid: Grid, search: Search, device: Device = CPU) -> None:
        self._grid = grid
        self._xp = xp = device.xp
        self._kernel = device.kernels.search_ranges
        self._search = (xp.asarray(search.factors), xp.asarray(search.shifts), search.by_magnitude)
        self._form = (np.float32(grid.top), grid.symmetric, grid.positive, grid.float_zeros)

    def fit(self, W: np.ndarray, importance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Scales and zero points for `W` of shape `[blocks, block_size, N]`, with errors weighted by channel."""
        grid, xp, (blocks, _, n) = self._grid, self._xp, W.shape
        scales, zeros = xp.empty((blocks, n), np.float32), xp.empty((blocks, n), np.float32)
        scratch = xp.empty((CPU.kernels.SEARCH_SCRATCH_ROWS, n), np.float32)
        self._kernel(W, importance, *self._search, *self._form, scales, zeros, scratch)
        return as_stored(scales, grid.scale_type, xp), as_stored(
            zeros, grid.scale_type, xp
        ) if grid.float_zeros else zeros


def round_to_nearest(W: np.ndarray, grid: Grid, search: Search, importance: np.ndarray | None = None) -> Quantized:
    """Fit every block of `W` and round it, on the host. `importance` weighs each row's errors."""
    blocks = grid.padded(W).reshape(-1, grid.block_size, W.shape[1])
    weights = grid.padded(np.ones((len(W), 1)) if importance is None else importance[:, None])
    scales, zeros = Fitter(grid, search).fit(blocks, weights.reshape(blocks.shape[:2]))
    codes = np.empty(blocks.shape, np.uint8)
    CPU.kernels.round_blocks(blocks, scales, zeros, np.float32(grid.top), codes)
    return Quantized(codes, scales, zeros)


def as_stored(scales: np.ndarray, scale_type: np.dtype, xp: Any = np) -> np.ndarray:
    """Codes must be chosen for the scale that the runtime will see, and that scale must be finite and not zero."""
    if scale_type == np.float32:
        return scales
    limits = finfo(scale_type)
    least = np.float32(limits.smallest_subnormal)
    magnitude = xp.clip(xp.abs(scales), least, np.float32(limits.max))
    # By arithmetic, not by a cast, so that a GPU needs no bf16 type.
    step = xp.maximum(xp.ldexp(np.float32(limits.eps) / np.float32(2), xp.frexp(magnitude)[1]), least)
    return xp.copysign(xp.rint(magnitude / step) * step, scales)
