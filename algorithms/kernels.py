"""The per-column loops. Columns are independent and innermost, so each loop vectorises along N.

`algorithms.cuda` compiles the same source with `columns` as a thread's own share. A kernel that loops over `columns`
must therefore touch column j of its outputs only from turn j of such a loop.
"""

import numba
import numpy as np

kernel = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"nnan", "ninf", "nsz", "contract"})
columns = range
nearest = np.rint

ZERO = np.float32(0)
HALF = np.float32(0.5)
ONE = np.float32(1)
NEGLIGIBLE = np.float32(1e-30)
SEARCH_SCRATCH_ROWS = 7


@kernel
def search_ranges(
    W: np.ndarray,
    importance: np.ndarray,
    factors: np.ndarray,
    top: np.float32,
    symmetric: bool,
    positive: bool,
    scales: np.ndarray,
    zeros: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """For each block and column, keep the multiple of the min-max scale with the least weighted squared error."""
    blocks, block_size, n = W.shape
    low, high, span, inverse = scratch[0], scratch[1], scratch[2], scratch[3]
    zero, error, least = scratch[4], scratch[5], scratch[6]
    middle = (top + ONE) * HALF
    for b in range(blocks):
        for j in columns(n):
            low[j] = ZERO
            high[j] = ZERO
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
        for f in range(len(factors)):
            factor = factors[f]
            for j in columns(n):
                inverse[j] = ONE / (span[j] * factor)
            for j in columns(n):
                centred = nearest((top - (low[j] + high[j]) * inverse[j]) * HALF)
                zero[j] = middle if symmetric else min(max(centred, ZERO), top)
                error[j] = ZERO
            for k in range(block_size if len(factors) > 1 else 0):
                weight = importance[b, k] * factor * factor
                for j in columns(n):
                    exact = W[b, k, j] * inverse[j] + zero[j]
                    miss = exact - min(max(nearest(exact), ZERO), top)
                    error[j] += weight * miss * miss
            for j in columns(n):
                if f == 0 or error[j] < least[j]:
                    least[j] = error[j]
                    scales[b, j] = span[j] * factor
                    zeros[b, j] = np.int32(zero[j])


@kernel
def round_blocks(W: np.ndarray, scales: np.ndarray, zeros: np.ndarray, top: np.float32, codes: np.ndarray) -> None:
    blocks, block_size, n = W.shape
    for b in range(blocks):
        for k in range(block_size):
            for j in range(n):
                code = nearest(W[b, k, j] / scales[b, j]) + np.float32(zeros[b, j])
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
            zero = np.float32(zeros[j])
            code = min(max(nearest(target[j] / scales[j]) + zero, ZERO), top)
            codes[k, j] = np.int32(code)
            target[j] = (code - zero) * scales[j]
        for j in columns(n):
            updated[k, j] -= target[j]
            errors[k, j] -= target[j]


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
def pack_words(codes: np.ndarray, bits: int, words: np.ndarray) -> None:
    count, per_word, n = codes.shape
    for w in range(count):
        for k in range(per_word):
            shift = np.uint32(k * bits)
            for j in range(n):
                words[w, j] |= np.uint32(codes[w, k, j]) << shift
