"""Integer codes to bytes, and back."""

import numpy as np

from algorithms.compute.device import CPU

STAGGER = 16  # rows that are a power of two apart evict each other from the cache


def pack_columns(codes: np.ndarray, bits: int) -> np.ndarray:
    """`[K, N]` codes as `[N, ceil(K * bits / 8)]` bytes, the earliest code in the lowest bits."""
    count, n = codes.shape
    per_word = 32 // bits
    if count % per_word:
        codes = np.pad(codes, ((0, -count % per_word), (0, 0)))
    # Transposing whole words moves a quarter as many items as transposing bytes.
    words = np.zeros((len(codes) // per_word, n + STAGGER), np.uint32)
    CPU.kernels.pack_words(codes.reshape(-1, per_word, n), bits, words)
    return np.ascontiguousarray(words[:, :n].T, dtype="<u4").view(np.uint8)[:, : -(-count * bits // 8)]


def unpack_rows(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` codes in each row of bytes."""
    codes = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return codes.reshape(len(packed), -1)[:, :count]
