"""The real scheduler on simulated workers."""

import random
from dataclasses import replace

import pytest

from pipeline.planning.simulation import SimulatedPool, SimulatedTask, SimulatedWaveTask, simulate
from pipeline.workers.resources import Cost, Node, Worker, WorkerPolicy
from pipeline.workers.scheduler import CancelledError, CrashedError, LostError, OutOfMemoryError, Scheduler

GIB = 2**30
LAYER = SimulatedWaveTask(Cost(GIB, flops=1e13, suits_gpu=True), batches=128, wave_share=0.9)


def workers(count, gflops=100, memory=8 * GIB, **more):
    return [Worker(f"{gflops} {memory} {more} {index}", 1, memory, gflops, **more) for index in range(count)]


def placements(tasks, executor):
    placed, pool = [], SimulatedPool(executor)
    start = pool.start
    pool.start = lambda worker, task: (placed.append((worker, task)), start(worker, task))
    Scheduler(pool, tasks, print).run(lambda index, result: None)
    return placed


@pytest.mark.parametrize(("count", "efficiency"), [(4, 0.9), (8, 0.8), (32, 0.7)])
def test_more_workers_shorten_the_wave(count, efficiency):
    assert simulate([LAYER] * 80, workers(1)) / simulate([LAYER] * 80, workers(count)) >= efficiency * count


@pytest.mark.parametrize("seed", range(40))
def test_a_much_slower_worker_never_lengthens_the_job(seed):
    draw = random.Random(seed)
    solve = SimulatedTask(Cost(GIB, flops=1e12))
    halved = replace(LAYER, handover=(SimulatedWaveTask(Cost(GIB, flops=9.2e12), 128, 9 / 9.2), solve))
    tasks = [draw.choice([LAYER, halved, solve])] * draw.randint(1, 80) + [solve] * draw.randint(0, 5)
    fast = workers(draw.randint(1, 32))
    assert simulate(tasks, [*workers(1, gflops=5), *fast]) <= simulate(tasks, fast) * (1 + 1e-9)


def test_gpus_calibrate_and_xeons_take_what_they_can_finish_in_time():
    handover = SimulatedWaveTask(Cost(GIB, 9e12, seconds=0.01, suits_gpu=True), 128), SimulatedTask(Cost(GIB, 1e12))
    data_free = SimulatedTask(Cost(GIB, core_seconds=1))
    tasks = [*[replace(LAYER, handover=handover)] * 80, data_free]
    gpus, xeons = workers(2, gpu_gflops=20_000), workers(4, gflops=500)
    placed = placements(tasks, xeons + gpus)
    assert {worker for worker, task in placed if task.in_wave} == set(gpus)
    assert {task for worker, task in placed if worker in xeons} == {handover[1], data_free}
    assert simulate(tasks, xeons + gpus) < simulate(tasks, gpus)


def test_a_task_goes_only_where_it_fits():
    large = replace(LAYER, cost=replace(LAYER.cost, memory=10 * GIB))
    placed = placements([LAYER, large] * 10, workers(3) + workers(1, memory=16 * GIB))
    assert all(worker.memory >= task.cost.memory for worker, task in placed)


@pytest.mark.parametrize(
    ("node", "limits", "threads"),
    [
        (Node("", 2, 24 * GIB), {}, [1, 1]),
        (Node("", 2, 24 * GIB), {"workers": 1}, [2]),
        (Node("", 32, 256 * GIB), {}, [8] * 4),
        (Node("", 32, 9 * GIB), {}, [16] * 2),
        (Node("", 32, 256 * GIB, gpus=2), {}, [16] * 2),
        (Node("", 4, 24 * GIB), {"threads": 1, "workers": 3}, [1] * 3),
    ],
)
def test_threads_come_from_a_nodes_cores_and_memory(node, limits, threads):
    assert WorkerPolicy(4 * GIB, **limits).threads_on(node) == threads


class UnreliablePool:
    """A task can end only once the one before it has. Workers come and go at random, but one always remains."""

    def __init__(self, seed):
        self.draw, self.alive, self.running, self.done = random.Random(seed), workers(4), {}, []
        self.cancelled, self.turns = set(), 0

    def workers(self):
        return self.alive

    def start(self, worker, task):
        assert worker in self.alive
        assert worker not in self.running
        self.running[worker] = int(task.label)

    def cancel(self, worker):
        self.cancelled.add(worker)

    def wait(self):
        self.turns += 1
        assert self.turns < 2000, "deadlock"
        worker = self.draw.choice(self.alive)
        if self.draw.random() < 0.01:
            self.alive = [*self.alive, replace(worker, name=str(self.turns))]
        if len(self.alive) > 1 and self.draw.random() < 0.1:
            self.alive = [other for other in self.alive if other != worker]
            return [(worker, LostError())] * (self.running.pop(worker, None) is not None)
        if worker in self.cancelled:
            self.cancelled.remove(worker)
            del self.running[worker]
            return [(worker, CancelledError())]
        if self.running.get(worker) == len(self.done):
            self.done.append(self.running.pop(worker))
            return [(worker, None)]
        return []


@pytest.mark.parametrize("seed", range(30))
def test_losing_workers_never_deadlocks_the_wave(seed):
    pool, finished = UnreliablePool(seed), []
    Scheduler(pool, [replace(LAYER, label=str(index)) for index in range(30)], print).run(
        lambda i, _: finished.append(i)
    )
    assert finished == list(range(30))


def test_a_task_that_keeps_killing_its_worker_is_not_retried_for_ever():
    pool = SimulatedPool(workers(2))
    wait = pool.wait
    pool.wait = lambda: [(worker, CrashedError()) for worker, _ in wait()]
    with pytest.raises(OutOfMemoryError, match="killed its worker 4 times"):
        Scheduler(pool, [LAYER], print).run(lambda index, result: None)


def test_losing_the_only_large_worker_does_not_hang(monkeypatch):
    monkeypatch.setattr("pipeline.workers.scheduler.PATIENCE_WITH_SMALL_WORKERS", 0)
    (large,), pool = workers(1, memory=16 * GIB), UnreliablePool(0)
    pool.alive, pool.draw.random, wait = [large, *workers(1)], lambda: 1, pool.wait

    def lose_it_first():
        pool.alive, pool.wait = pool.alive[1:], wait
        del pool.running[large]
        return [(large, LostError())]

    pool.wait = lose_it_first
    tasks = [replace(LAYER, label="0", cost=Cost(10 * GIB, 1)), replace(LAYER, label="1")]
    with pytest.raises(OutOfMemoryError, match="fits none of the workers"):
        Scheduler(pool, tasks, print).run(lambda index, result: None)
