"""Workers as threads of this process, for jobs too short to be worth starting Ray."""

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from threadpoolctl import threadpool_limits

from algorithms.compute.device import Device
from pipeline.workers.context import Context
from pipeline.workers.resources import Worker
from shards.inference.sessions import byte_product


class ThreadPool:
    def __init__(self, workers: list[Worker], threads: ThreadPoolExecutor) -> None:
        self._workers = workers
        self._threads = threads
        self._running: dict[Future[Any], Worker] = {}
        self._contexts: dict[Worker, Context] = {}

    def workers(self) -> list[Worker]:
        return self._workers

    def start(self, worker: Worker, task: Any) -> None:
        self._contexts[worker] = Context(Device(worker.threads, byte_product()))
        self._running[self._threads.submit(task.run, self._contexts[worker])] = worker

    def cancel(self, worker: Worker) -> None:
        if worker in self._contexts:
            self._contexts[worker].cancelled.set()

    def wait(self) -> list[tuple[Worker, Any]]:
        ended, _ = wait(self._running, timeout=1, return_when=FIRST_COMPLETED)
        return [(self._running.pop(future), future.exception() or future.result()) for future in ended]


@contextmanager
def thread_pool(workers: list[Worker]) -> Iterator[ThreadPool]:
    # `algorithms.compute.tiles` says why BLAS gets one thread.
    with threadpool_limits(1), ThreadPoolExecutor(len(workers)) as threads:
        pool = ThreadPool(workers, threads)
        try:
            yield pool
        finally:
            for worker in workers:
                pool.cancel(worker)
