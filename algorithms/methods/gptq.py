"""GPTQ (Frantar et al., 2022) with per-channel damping, group-aware order and a weighted range search.

With `H = L Lᵀ` and `E` the original weights minus the rounded ones, the loss is `‖Lᵀ E‖²`. Row j of `Lᵀ E` holds only
rows j and later of `E`, so rounding from the last row to the first needs `L` itself and never `H`'s inverse. Channels
are therefore stored by rising importance.
"""

from collections.abc import Sequence

import numpy as np

from algorithms.compute.device import CPU, Device
from algorithms.compute.tiles import column_tiles, tiles
from algorithms.grids.grid import Grid, Quantized
from algorithms.solver.cholesky import factor_in_place
from algorithms.solver.equalize import channel_gains, weight_energy
from algorithms.solver.fitting import Fitter, range_search
from algorithms.solver.polish import polish
from algorithms.statistics.hessian import Hessian
from algorithms.statistics.outer_products import add_outer

EXPONENTS = (0.25, 0.5)  # of the activation's size and the weights', in equalization
# A few huge channels dominate the mean diagonal, so the textbook's uniform damping drowns all the others.
OWN_DAMPING = 0.1
MEDIAN_DAMPING = 0.2
SCARCITY_DAMPING = 0.5  # for each channel per token: few tokens show correlations that are only chance
DAMPING_STEPS = (1, 10, 100)
ROW_TILE = 512


def gains(hessian: Hessian, weights: Sequence[np.ndarray], grid: Grid) -> np.ndarray:
    return channel_gains(hessian.energy, weight_energy(weights), *EXPONENTS)


