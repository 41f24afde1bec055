"""Run one stage's tasks on a pool, with progress."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.fleet import Worker
from pipeline.progress import Progress
from pipeline.scheduler import Pool, Scheduler, Task

TYPICAL = Worker("typical", threads=1, memory=0, gflops=100)
SECONDS_BETWEEN_WATCHES = 2


class OvertakenError(Exception):
    """Another run on the same store or output removed what this one was using. Looking again repairs it."""


@dataclass(frozen=True)
class Crew:
    pool: Pool
    progress: Progress
    memory: int  # the most that one task may use

    def run(
        self,
        title: str,
        tasks: Sequence[Task],
        finished: Callable[[Any], None] = lambda task: None,
        can_go_on: Callable[[Any], bool] = lambda task: True,
    ) -> list[Any]:
        """The tasks' results. `can_go_on` is asked of the lowest wave task, whose input must all be there."""
        results: list[Any] = [None] * len(tasks)
        if not tasks:
            return results
        due = time.monotonic() + SECONDS_BETWEEN_WATCHES

        def watch(index: int) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + SECONDS_BETWEEN_WATCHES
                if not can_go_on(tasks[index]):
                    raise OvertakenError(f"the input of {tasks[index].label} is gone")

        with self.progress.stage(title, [TYPICAL.seconds(task.cost) for task in tasks]) as advance:

            def record(index: int, result: Any) -> None:
                results[index] = result
                finished(tasks[index])
                advance(index)

            Scheduler(self.pool, tasks, self.progress.say).run(record, watch)
        return results
