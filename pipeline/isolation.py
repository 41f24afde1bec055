"""Keep an object in a fresh process, whose memory is then its own, and is all given back."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import loky  # `multiprocessing` would import the caller's script a second time

from pipeline.errors import JobError

# loky would take a model's growing memory for a leak, and replace its process.
ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": str(2**62), "PYTHONSAFEPATH": "1"}
IGNORING_CTRL_C = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN)}  # the parent answers it
_held: dict[str, Any] = {}  # in that process


@contextmanager
def isolated(make: Callable[[], Any], label: str) -> Iterator[Callable[..., Iterator[Any]]]:
    """Gives `ask(work, *arguments)`, which yields or raises what `work(make(), *arguments)` does. All are pickled."""
    process = loky.ProcessPoolExecutor(1, env=ENVIRONMENT, **IGNORING_CTRL_C)
    made = process.submit(_make, make)  # while the caller goes on

    def ask(work: Callable[..., Iterator[Any]], *arguments: Any) -> Iterator[Any]:
        made.result()
        process.submit(_begin, work, arguments).result()
        while items := process.submit(_next_item).result():
            yield from items

    try:
        yield ask
    except loky.BrokenProcessPool:
        raise JobError(f"The process that ran {label} died. It may have run out of memory.") from None
    finally:
        process.shutdown(kill_workers=True)


def _make(make: Callable[[], Any]) -> None:
    _held["subject"] = make()


def _begin(work: Callable[..., Iterator[Any]], arguments: tuple[Any, ...]) -> None:
    _held["items"] = work(_held["subject"], *arguments)


def _next_item() -> list[Any]:
    return list(islice(_held["items"], 1))
