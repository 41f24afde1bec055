"""Bars on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pipeline import units
from pipeline.redaction import redacted

SECONDS_BETWEEN_LINES = 5
Advance = Callable[[int], None]


class Progress:
    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._started = time.monotonic()

    def say(self, message: str) -> None:
        if not self._quiet:
            print(f"[{time.monotonic() - self._started:6.1f} s] {redacted(message)}", file=sys.stderr, flush=True)

    @contextmanager
    def stage(self, title: str, weights: Sequence[float]) -> Iterator[Advance]:
        """Yields a function to call with each finished step's index. `weights` are the steps' relative lengths."""
        total, started = sum(weights) or 1, time.monotonic()
        done: list[float] = []

        def status() -> str:
            left = (time.monotonic() - started) * (total / sum(done) - 1) if sum(done) > total / 100 else None
            ending = "" if left is None or len(done) == len(weights) else f", about {units.duration(left)} left"
            return f"{len(done)}/{len(weights)}{ending}"

        with (self._bar if sys.stderr.isatty() and not self._quiet else self._lines)(title) as show:

            def advance(index: int) -> None:
                done.append(weights[index])
                show(1 if len(done) == len(weights) else sum(done) / total, status())

            show(0, status())
            yield advance

    @contextmanager
    def _lines(self, title: str) -> Iterator[Callable[[float, str], None]]:
        due = 0.0

        def show(share: float, status: str) -> None:
            nonlocal due
            if share == 1 or time.monotonic() >= due:
                due = time.monotonic() + SECONDS_BETWEEN_LINES
                self.say(f"{title}: {status}")

        yield show

    @contextmanager
    def _bar(self, title: str) -> Iterator[Callable[[float, str], None]]:
        from rich import console, progress

        columns = (f"{title:<11}", progress.BarColumn(), progress.TimeElapsedColumn(), "{task.description}")
        with progress.Progress(*columns, console=console.Console(stderr=True), refresh_per_second=2) as bars:
            bar = bars.add_task("", total=1)
            yield lambda share, status: bars.update(bar, completed=share, description=status)
