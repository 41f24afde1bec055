"""The per-column loops. Columns are independent and innermost, so each loop vectorises along N.

`cuda.py` compiles the same source with `columns` as a thread's own share. A kernel that loops over `columns`
must therefore touch column j of its outputs only from turn j of such a loop.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np

columns = range
nearest = np.rint

ZERO = np.float32(0)
HALF = np.float32(0.5)
ONE = np.float32(1)
NEGLIGIBLE = np.float32(1e-30)
SEARCH_SCRATCH_ROWS = 8


def kernel(function: Callable[..., None]) -> Any:
    compiled = numba.njit(function, nogil=True, error_model="numpy", fastmath={"nnan", "ninf", "nsz", "contract"})
    with suppress(RuntimeError):  # with a read-only install and no home, each process compiles its own
        compiled.enable_caching()
    return compiled


@kernel
def search_ranges(
    W: np.ndarray,
    importance: np.ndarray,
    factors: np.ndarray,
    shifts: np.ndarray,
    by_magnitude: bool,
    top: np.float32,
    symmetric: bool,
    positive: bool,
    float_zeros: bool,
    scales: np.ndarray,
    zeros: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """For each block and column, keep the grid with the least weighted squared error.

    A candidate is a multiple of the min-max scale, and a zero point that is shifted from the one that centres it.
    `by_magnitude` makes large weights count for more.
    """
    blocks, block_size, n = W.shape
    low, high, span, inverse = scratch[0], scratch[1], scratch[2], scratch[3]
    zero, error, least, typical = scratch[4], scratch[5], scratch[6], scratch[7]
    middle = (top + ONE) * HALF
    for b in range(blocks):
        for j in columns(n):
            low[j] = ZERO
            high[j] = ZERO
            typical[j] = ZERO
        for k in range(block_size):
            for j in columns(n):
                low[j] = min(low[j], W[b, k, j])
                high[j] = max(high[j], W[b, k, j])
        for j in columns(n):
            # A signed scale puts the largest magnitude on the symmetric grid's longer side.
            extreme = high[j] if high[j] > -low[j] else low[j]
            step = -extreme / middle if symmetric else (high[j] - low[j]) / top
            if symmetric and positive:
                step = max(high[j] / (middle - ONE), -low[j] / middle)
            span[j] = step if abs(step) > NEGLIGIBLE else ONE
        for k in range(block_size if by_magnitude else 0):
            for j in columns(n):
                typical[j] += abs(W[b, k, j] / span[j]) / np.float32(block_size)
        for f in range(len(factors)):
            factor, shift = factors[f], shifts[f]
            for j in columns(n):
                inverse[j] = ONE / (span[j] * factor)
            for j in columns(n):
                centred = (top - (low[j] + high[j]) * inverse[j]) * HALF + shift
                zero[j] = middle if symmetric else min(max(centred if float_zeros else nearest(centred), ZERO), top)
                error[j] = ZERO
            for k in range(block_size if len(factors) > 1 else 0):
                weight = importance[b, k] * factor * factor
                for j in columns(n):
                    steps = W[b, k, j] * inverse[j]
                    miss = steps + zero[j] - min(max(nearest(steps + zero[j]), ZERO), top)
                    emphasis = typical[j] + abs(steps) * factor if by_magnitude else ONE
                    error[j] += weight * emphasis * miss * miss
            for j in columns(n):
                if f == 0 or error[j] < least[j]:
                    least[j] = error[j]
                    scales[b, j] = span[j] * factor
                    zeros[b, j] = zero[j]


@kernel
def round_blocks(W: np.ndarray, scales: np.ndarray, zeros: np.ndarray, top: np.float32, codes: np.ndarray) -> None:
    blocks, block_size, n = W.shape
    for b in range(blocks):
        for k in range(block_size):
            for j in range(n):
                whole = nearest(zeros[b, j])  # kept out of the rounding, so that it cannot move a tie
                code = nearest(W[b, k, j] / scales[b, j] + (zeros[b, j] - whole)) + whole
                codes[b, k, j] = np.int32(min(max(code, ZERO), top))


@kernel
def round_with_feedback(
    updated: np.ndarray,
    feedback: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    top: np.float32,
    codes: np.ndarray,
    errors: np.ndarray,
    target: np.ndarray,
) -> None:
    """Round one block from its last row to its first, each row making up for those before it.

    `errors` comes in as the original weights and leaves as original minus rounded. `updated` is overwritten.
    """
    block_size, n = updated.shape
    for k in range(block_size - 1, -1, -1):
        for j in columns(n):
            target[j] = updated[k, j]
        for i in range(k + 1, block_size):
            share = feedback[i, k]
            for j in columns(n):
                target[j] += share * updated[i, j]
        for j in columns(n):
            zero = zeros[j]
            code = min(max(nearest(target[j] / scales[j] + zero), ZERO), top)
            codes[k, j] = np.int32(code)
            target[j] = (code - zero) * scales[j]
        for j in columns(n):
            updated[k, j] -= target[j]
            errors[k, j] -= target[j]


@kernel
def descend(
    gradient: np.ndarray,
    H: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    top: np.float32,
    steps: np.ndarray,
    moved: np.ndarray,
) -> None:
    """Move each code of one block in turn to where the loss is least. `steps` are the codes less their zero points."""
    block_size, n = steps.shape
    for k in range(block_size):
        for j in columns(n):
            code = nearest(steps[k, j] + zeros[j] + gradient[k, j] / (H[k, k] * scales[j]))
            step = min(max(code, ZERO), top) - zeros[j]
            moved[j] = (step - steps[k, j]) * scales[j]
            steps[k, j] = step
        for i in range(k + 1, block_size):
            share = H[i, k]
            for j in columns(n):
                gradient[i, j] -= share * moved[j]


@kernel
def gather_lower(H: np.ndarray, order: np.ndarray, gain: np.ndarray, first: int, out: np.ndarray) -> None:
    """Fill rows `first` onward of the lower triangle of `(gain * H * gain)[order][:, order]` from `H`'s."""
    for row in range(len(out)):
        p = order[first + row]
        if p < len(H):
            for j in columns(first + row + 1):
                q = order[j]
                if q < len(H):
                    out[row, j] = H[max(p, q), min(p, q)] * gain[p] * gain[q]


