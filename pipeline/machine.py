"""What this machine has to offer, within any container's limits."""

import math
import os
import platform
import re
import timeit
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

from pipeline.fleet import Node
from shards.runtime import matrix_product

CGROUP = Path("/sys/fs/cgroup")
PROBE_SIZE = 512


def this_node() -> Node:
    return Node("this machine", cores(), free_memory())


def cores() -> int:
    process = psutil.Process()
    count = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers("cpu/cpu.cfs_period_us")
    return min(count, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else count


def free_memory() -> int:
    limits = _numbers("memory.max") + _numbers("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *limits])


@cache
def core_gflops() -> float:
    """One core's fp32 speed. A job's products are shared about equally between BLAS and ONNX Runtime."""
    square = np.ones((PROBE_SIZE, PROBE_SIZE), np.float32)
    with threadpool_limits(1):
        products = (lambda: square @ square.copy(), matrix_product(PROBE_SIZE))
        seconds = sum(min(timeit.repeat(product, number=1, repeat=12)) for product in products)
    return len(products) * 2 * PROBE_SIZE**3 / seconds / 1e9


def processor() -> str:
    with suppress(OSError, TypeError):
        return re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]  # type: ignore[index]
    return platform.processor() or platform.machine()


def _numbers(name: str) -> list[int]:
    """The numbers in a cgroup file, where no limit is written as `max` or -1."""
    with suppress(OSError):
        return [int(word) for word in (CGROUP / name).read_text().split() if word.isdecimal()]
    return []
