"""Time a whole process, and watch the memory of everything that it starts. Linux only."""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

GIB = 2**30
LIKE_FOR_LIKE = [
    "--samples",
    "16",
    "--seq-len",
    "512",
    "--head-bits",
    "float",
    "--accuracy-level",
    "0",
    "--no-validate",
]
SHARDQUANT = [sys.executable, "-m", "pipeline"]


@dataclass(frozen=True)
class Measurement:
    seconds: float
    largest_process: int  # peak resident bytes
    whole_job: int  # peak proportional bytes, so shared pages count once
    log: str


def measure(command: Sequence[object], interval: float = 1) -> Measurement:
    largest = whole = 0
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        while process.poll() is None:
            sizes = _sizes(process.pid)
            largest = max([largest, *(peak for peak, _ in sizes)])
            whole = max(whole, sum(share for _, share in sizes))
            with suppress(subprocess.TimeoutExpired):
                process.wait(interval)
        seconds = time.perf_counter() - started
        log.seek(0)
        text = log.read()
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{text[-2000:]}")
    return Measurement(seconds, largest, whole, text)


def fresh(output: Path) -> Path:
    """`output`, with no earlier result or work store."""
    for folder in (output, output.with_name(output.name + ".work")):
        shutil.rmtree(folder, ignore_errors=True)
    return output


def _sizes(pid: int) -> list[tuple[int, int]]:
    sizes = []
    with suppress(psutil.Error):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with suppress(psutil.Error, OSError, IndexError):
                peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]
                sizes.append((1024 * int(peak), process.memory_full_info().pss))
    return sizes