@kernel
def add_scaled(
    out: np.ndarray,
    first_row: int,
    first_column: int,
    sums: np.ndarray,
    row_scales: np.ndarray,
    column_scales: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
) -> None:
    """Add a tile of integer `sums` times their scales, and `leftᵀ right`, to its place in `out`."""
    for i in range(len(sums)):
        row, scale = out[first_row + i, first_column : first_column + sums.shape[1]], row_scales[i]
        for j in range(len(row)):
            row[j] += np.float32(sums[i, j]) * scale * column_scales[j]
        for t in range(len(left)):
            share = left[t, i]
            for j in range(len(row)):
                row[j] += share * right[t, j]


@kernel
def pack_words(codes: np.ndarray, bits: int, words: np.ndarray) -> None:
    count, per_word, n = codes.shape
    for w in range(count):
        for k in range(per_word):
            shift = np.uint32(k * bits)
            for j in range(n):
                words[w, j] |= np.uint32(codes[w, k, j]) << shift


@kernel
def count_top_halves(words: np.ndarray, counts: np.ndarray) -> None:
    """Zeros are half of a Relu's output. They are spread over spare counters, so that no sum waits for the last."""
    bins = np.uint32(len(counts))
    spread = np.zeros(bins + 16, np.int64)
    for i in range(len(words)):
        top = words[i] >> np.uint32(16)
        spread[top + np.uint32(top == 0) * (bins + np.uint32(i & 15))] += 1
    for b in range(bins):
        counts[b] += spread[b]
    counts[0] += spread[bins:].sum()


@kernel
def round_balanced(
    steps: np.ndarray, order: np.ndarray, means: np.ndarray, from_window: np.ndarray, from_column: np.ndarray
) -> None:
    """Round `[channels, taps, N]` in place, each up or down, against the errors so far in its window and column."""
    _, taps, n = steps.shape
    window, column = np.zeros(n, np.float32), np.zeros(n, np.float32)
    for turn in range(len(order)):
        window[:] = ZERO
        for tap in range(taps):
            row, near, far, mean = steps[order[turn], tap], from_window[turn, tap], from_column[turn, tap], means[turn]
            for j in range(n):
                value = row[j]
                row[j] = min(max(nearest(value - near * window[j] - far * column[j]), np.floor(value)), np.ceil(value))
                window[j] += row[j] - value
                column[j] += mean * (row[j] - value)
