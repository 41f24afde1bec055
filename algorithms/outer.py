"""Sums of outer products, `out += Xᵀ Y`: in 8-bit integers where the processor is several times faster that way.

Rounding a channel to 8 bits adds at most `tokens / 190,000` of its energy as noise, which the damping and the
weights' own rounding dwarf.
"""

from collections.abc import Sequence

import numpy as np

from algorithms.device import Device
from algorithms.tiles import tiles

TILE = 512
# Outside these, converting costs more than it saves.
FEWEST_TOKENS, FEWEST_CHANNELS, MOST_EXACT_SHARE = 256, 256, 1 / 32
TOKENS_AT_ONCE = 2048
LARGEST = 1e15  # anything beyond takes the float path, which shows an overflow


def add_outer(out: np.ndarray, X: np.ndarray, Y: np.ndarray, exact: Sequence[int], device: Device) -> None:
    """If `Y` is `X`, only the tiles on and below the diagonal. The `exact` rows may dwarf the others."""
    for part in tiles(len(X), TOKENS_AT_ONCE):
        left = X[part]
        right, apart = left if Y is X else Y[part], [row - part.start for row in exact if part.start <= row < part.stop]
        is_large = len(left) >= FEWEST_TOKENS and min(out.shape) >= FEWEST_CHANNELS
        pays = is_large and len(apart) <= MOST_EXACT_SHARE * len(left)
        if not (pays and device.byte_product and _add_in_bytes(out, left, right, apart, device)):
            _add_in_floats(out, left, right, device)


def _add_in_floats(out: np.ndarray, X: np.ndarray, Y: np.ndarray, device: Device) -> None:
    def add_band(rows: slice) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # callers check the sums, and name the sample
            if Y is X:
                out[rows, rows] += X[:, rows].T @ X[:, rows]
            if width := rows.start if Y is X else Y.shape[1]:
                out[rows, :width] += X[:, rows].T @ Y[:, :width]

    device.for_each(add_band, tiles(len(out), TILE)[::-1])


def _add_in_bytes(out: np.ndarray, X: np.ndarray, Y: np.ndarray, exact: Sequence[int], device: Device) -> bool:
    left = _in_bytes(X, exact)
    right = left if Y is X else _in_bytes(Y, exact)
    if left is None or right is None:
        return False

    def add_band(rows: slice) -> None:
        assert device.byte_product
        codes, scales, kept = left[rows.start // TILE]
        unsigned = codes.view(np.uint8) ^ np.uint8(128)
        for at, (other, other_scales, other_kept) in enumerate(right[: rows.start // TILE + 1 if Y is X else None]):
            sums = device.byte_product(unsigned, other)
            device.kernels.add_scaled(out, rows.start, at * TILE, sums, scales, other_scales, kept, other_kept)

    device.for_each(add_band, tiles(len(out), TILE)[::-1])
    return True


def _in_bytes(X: np.ndarray, exact: Sequence[int]) -> list[tuple[np.ndarray, ...]] | None:
    """For each tile of channels: the codes, their scales, and the rows that are kept in float instead."""
    pieces: list[tuple[np.ndarray, ...]] = []
    for channels in tiles(X.shape[1], TILE):
        tile = X[:, channels].copy()
        kept, tile[exact] = tile[exact], 0
        peaks = np.maximum(tile.max(axis=0), -tile.min(axis=0))
        if not (peaks.max() < LARGEST and np.abs(kept).max(initial=0) < LARGEST):
            return None
        scales = np.maximum(peaks, np.float32(1e-30)) / np.float32(127)
        tile *= 1 / scales
        pieces.append((np.rint(tile, out=tile).astype(np.int8), scales, kept))
    return pieces
