"""The running distribution of one tensor's values.

A value's bin is the top half of its fp32 bits, so bins are under 1% wide at any magnitude and never move. Counts
therefore add exactly, and neither the order of batches nor their division among workers changes the result.
"""

from collections.abc import Iterator

import numpy as np

from algorithms.compute.device import CPU

BINS = 2**16
SIGN = BINS // 2
INFINITY = 0x7F80  # its bin; those above it, up to the sign, hold NaN


class Histogram:
    def __init__(self) -> None:
        self.counts = np.zeros(BINS, np.int64)
        self.low, self.high = 0.0, 0.0  # exact, and widened to hold zero

    def add(self, values: np.ndarray) -> None:
        flat = np.ascontiguousarray(values, np.float32).reshape(-1)
        CPU.kernels.count_top_halves(flat.view(np.uint32), self.counts)
        self.low, self.high = float(flat.min(initial=self.low)), float(flat.max(initial=self.high))

    @property
    def has_nan(self) -> bool:
        return bool(np.isnan(self.high))

    @property
    def finite(self) -> bool:
        return bool(np.isfinite([self.low, self.high]).all())

    def bins(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The lower edges, upper edges and counts of the bins in use, in rising order, without those of zero."""
        magnitudes = np.arange(1, INFINITY, dtype=np.uint32)
        used = np.concatenate([magnitudes[::-1] + SIGN, magnitudes])
        used = used[self.counts[used] > 0]
        ends = np.clip((np.stack([used, used + 1]) << 16).view(np.float32).astype(np.float64), self.low, self.high)
        return ends.min(axis=0), ends.max(axis=0), self.counts[used]

    def bands(self) -> Iterator[np.ndarray]:
        """All of it in pieces, to carry to another machine."""
        yield np.array([self.low, self.high])
        yield self.counts

    def merge(self, bands: Iterator[np.ndarray]) -> None:
        low, high = next(bands)
        self.low, self.high = float(np.minimum(self.low, low)), float(np.maximum(self.high, high))
        self.counts += next(bands)
