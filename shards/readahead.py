"""Overlap reading with computing."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor


def ahead[Item, Result](fetch: Callable[[Item], Result], items: Iterable[Item], depth: int = 1) -> Generator[Result]:
    """`map(fetch, items)`, with the next `depth` results on their way while the caller uses one."""
    with ThreadPoolExecutor(depth) as pool:
        yield from pool.map(fetch, items, buffersize=depth)
