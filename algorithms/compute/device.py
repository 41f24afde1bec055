"""Where the large arrays live. Vectors and small corners always stay on the host, in NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from algorithms.compute import tiles

ByteProduct = Callable[[np.ndarray, np.ndarray], np.ndarray]  # `(a - 128)ᵀ b` of uint8 and int8, exactly, in int32


class Device:
    """The CPU. `algorithms.compute.cuda` has the other kind."""

    name = "cpu"
    xp: Any = np
    column_tile = tiles.COLUMNS

    def __init__(self, threads: int = 1, byte_product: ByteProduct | None = None) -> None:
        self.threads, self.byte_product = threads, byte_product

    @property
    def kernels(self) -> Any:
        from algorithms.compute import kernels  # Numba is slow to import, and the gate does without it

        return kernels

    def for_each(self, work: Callable[[slice], None], parts: Sequence[slice]) -> None:
        tiles.for_each(work, parts, self.threads)

    def to_host(self, array: Any) -> np.ndarray:
        return array

    def joined(self, runs: Sequence[Any], width: int) -> np.ndarray:
        """Several runs' values of one activation, as `[tokens, width]`."""
        runs = [run.reshape(-1, width) for run in runs]
        return runs[0] if len(runs) == 1 else self.xp.concatenate(runs)

    def synchronize(self) -> None:
        """Wait for queued work."""

    def release(self) -> None:
        """Hand back cached memory."""


CPU = Device()
