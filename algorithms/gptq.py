"""GPTQ (Frantar et al., 2022) with per-channel damping, group-aware order and a weighted range search.

With `H = L Lᵀ` and `E` the original weights minus the rounded ones, the loss is `‖Lᵀ E‖²`. Row j of `Lᵀ E` holds only
rows j and later of `E`, so rounding from the last row to the first needs `L` itself and never `H`'s inverse. Channels
are therefore stored by rising importance.
"""

import numpy as np

from algorithms import kernels
from algorithms.cholesky import factor_in_place
from algorithms.fitting import fit
from algorithms.grid import Grid, Quantized
from algorithms.tiles import for_each, tiles

# A few huge channels dominate the mean diagonal, so the textbook's uniform damping drowns all the others.
OWN_DAMPING = 0.1
MEDIAN_DAMPING = 0.01
DAMPING_STEPS = (1, 10, 100)
COLUMN_TILE = 1024
ROW_TILE = 512


class Solver:
    """Everything that a site's weights share: the order of channels and the factor of their Gram matrix."""

    def __init__(self, H: np.ndarray, gains: np.ndarray, grid: Grid, threads: int = 1) -> None:
        """`H` is the lower triangle of the Gram matrix before equalization by `gains`. It must not be all zero."""
        self._grid = grid
        self._threads = threads
        self._gains = grid.padded(gains[:, None])
        energy = grid.padded((H.diagonal() / gains**2)[:, None]).ravel()
        self._block_order, self._order = _group_aware_order(energy, grid.block_size)
        L = self._damped_factor(H, gains, energy[self._order])

        blocks = tiles(len(L), grid.block_size)
        corners = np.tril(np.stack([L[block, block] for block in blocks]))
        pivots = corners.diagonal(axis1=1, axis2=2)
        self._importance = np.ascontiguousarray((pivots / pivots.max(axis=1, keepdims=True)) ** 2)
        self._within_block = corners / pivots[:, None, :]
        inverses = np.linalg.inv(corners)

        def divide_by_corners(rows: slice) -> None:
            count = grid.blocks(rows.stop)
            band = L[rows, : count * grid.block_size].reshape(-1, count, grid.block_size).transpose(1, 0, 2)
            band[:] = band @ inverses[:count]

        # Now one product turns the errors of later blocks into the update of an earlier block's weights.
        for_each(divide_by_corners, tiles(len(L), ROW_TILE), threads)
        self._across_blocks = L

    def _damped_factor(self, H: np.ndarray, gains: np.ndarray, energy: np.ndarray) -> np.ndarray:
        damping = OWN_DAMPING * energy + MEDIAN_DAMPING * np.median(energy[energy > 0])
        for step in DAMPING_STEPS:
            L = np.zeros((len(energy), len(energy)), np.float32)

            def gather(rows: slice, L: np.ndarray = L) -> None:
                kernels.gather_lower(H, self._order, 1 / gains, rows.start, L[rows])

            for_each(gather, tiles(len(L), ROW_TILE), self._threads)
            np.fill_diagonal(L, energy + step * damping)
            try:
                factor_in_place(L, self._threads)
            except np.linalg.LinAlgError:
                continue
            return L
        raise np.linalg.LinAlgError("the Gram matrix is not positive definite, even with raised damping")

    def quantize(self, W: np.ndarray) -> Quantized:
        """Round `gains * W`."""
        grid, n = self._grid, W.shape[1]
        blocks = len(self._block_order)
        codes = np.empty((len(self._order), n), np.uint8)
        scales = np.empty((blocks, n), np.float32)
        zeros = np.empty((blocks, n), np.uint8)

        def solve(columns: slice) -> None:
            ordered = grid.padded(W[:, columns])[self._order]
            ordered *= self._gains[self._order]
            tile = self._solve_ordered(ordered)
            codes[self._order, columns] = tile.codes.reshape(len(codes), -1)
            scales[self._block_order, columns] = tile.scales
            zeros[self._block_order, columns] = tile.zeros

        even_width = -(-n // -(-n // COLUMN_TILE))
        for_each(solve, tiles(n, even_width), self._threads)
        return Quantized(codes.reshape(blocks, grid.block_size, n), scales, zeros)

    def _solve_ordered(self, errors: np.ndarray) -> Quantized:
        """Solve weights that are already in order; each row turns into its own error as it is rounded."""
        size, blocks, n = self._grid.block_size, len(self._block_order), errors.shape[1]
        top = np.float32(self._grid.top)
        updated = errors.copy()
        target = np.empty(n, np.float32)
        result = Quantized(
            np.empty((blocks, size, n), np.uint8), np.empty((blocks, n), np.float32), np.empty((blocks, n), np.uint8)
        )
        for b in reversed(range(blocks)):
            rows = slice(b * size, (b + 1) * size)
            (result.scales[b],), (result.zeros[b],) = fit(updated[None, rows], self._grid, self._importance[b : b + 1])
            kernels.round_with_feedback(
                updated[rows], self._within_block[b], result.scales[b], result.zeros[b], top,
                result.codes[b], errors[rows], target,
            )  # fmt: skip
            # Errors are handed on in runs of 1, 2, 4... blocks, so most of the arithmetic is in a few large products.
            run = (b & -b) * size
            if run:
                done, waiting = slice(rows.start, rows.start + run), slice(rows.start - run, rows.start)
                updated[waiting] += self._across_blocks[done, waiting].T @ errors[done]
        return result


def _group_aware_order(energy: np.ndarray, block_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Blocks by their busiest channel, and channels within each block. Blocks stay whole, so no `g_idx` is needed."""
    by_block = energy.reshape(-1, block_size)
    block_order = np.argsort(by_block.max(axis=1), kind="stable")
    within = np.argsort(by_block[block_order], axis=1, kind="stable")
    return block_order, (block_order[:, None] * block_size + within).ravel()
