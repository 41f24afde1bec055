"""Run one stage's tasks on a pool, with progress."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.progress import Advance, Progress
from pipeline.report import TaskSpan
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
        self._by_worker: dict[Worker, list[TaskSpan]] = {}

    def add(self, stage: str, worker: Worker, task: Task, start: float, end: float) -> None:
        own = self._by_worker.setdefault(worker, [])
        start, end = (round(moment - self._started, 3) for moment in (start, end))
        if own and (own[-1].stage, own[-1].task) == (stage, task.label):  # a sequential shard is many small tasks
            own[-1].end = end
        else:
            number = list(self._by_worker).index(worker) + 1
            own.append(TaskSpan(worker=number, stage=stage, task=task.label, start=start, end=end))

    @property
    def spans(self) -> list[TaskSpan]:
        return [span for own in self._by_worker.values() for span in own]


@dataclass(frozen=True)
class Executor:
    pool: Pool
    progress: Progress
    memory: int  # the most that one task may use
    timeline: Timeline

    def run(self, title: str, tasks: Sequence[Task]) -> list[Any]:
        """The tasks' results."""
        if not tasks:
            return []
        with self.progress.stage(title, [TYPICAL.seconds(task.cost) for task in tasks]) as advance:
            return self.run_within(title, tasks, advance)

    def run_within(self, title: str, tasks: Sequence[Task], advance: Advance = lambda index: None) -> list[Any]:
        """As `run`, for tasks that are part of a stage whose progress the caller shows."""
        results: list[Any] = [None] * len(tasks)
        due = time.monotonic() + SECONDS_BETWEEN_WATCHES

        def record(index: int, result: Any) -> None:
            results[index] = result
            tasks[index].discard_input()
            advance(index)

        def watch(index: int) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + SECONDS_BETWEEN_WATCHES
                if not tasks[index].has_input():
                    raise OvertakenError(f"the input of {tasks[index].label} is gone")

        scheduler = Scheduler(self.pool, tasks, self.progress.say)
        scheduler.run(record, watch)
        for span in scheduler.spans:
            self.timeline.add(title, *span)
        return results
