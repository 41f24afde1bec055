"""What this machine has to offer, within any container's limits."""

import math
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

import psutil

from algorithms.compute.device import Device
from pipeline.workers.resources import Node
from shards.errors import GPU_REMEDY, InputError

CGROUP, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")


def this_node(device: str) -> Node:
    return Node("this machine", cores(), free_memory(), 0 if device == "cpu" else _count_gpus())


def open_gpu(threads: int) -> Device:
    try:
        from algorithms.compute.cuda import CudaDevice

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
    for group in _cgroups("cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us") + _numbers(
            group / "cpu.cfs_period_us"
        )
        if len(quota) == 2:
            count = min(count, math.ceil(quota[0] / quota[1]))
    return count


def free_memory() -> int:
    free = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        limits = (limit for name in MEMORY_LIMITS for limit in _numbers(group / name))
        # Our own memory is counted in every estimate, and the page cache gives way.
        used = re.search(r"^(?:anon|total_rss) (\d+)", _text(group / "memory.stat"), re.MULTILINE)
        by_others = max(0, int(used[1]) - psutil.Process().memory_info().rss) if used else 0
        free = min([free, *(max(1, limit - by_others) for limit in limits)])
    return int(free)


def _cgroups(controller: str) -> list[Path]:
    """This process's and all above it, in both versions. A container sees its own as the root; a Slurm job does not."""
    groups = [CGROUP, CGROUP / controller]
    for line in _text(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, own = CGROUP / controller if controllers else CGROUP, Path(path.lstrip("/"))
            groups += [root / group for group in (own, *own.parents)]
    return groups


def processor() -> str:
    with suppress(OSError, TypeError):
        return re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]  # type: ignore[index]
    return platform.processor() or platform.machine()


def _numbers(path: Path) -> list[int]:
    """The numbers in a cgroup file, where no limit is written as `max` or -1."""
    return [int(word) for word in _text(path).split() if word.isdecimal()]


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text()
    return ""
