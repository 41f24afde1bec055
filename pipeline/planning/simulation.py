"""Simulated workers for the real scheduler, to estimate how long a fleet will take."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.workers.resources import Worker
from pipeline.workers.scheduler import Scheduler, Task


@dataclass(frozen=True)
class SimulatedTask(Task):
    """One outside the wave."""

    label: str = field(default="", kw_only=True)


@dataclass(frozen=True)
class SimulatedWaveTask(SimulatedTask):
    """It spends `wave_share` of its time on `batches` equal batches, and the rest on its solve."""

    in_wave = True
    batches: int
    wave_share: float = 1


class SimulatedPool:
    """No worker fails, so wave tasks start in order, and each one's input is known when it starts."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.now = 0.0
        self._workers = list(workers)
        self._ends: dict[Worker, float] = {}
        self._arrivals: list[float] = []  # when the latest wave task hands on each batch

    def workers(self) -> list[Worker]:
        return self._workers

    def start(self, worker: Worker, task: SimulatedTask) -> None:
        clock, seconds = self.now, worker.seconds(task.cost)
        if isinstance(task, SimulatedWaveTask):
            inputs, self._arrivals = self._arrivals[: task.batches] or [0.0] * task.batches, []
            for arrival in inputs:
                clock = max(clock, arrival) + seconds * task.wave_share / len(inputs)
                self._arrivals.append(clock)
            seconds *= 1 - task.wave_share
        self._ends[worker] = clock + seconds

    def cancel(self, worker: Worker) -> None:
        raise AssertionError("nothing is lost, so nothing is cancelled")

    def wait(self) -> list[tuple[Worker, Any]]:
        if not self._ends:
            raise ValueError("a task fits no simulated worker")
        worker = min(self._ends, key=self._ends.__getitem__)
        self.now = self._ends.pop(worker)
        return [(worker, None)]


def simulate(tasks: Sequence[SimulatedTask], workers: Sequence[Worker]) -> float:
    """Seconds until the last task ends."""
    pool = SimulatedPool(workers)
    Scheduler(pool, tasks, say=print).run(lambda index, result: None)
    return pool.now
