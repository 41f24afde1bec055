"""Place tasks on workers. It knows no Ray, so real and simulated pools share it.

A wave task reads what the one before it writes. They go out lowest first, and a lost one takes the place of the
highest one running, so one worker is always enough and nothing deadlocks.
"""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from pipeline import units
from pipeline.errors import JobError
from pipeline.workers.resources import Cost, Worker

CRASHES_ALLOWED = 3
LOSSES_ALLOWED = 20
PATIENCE = 30 * 60  # seconds to wait for a worker, which is ample to replace a spot machine
PATIENCE_WITH_SMALL_WORKERS = 5 * 60
CLEARLY_FASTER = 1.5


@dataclass(frozen=True)
class Task:
    """Plain data. A subclass has `run(context)`, which needs no Ray, and may be called twice."""

    in_wave: ClassVar[bool] = False
    label: str
    cost: Cost
    # Two tasks that do this one's work in turn, so that the second can leave the wave for a slower worker.
    handover: tuple[Task, Task] | None = field(default=None, kw_only=True)

    def has_input(self) -> bool:
        """Asked of the lowest wave task, whose input must all be there."""
        return True

    def discard_input(self) -> None:
        """Called once the task has ended."""


class Pool(Protocol):
    def workers(self) -> list[Worker]:
        """Those alive now."""

    def start(self, worker: Worker, task: Any) -> None: ...

    def cancel(self, worker: Worker) -> None:
        """Ask the worker to give up its task, which then ends with `CancelledError` or its usual outcome."""

    def wait(self) -> list[tuple[Worker, Any]]:
        """Each ended task's result or exception. Returns within about a second."""


class CancelledError(Exception):
    pass


class LostError(Exception):
    """The worker's machine went away."""


class CrashedError(LostError):
    """The worker's process died on a machine that is still there."""


class OutOfMemoryError(Exception):
    def __init__(self, task: Task, cause: str) -> None:
        super().__init__(cause)
        self.task = task


