"""Coordinate descent on a rounded weight: refit each block's scale, and then move its codes one at a time."""

import numpy as np

from algorithms.compute.device import Device
from algorithms.compute.tiles import tiles
from algorithms.grids.grid import Grid, Quantized
from algorithms.solver.fitting import as_stored

SWEEPS = 2
LARGEST_REFIT = np.float32(0.5)  # keeps a scale's sign, which some runtimes rely on
TINY = np.finfo(np.float32).tiny


def polish(
    result: Quantized, errors: np.ndarray, cross_term: np.ndarray | None, H: np.ndarray, grid: Grid, device: Device
) -> None:
    """Lower `Eᵀ H E + 2 Eᵀ cross_term` in place, where `E` is `errors`: the weights less `result`.

    All are on the device.
    """
    xp, descend, moved = device.xp, device.kernels.descend, device.xp.empty(errors.shape[1], np.float32)
    for _ in range(SWEEPS):
        for b, rows in reversed(list(enumerate(tiles(len(H), grid.block_size)))):
            gradient = H[rows] @ errors if cross_term is None else H[rows] @ errors + cross_term[rows]
            steps, old_scales = result.codes[b] - result.zeros[b], result.scales[b].copy()
            before = steps * old_scales
            response = H[rows, rows] @ before
            change = (gradient * before).sum(axis=0) / xp.maximum((response * before).sum(axis=0), TINY)
            scales = as_stored(
                old_scales + old_scales * xp.clip(change, -LARGEST_REFIT, LARGEST_REFIT), grid.scale_type, xp
            )
            gradient -= response * ((scales - old_scales) / old_scales)
            descend(gradient, H[rows, rows].copy(), scales, result.zeros[b], np.float32(grid.top), steps, moved)
            errors[rows] += before - steps * scales
            result.codes[b], result.scales[b] = xp.rint(steps + result.zeros[b]), scales
