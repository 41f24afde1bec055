"""What every task needs of the worker that runs it."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from algorithms.compute.device import Device
from pipeline.storage.store import Lane
from pipeline.workers.scheduler import CancelledError
from shards.inputs.feeder import Batch
from shards.readahead import ahead

SHORTEST_POLL, LONGEST_POLL = 0.002, 0.25


@dataclass
class Context:
    """The worker, as a task sees it."""

    device: Device
    cancelled: threading.Event = field(default_factory=threading.Event)

    @property
    def cpu(self) -> Device:
        """The gate runs here on any worker, since its figures must be those of the target's kernels."""
        return Device(self.device.threads)

    def check(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError

    def checked[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """`items`, until the task is cancelled."""
        for item in items:
            self.check()
            yield item


@contextmanager
def arriving(lane: Lane, cut: int, context: Context, share: slice = slice(None)) -> Iterator[Iterator[Batch]]:
    """A lane's batches, or a `share` of them, in order, each fetched while the one before it is in use."""
    abandoned = threading.Event()

    def fetch(index: int) -> Batch:
        pause = SHORTEST_POLL
        while (batch := lane.get(cut, index)) is None:
            context.check()
            if abandoned.wait(pause):
                raise CancelledError
            pause = min(1.25 * pause, LONGEST_POLL)
        return batch

    with closing(ahead(fetch, range(lane.batches)[share])) as batches:
        try:
            yield context.checked(batches)
        finally:
            abandoned.set()
