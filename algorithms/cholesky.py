"""An in-place Cholesky factorisation whose result does not depend on the thread count."""

from functools import partial

import numpy as np

from algorithms.tiles import for_each, tiles

PANEL = 256
LEAF = 64
BAND = 1024


def factor_in_place(A: np.ndarray, threads: int = 1, panel: int = PANEL) -> None:
    """Overwrite the lower triangle of `A` with `L`, where `A = L Lᵀ`. Raises `LinAlgError` if there is none."""
    if len(A) <= LEAF:
        A[:] = np.linalg.cholesky(np.tril(A) + np.tril(A, -1).T)
        if not np.isfinite(A).all():
            raise np.linalg.LinAlgError("the matrix is not positive definite")
        return
    for columns in tiles(len(A), panel):
        done = A[columns, : columns.start]
        corner = A[columns, columns]
        corner -= done @ done.T
        factor_in_place(corner, panel=LEAF)
        below = tiles(len(A), BAND, start=columns.stop)
        if below:
            for_each(partial(_solve_band, A, columns, _invert_lower(corner)), below, threads)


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
