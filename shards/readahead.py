"""Overlap reading with computing."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def ahead[Item, Result](fetch: Callable[[Item], Result], items: Iterable[Item], depth: int = 1) -> Generator[Result]:
    """`map(fetch, items)`, with the next `depth` results on their way while the caller uses one."""
    with ThreadPoolExecutor(depth) as pool:
        coming: deque[Future[Result]] = deque()
        for item in items:
            coming.append(pool.submit(fetch, item))
            if len(coming) > depth:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
