"""Run one stage's tasks on a pool, with progress."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.progress import Progress
from pipeline.report import Shift
from pipeline.workers.resources import Worker
from pipeline.workers.scheduler import Pool, Scheduler, Task

TYPICAL = Worker("typical", threads=1, memory=0, gflops=100)
SECONDS_BETWEEN_WATCHES = 2


class OvertakenError(Exception):
    """Another run on the same store or output removed what this one was using. Looking again repairs it."""


class Timeline:
    """Workers are numbered, since their names hold their hosts'."""

    def __init__(self, started: float) -> None:
        self._started = started
        self._by_worker: dict[Worker, list[Shift]] = {}

    def add(self, stage: str, worker: Worker, task: Task, start: float, end: float) -> None:
        own = self._by_worker.setdefault(worker, [])
        start, end = (round(moment - self._started, 3) for moment in (start, end))
        if own and (own[-1].stage, own[-1].task) == (stage, task.label):  # a sequential shard is many small tasks
            own[-1].end = end
        else:
            number = list(self._by_worker).index(worker) + 1
            own.append(Shift(worker=number, stage=stage, task=task.label, start=start, end=end))

    @property
    def shifts(self) -> list[Shift]:
        return [shift for own in self._by_worker.values() for shift in own]


@dataclass(frozen=True)
class Executor:
    pool: Pool
    progress: Progress
    memory: int  # the most that one task may use
    timeline: Timeline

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

            self._schedule(title, tasks, record, watch)
        return results

    def run_quietly(self, title: str, tasks: Sequence[Task]) -> list[Any]:
        """The results of tasks that are one small part of a stage."""
        results: list[Any] = [None] * len(tasks)
        self._schedule(title, tasks, results.__setitem__, None)
        return results

    def _schedule(
        self, title: str, tasks: Sequence[Task], record: Callable[[int, Any], None], watch: Callable[[int], None] | None
    ) -> None:
        scheduler = Scheduler(self.pool, tasks, self.progress.say)
        scheduler.run(record, watch)
        for shift in scheduler.shifts:
            self.timeline.add(title, *shift)
