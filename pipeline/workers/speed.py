"""Measure how fast this machine multiplies."""

import timeit
from collections.abc import Callable
from functools import cache

import numpy as np
from threadpoolctl import threadpool_limits

from algorithms.compute.device import CPU, Device
from shards.inference.sessions import matrix_product

PROBE_SIZES = {"cpu": 512, "cuda": 4096}


@cache
def core_gflops() -> float:
    with threadpool_limits(1):
        return gflops(CPU)


def gflops(device: Device) -> float:
    """Measured fp32 speed. A job's products are shared about equally between BLAS and ONNX Runtime."""
    size = PROBE_SIZES[device.name]
    left, right = (device.xp.ones((size, size), np.float32) for _ in range(2))
    products = (lambda: left @ right, matrix_product(size, device))

    def time_of(product: Callable[[], object]) -> float:
        def once() -> None:
            product()
            device.synchronize()

        return min(timeit.repeat(once, number=1, repeat=12))

    return len(products) * 2 * size**3 / sum(map(time_of, products)) / 1e9
