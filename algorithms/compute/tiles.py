"""Threads over fixed tiles.

BLAS divides a product differently for each thread count, which moves the last bits and then some codes. So BLAS runs
on one thread, and the work is divided here, by shape alone: the result is the same on any number of cores.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

COLUMNS = 1024
THREAD_NAME = "tile"


def tiles(stop: int, size: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def for_each(work: Callable[[slice], None], parts: Sequence[slice], threads: int) -> None:
    is_nested = threading.current_thread().name.startswith(THREAD_NAME)
    if threads == 1 or len(parts) < 2 or is_nested:
        for part in parts:
            work(part)
        return
    with ThreadPoolExecutor(threads, THREAD_NAME) as pool:
        list(pool.map(work, parts))


def column_tiles(count: int, widest: int = COLUMNS) -> list[slice]:
    """The fewest tiles that are no wider than `widest`, of even widths."""
    return tiles(count, -(-count // -(-count // widest)))


def sample_of(count: int, most: int) -> slice:
    """At most `most` of `count` items, evenly spaced. The step is odd, to meet both kinds of interleaved columns."""
    return slice(0, count, -(-count // most) | 1)
