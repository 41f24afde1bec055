"""Sums of outer products, `out += Xᵀ Y`: in 8-bit integers where the processor is several times faster that way.

A channel has one scale for all rows, so one huge row would round the others to nothing. Such rows are found by their
size, and are summed in float.
"""

import numpy as np

from algorithms.compute.device import Device
from algorithms.compute.tiles import tiles
from algorithms.statistics.outliers import token_norms, typical_norm

TILE = 512
# Outside these, converting costs more than it saves.
FEWEST_TOKENS, FEWEST_CHANNELS, MOST_EXACT_SHARE = 256, 256, 1 / 32
TOKENS_AT_ONCE = 2048
LARGE_ROW, HUGE_ROW = 6, 24  # norms, in medians
LARGEST = 1e15  # anything beyond takes the float path, which shows an overflow


def add_outer(out: np.ndarray, X: np.ndarray, Y: np.ndarray, device: Device) -> None:
    """If `Y` is `X`, only the tiles on and below the diagonal."""
    for part in tiles(len(X), TOKENS_AT_ONCE):
        left = X[part]
        right = left if Y is X else Y[part]
        is_large = len(left) >= FEWEST_TOKENS and min(out.shape) >= FEWEST_CHANNELS
        if not (is_large and device.byte_product and _add_in_bytes(out, left, right, device)):
            _add_in_floats(out, left, right, device)


def _add_in_floats(out: np.ndarray, X: np.ndarray, Y: np.ndarray, device: Device) -> None:
    def add_band(rows: slice) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # callers check the sums, and name the sample
            if Y is X:
                out[rows, rows] += X[:, rows].T @ X[:, rows]
            if width := rows.start if Y is X else Y.shape[1]:
                out[rows, :width] += X[:, rows].T @ Y[:, :width]

    device.for_each(add_band, tiles(len(out), TILE)[::-1])


def _relative_norms(X: np.ndarray) -> np.ndarray:
    norms = token_norms(X)
    return norms / (typical_norm(norms) or 1)


def _exact_rows(X: np.ndarray, Y: np.ndarray) -> np.ndarray | None:
    """The few largest, if they stand out. None if there are more huge rows than it pays to keep apart."""
    with np.errstate(invalid="ignore", over="ignore"):
        sizes = _relative_norms(X) if Y is X else np.maximum(_relative_norms(X), _relative_norms(Y))
    by_size = np.argsort(-sizes, kind="stable")
    largest, others = np.split(by_size, [int(MOST_EXACT_SHARE * len(X))])
    return largest[sizes[largest] > LARGE_ROW] if sizes[others[0]] <= HUGE_ROW else None


def _add_in_bytes(out: np.ndarray, X: np.ndarray, Y: np.ndarray, device: Device) -> bool:
    """False, with nothing added, if these values do not suit 8 bits."""
    if (exact := _exact_rows(X, Y)) is None:
        return False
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


def _in_bytes(X: np.ndarray, exact: np.ndarray) -> list[tuple[np.ndarray, ...]] | None:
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
