"""Time a whole process, and watch the memory of everything that it starts. Linux only."""

import math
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
LIKE_FOR_LIKE_GRID = ["--seq-len", "512", "--head-bits", "float", "--accuracy-level", "0", "--no-validate"]
LIKE_FOR_LIKE = ["--samples", "16", *LIKE_FOR_LIKE_GRID]
SHARDQUANT = [sys.executable, "-m", "pipeline"]


@dataclass(frozen=True)
class Measurement:
    seconds: float
    largest_process: int  # peak resident bytes
    whole_job: int  # peak proportional bytes, so shared pages count once
    log: str


class FailedError(RuntimeError):
    def __init__(self, command: Sequence[object], cause: str, measurement: Measurement) -> None:
        super().__init__(f"{command} failed:\n{measurement.log[-2000:]}")
        self.cause, self.measurement = cause, measurement


def measure(
    command: Sequence[object], interval: float = 1, memory_cap: float = math.inf, time_cap: float = math.inf
) -> Measurement:
    largest = whole = 0
    cause = None
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        while process.poll() is None:
            sizes = _sizes(process.pid)
            largest = max([largest, *(peak for peak, _ in sizes)])
            whole = max(whole, sum(share for _, share in sizes))
            if whole > memory_cap or time.perf_counter() - started > time_cap:
                cause = f"ended at the cap on {'memory' if whole > memory_cap else 'time'}"
                process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(interval)
        seconds = time.perf_counter() - started
        log.seek(0)
        text = log.read()
    measurement = Measurement(seconds, largest, whole, text)
    if process.returncode:
        raise FailedError(command, cause or text.strip().rpartition("\n")[2][:160], measurement)
    return measurement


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
