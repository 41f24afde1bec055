"""An in-place Cholesky factorisation whose result does not depend on the thread count."""

from functools import partial

import numpy as np

from algorithms.compute.device import CPU, Device
from algorithms.compute.tiles import tiles

PANEL = 256
LEAF = 64
BAND = 1024


def factor_in_place(A: np.ndarray, device: Device = CPU, panel: int = PANEL) -> None:
    """Overwrite the lower triangle of `A` with `L`, where `A = L Lᵀ`. Raises `LinAlgError` if there is none."""
    for columns in tiles(len(A), panel):
        done = A[columns, : columns.start]
        corner = device.to_host(A[columns, columns] - done @ done.T)
        _factor_corner(corner)
        A[columns, columns] = device.xp.asarray(corner)
        if below := tiles(len(A), BAND, start=columns.stop):
            device.for_each(partial(_solve_band, A, columns, device.xp.asarray(_invert_lower(corner))), below)


def _factor_corner(A: np.ndarray) -> None:
    if len(A) > LEAF:
        factor_in_place(A, panel=LEAF)
        return
    A[:] = np.linalg.cholesky(np.tril(A) + np.tril(A, -1).T)
    if not np.isfinite(A).all():
        raise np.linalg.LinAlgError("the matrix is not positive definite")


def _solve_band(A: np.ndarray, columns: slice, inverse: np.ndarray, rows: slice) -> None:
    remainder = A[rows, columns] - A[rows, : columns.start] @ A[columns, : columns.start].T
    A[rows, columns] = remainder @ inverse.T


def _invert_lower(L: np.ndarray) -> np.ndarray:
    if len(L) <= LEAF // 2:
        return np.tril(np.linalg.inv(np.tril(L)))
    half = len(L) // 2
    inverse = np.zeros_like(L)
    inverse[:half, :half] = _invert_lower(L[:half, :half])
    inverse[half:, half:] = _invert_lower(L[half:, half:])
    inverse[half:, :half] = -inverse[half:, half:] @ L[half:, :half] @ inverse[:half, :half]
    return inverse
