"""Threads over fixed tiles.

BLAS divides a product differently for each thread count, which moves the last bits and then some codes. So BLAS runs
on one thread, and the work is divided here, by shape alone: the result is the same on any number of cores.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor


def tiles(stop: int, size: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def for_each(work: Callable[[slice], None], parts: Sequence[slice], threads: int) -> None:
    if threads == 1 or len(parts) < 2:
        for part in parts:
            work(part)
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, parts))
