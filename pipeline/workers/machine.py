"""What this machine has to offer, within any container's limits."""

import math
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

import psutil

from algorithms.device import Device
from pipeline.workers.fleet import Node
from shards.errors import GPU_REMEDY, InputError

CGROUP = Path("/sys/fs/cgroup")


def this_node(device: str) -> Node:
    return Node("this machine", cores(), free_memory(), 0 if device == "cpu" else _count_gpus())


def open_gpu(threads: int) -> Device:
    try:
        from algorithms.cuda import CudaDevice

        return CudaDevice(threads)
    except Exception as error:  # missing packages, libraries and drivers each have their own class
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise InputError(f"The GPU cannot be used ({cause}). {GPU_REMEDY}") from None


def _count_gpus() -> int:
    with suppress(ImportError, RuntimeError):
        import cupy

        return int(cupy.cuda.runtime.getDeviceCount())
    return 0


def cores() -> int:
    process = psutil.Process()
    count = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers("cpu/cpu.cfs_period_us")
    return min(count, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else count


def free_memory() -> int:
    limits = _numbers("memory.max") + _numbers("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *limits])


def processor() -> str:
    with suppress(OSError, TypeError):
        return re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]  # type: ignore[index]
    return platform.processor() or platform.machine()


def _numbers(name: str) -> list[int]:
    """The numbers in a cgroup file, where no limit is written as `max` or -1."""
    with suppress(OSError):
        return [int(word) for word in (CGROUP / name).read_text().split() if word.isdecimal()]
    return []
