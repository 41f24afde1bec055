"""An NVIDIA GPU: CuPy for the products, and the CPU's kernels compiled again with a thread for each column."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from numba_cuda_mlir import cuda

from algorithms.compute import kernels
from algorithms.compute.device import Device

KERNELS = ("descend", "gather_lower", "round_with_feedback", "search_ranges")
LAUNCH = (512, 64)  # blocks and threads; the loops stride over any columns beyond them


@cuda.jit(device=True)
def own_columns(count: int) -> range:
    return range(cuda.grid(1), count, cuda.gridsize(1))


@cuda.jit(device=True)
def nearest(value: float) -> np.float32:
    """Ties go to even, as with `np.rint`, which Numba cannot compile for a GPU."""
    return np.float32(round(value))


@cache
def for_cuda(name: str) -> Any:
    source = getattr(kernels, name).py_func
    names = source.__globals__ | {"columns": own_columns, "nearest": nearest}
    return cuda.jit(FunctionType(source.__code__, names, name))


class CudaDevice(Device):
    """The first visible GPU. CuPy and Numba both queue on its default stream, so they need no waits between them."""

    name = "cuda"
    column_tile = 2**14

    def __init__(self, threads: int = 1) -> None:
        super().__init__(threads)
        # TF32 keeps ten bits of each factor, which is too few for a Cholesky factor. Both are read at start-up.
        os.environ["NVIDIA_TF32_OVERRIDE"] = os.environ["CUPY_TF32"] = "0"
        import cupy

        self.xp = cupy
        probe = cupy.asarray(np.eye(256, dtype=np.float32) * np.float32(1 + 2**-16))
        if self.to_host(probe @ probe)[0, 0] == 1:
            raise RuntimeError("TF32 was switched on before shardquant started")

    @property
    def kernels(self) -> Any:
        return SimpleNamespace(**{name: self._launcher(name) for name in KERNELS})

    def for_each(self, work: Callable[[slice], None], parts: Sequence[slice]) -> None:
        for part in parts:
            work(part)

    def to_host(self, array: Any) -> np.ndarray:
        return self.xp.asnumpy(array)

    def synchronize(self) -> None:
        self.xp.cuda.runtime.deviceSynchronize()

    def release(self) -> None:
        self.xp.get_default_memory_pool().free_all_blocks()

    def _launcher(self, name: str) -> Callable[..., None]:
        def launch(*arguments: Any) -> None:
            shared = (cuda.as_cuda_array(a, sync=False) if isinstance(a, self.xp.ndarray) else a for a in arguments)
            for_cuda(name)[LAUNCH](*shared)

        return launch