class Solver:
    """Everything that a site's weights share: the order of channels and the factor of their Hessian."""

    def __init__(
        self, hessian: Hessian, gains: np.ndarray, block_size: int, device: Device = CPU, polishes: bool = False
    ) -> None:
        """`hessian` is from before equalization by `gains`. It must not be all zero."""
        xp, size, padding = device.xp, block_size, (0, -len(gains) % block_size)
        self._size, self._device, self._polishes = size, device, polishes
        energy = np.pad(hessian.energy / gains**2, padding)
        self._block_order, self._order = _group_aware_order(energy, size)
        self._gains = xp.asarray(np.pad(gains, padding, constant_values=1)[self._order, None])
        L = self._damped_factor(hessian, gains, energy[self._order])

        corners = np.tril(device.to_host(xp.stack([L[block, block] for block in tiles(len(L), size)])))
        pivots = corners.diagonal(axis1=1, axis2=2)
        self._importance = xp.asarray(np.ascontiguousarray((pivots / pivots.max(axis=1, keepdims=True)) ** 2))
        self._within_block = xp.asarray(corners / pivots[:, None, :])
        self._inverses = inverses = xp.asarray(np.linalg.inv(corners))

        def divide_by_corners(rows: slice) -> None:
            count = -(-rows.stop // size)
            band = L[rows, : count * size].reshape(-1, count, size).transpose(1, 0, 2) @ inverses[:count]
            L[rows, : count * size] = band.transpose(1, 0, 2).reshape(-1, count * size)

        # Now one product turns the errors of later blocks into the update of an earlier block's weights.
        device.for_each(divide_by_corners, tiles(len(L), ROW_TILE))
        self._across_blocks = L

    def _damped_factor(self, hessian: Hessian, gains: np.ndarray, energy: np.ndarray) -> np.ndarray:
        device, xp = self._device, self._device.xp
        H, order, losses = hessian.H, xp.asarray(self._order), xp.asarray(1 / gains)
        own = max(OWN_DAMPING, SCARCITY_DAMPING * len(gains) / hessian.tokens)
        damping = own * energy + MEDIAN_DAMPING * np.median(energy[energy > 0])
        L = xp.zeros((len(energy), len(energy)), np.float32)

        def gather(rows: slice) -> None:
            L[rows, : rows.stop] = 0  # of an earlier try
            device.kernels.gather_lower(H, order, losses, rows.start, L[rows])

        for step in DAMPING_STEPS:
            device.for_each(gather, tiles(len(L), ROW_TILE))
            xp.fill_diagonal(L, L.diagonal() + xp.asarray(step * damping))
            if self._polishes:
                self._H = xp.tril(L) + xp.tril(L, -1).T
            try:
                factor_in_place(L, device)
            except np.linalg.LinAlgError:
                continue
            return L
        raise np.linalg.LinAlgError("the Hessian is not positive definite, even with raised damping")

    def quantize(self, W: np.ndarray, grid: Grid, cross_term: np.ndarray | None = None) -> Quantized:
        """Round `gains * W`. Arguments and result are on the host.

        With `cross_term`, which is `Xᵀ D`, the output aims at `X W + D`, and so makes up for an error that it inherits.
        """
        device, xp, n = self._device, self._device.xp, W.shape[1]
        result, order = Quantized.empty(grid, *W.shape), xp.asarray(self._order)
        codes = result.codes.reshape(-1, n)

        def solve(columns: slice) -> None:
            ordered = xp.asarray(grid.padded(W[:, columns]))[order]
            ordered *= self._gains
            updated = ordered.copy()
            drawn = None if cross_term is None else xp.asarray(grid.padded(cross_term[:, columns]))[order] / self._gains
            if drawn is not None:
                updated += self._shift_by(drawn.copy())
            tile = self._solve_ordered(ordered, updated, grid)
            if self._polishes:
                polish(tile, ordered, drawn, self._H, grid, device)
            codes[self._order, columns] = device.to_host(tile.codes).reshape(len(codes), -1)
            result.scales[self._block_order, columns] = device.to_host(tile.scales)
            result.zeros[self._block_order, columns] = device.to_host(tile.zeros)

        device.for_each(solve, column_tiles(n, device.column_tile))
        return result

    def _shift_by(self, cross_term: np.ndarray) -> np.ndarray:
        """How far `cross_term` moves each block at its turn. The feedback does the rest of `H⁻¹ cross_term`."""
        size = self._size
        for b in range(1, len(self._block_order)):
            run = (b & -b) * size
            done, waiting = slice(b * size - run, b * size), slice(b * size, b * size + run)
            cross_term[waiting] -= self._across_blocks[waiting, done] @ cross_term[done]
        by_block = self._inverses @ cross_term.reshape(-1, size, cross_term.shape[1])
        return (self._inverses.transpose(0, 2, 1) @ by_block).reshape(cross_term.shape)

    def _solve_ordered(self, errors: np.ndarray, updated: np.ndarray, grid: Grid) -> Quantized:
        """The weights come in order, as `errors`, where each row turns into its own error as it is rounded."""
        xp, round_with_feedback = self._device.xp, self._device.kernels.round_with_feedback
        size, blocks, n = self._size, len(self._block_order), errors.shape[1]
        top, fitter, target = (
            np.float32(grid.top),
            Fitter(grid, range_search(grid), self._device),
            xp.empty(n, np.float32),
        )
        codes = xp.empty((blocks, size, n), np.uint8)
        scales, zeros = xp.empty((blocks, n), np.float32), xp.empty((blocks, n), np.float32)
        for b in reversed(range(blocks)):
            rows, one = slice(b * size, (b + 1) * size), slice(b, b + 1)
            scales[one], zeros[one] = fitter.fit(updated[rows].reshape(1, size, n), self._importance[one])
            round_with_feedback(
                updated[rows], self._within_block[b], scales[b], zeros[b], top, codes[b], errors[rows], target
            )
            # Errors are handed on in runs of 1, 2, 4... blocks, so most of the arithmetic is in a few large products.
            run = (b & -b) * size
            if run:
                done, waiting = slice(rows.start, rows.start + run), slice(rows.start - run, rows.start)
                add_outer(updated[waiting], self._across_blocks[done, waiting], errors[done], self._device)
        return Quantized(codes, scales, zeros)


def _group_aware_order(energy: np.ndarray, block_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Blocks by their busiest channel, and channels within each block. Blocks stay whole, so no `g_idx` is needed."""
    by_block = energy.reshape(-1, block_size)
    block_order = np.argsort(by_block.max(axis=1), kind="stable")
    within = np.argsort(by_block[block_order], axis=1, kind="stable")
    return block_order, (block_order[:, None] * block_size + within).ravel()