class Scheduler:
    def __init__(self, pool: Pool, tasks: Sequence[Task], say: Callable[[str], None]) -> None:
        self.spans: list[tuple[Worker, Task, float, float]] = []  # who ran what, from when to when
        self._started: dict[Worker, float] = {}
        self._pool = pool
        self._tasks = list(tasks)
        self._handed_over: dict[int, Task] = {}
        self._say = say
        self._pending = list(range(len(tasks)))
        self._running: dict[Worker, int] = {}
        self._cancelling: set[Worker] = set()
        self._losses: Counter[tuple[int, type]] = Counter()

    def run(self, finished: Callable[[int, Any], None], watch: Callable[[int], None] | None = None) -> None:
        """Call `finished` with each task's index and result, and `watch` now and then with the lowest wave task's."""
        last_active = time.monotonic()
        try:
            while self._pending or self._running:
                self._dispatch()
                if self._running:
                    last_active = time.monotonic()
                else:
                    self._check_patience(time.monotonic() - last_active)
                for index, worker, outcome in self._ended():
                    if isinstance(outcome, BaseException):
                        self._retry(index, worker, outcome)
                    elif index in self._handed_over:
                        self._tasks[index] = self._handed_over.pop(index)
                        self._pending = sorted([*self._pending, index])
                    else:
                        finished(index, outcome)
                if watch and (wave := self._wave(self._pending) + self._wave([*self._running.values()])):
                    watch(min(wave))
        except Exception:
            self._drain()
            raise

    def _check_patience(self, idle_seconds: float) -> None:
        if idle_seconds > PATIENCE_WITH_SMALL_WORKERS and self._pool.workers():
            raise OutOfMemoryError(self._tasks[self._pending[0]], "fits none of the workers that are left")
        if idle_seconds > PATIENCE:
            raise JobError(f"No worker came for {units.duration(PATIENCE)}. Add one, and run again to resume.")

    def _ended(self) -> list[tuple[int, Worker, Any]]:
        ended = [(self._running.pop(worker), worker, outcome) for worker, outcome in self._pool.wait()]
        self.spans += [(w, self._tasks[index], self._started[w], time.monotonic()) for index, w, _ in ended]
        self._cancelling &= self._running.keys()
        return ended

    def _drain(self) -> None:
        for worker in self._running:
            self._pool.cancel(worker)
        while self._running:
            self._ended()

    def _retry(self, index: int, worker: Worker, error: BaseException) -> None:
        task = self._tasks[index]
        if isinstance(error, MemoryError):
            raise OutOfMemoryError(task, "ran out of memory")
        if isinstance(error, LostError):
            self._losses[index, type(error)] += 1
            # The kernel kills for memory without a word, so that is the likeliest cause of repeated crashes.
            if self._losses[index, CrashedError] > CRASHES_ALLOWED:
                raise OutOfMemoryError(task, f"killed its worker {CRASHES_ALLOWED + 1} times, probably for memory")
            if self._losses[index, LostError] > LOSSES_ALLOWED:
                raise JobError(f"{task.label} lost its machine over {LOSSES_ALLOWED} times. Run again to resume.")
            self._say(f"Lost {worker.name}; {task.label} will run again")
        elif not isinstance(error, CancelledError):
            raise error
        self._pending = sorted([*self._pending, index])

    def _dispatch(self) -> None:
        workers = self._pool.workers()
        for index in self._wave(self._pending):
            leaders = self._leaders(self._tasks[index], workers)
            worker = next((worker for worker in leaders if worker not in self._running), None)
            if worker is None:
                self._make_room(index, leaders)
                break
            self._offer_solve(index, worker, leaders, workers)
            self._start(index, worker)
        for index in [index for index in self._pending if not self._tasks[index].in_wave]:
            if all(worker in self._running for worker in workers):
                break
            able = self._by_speed(self._tasks[index], workers)
            if worker := next((w for w in able if w not in self._running and self._in_time(index, w, able)), None):
                self._start(index, worker)

    def _start(self, index: int, worker: Worker) -> None:
        self._pool.start(worker, self._tasks[index])
        self._pending.remove(index)
        self._running[worker], self._started[worker] = index, time.monotonic()

    def _offer_solve(self, index: int, worker: Worker, leaders: Sequence[Worker], workers: Sequence[Worker]) -> None:
        """Leave a task's solve to a worker outside the leaders, if that frees `worker` sooner and ends in time."""
        task = self._tasks[index]
        if task.handover is None:
            return
        observing, solving = task.handover
        if worker.seconds(observing.cost) >= worker.seconds(task.cost):
            return
        # What the leaders have left once this shard is calibrated, at the very least.
        ahead = (len(self._wave(self._pending)) // len(leaders) - 1) * leaders[0].seconds(observing.cost)
        spare = self._by_speed(solving, list(set(workers).difference(leaders, self._running)))
        if sum(w.seconds(solving.cost) <= ahead for w in spare) > len(self._handed_over):
            self._tasks[index], self._handed_over[index] = observing, solving

    def _make_room(self, index: int, leaders: Sequence[Worker]) -> None:
        """Cancel the highest task that waits on this one. With no leaders, that goes on until none is left to wait."""
        later = [other for other in self._wave([*self._running.values()]) if other > index]
        waiting = [worker for worker in leaders or self._running if self._running[worker] in later]
        if waiting and not self._cancelling:
            highest = max(waiting, key=self._running.__getitem__)
            self._cancelling.add(highest)
            self._pool.cancel(highest)

    def _leaders(self, task: Task, workers: Sequence[Worker]) -> list[Worker]:
        """The fastest workers, as many as end the wave soonest when it moves at the pace of the slowest of them."""
        able = self._by_speed(task, workers)
        left = len(self._wave([*self._pending, *self._running.values()]))
        paces = [worker.seconds(task.cost) for worker in able]
        pace = min(paces, key=lambda pace: pace * -(-left // bisect_right(paces, pace)), default=0)
        return able[: bisect_right(paces, pace)]

    def _in_time(self, index: int, worker: Worker, able: Sequence[Worker]) -> bool:
        """Whether `worker` would end a task no later than the clearly faster ones could end all that is waiting."""
        seconds = worker.seconds(self._tasks[index].cost)
        faster = [other for other in able if other.seconds(self._tasks[index].cost) * CLEARLY_FASTER < seconds]
        if not faster:
            return True
        return seconds * len(faster) <= sum(faster[0].seconds(self._tasks[other].cost) for other in self._pending)

    def _by_speed(self, task: Task, workers: Sequence[Worker]) -> list[Worker]:
        return sorted((w for w in workers if w.memory >= task.cost.memory), key=lambda w: w.seconds(task.cost))

    def _wave(self, indices: Sequence[int]) -> list[int]:
        return [index for index in indices if self._tasks[index].in_wave]
