"""Group samples into the batches that go from shard to shard."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.data.spool import Example
from shards.inputs.feeder import Microbatch

BATCH_TOKENS = 512
Sample = np.ndarray | Example


@dataclass(frozen=True)
class PendingBatch:
    """Its microbatches' arrays are put together only when they are wanted."""

    rows: Sequence[Sample]
    runs: list[list[int]]  # the numbers of each microbatch's rows

    def __iter__(self) -> Iterator[Microbatch]:
        for run in self.runs:
            yield Microbatch({}, np.stack([np.asarray(self.rows[number]) for number in run]), np.array(run))


def in_batches(rows: Sequence[Sample], stacked: bool = False, only: Iterable[int] | None = None) -> list[PendingBatch]:
    """The rows, or `only` those of some numbers.

    Short rows share a batch, so that Hessian updates and transfers stay large. Rows of one length may also be `stacked`
    into one run of the model, which needs no padding. They are sorted, so their order in the data changes nothing.
    """
    batches: list[list[list[int]]] = []
    tokens = BATCH_TOKENS
    for number in sorted(
        range(len(rows)) if only is None else only, key=lambda number: (-len(rows[number]), rows[number].tobytes())
    ):
        if tokens >= BATCH_TOKENS:
            batches.append([])
            tokens = 0
        runs = batches[-1]
        if not (stacked and runs and _form(rows[runs[-1][0]]) == _form(rows[number])):
            runs.append([])
        runs[-1].append(number)
        tokens += len(rows[number])
    return [PendingBatch(rows, runs) for runs in batches]


def _form(row: Sample) -> tuple[int, np.dtype]:
    return len(row), row.dtype
