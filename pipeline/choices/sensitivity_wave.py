"""How much each of many small changes costs a model's output, measured by one wave.

Batch 0 is the float model's. Each shard passes on every batch that it gets, and adds one for each of its own changes:
batch 0 again, with only that change made. The last shard compares their outputs with those of batch 0.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from pipeline.data.batches import in_batches
from pipeline.data.samples import SHORTEST_ROW, Rows, count_tokens
from pipeline.models.source import WeightFiles
from pipeline.planning import costs
from pipeline.planning.plan import Plan
from pipeline.schedules.shard_tasks import ForwardTask
from pipeline.storage.folders import Folder
from pipeline.storage.store import Lane, Solutions, SolvedModel
from pipeline.workers.context import Context, arriving
from pipeline.workers.executor import Executor
from shards.inputs.feeder import Batch, Microbatch
from shards.runtime import Runner
from shards.spec import Shard, result_key
from shards.tensors import Reader, TensorRef


@dataclass(frozen=True, kw_only=True)
class SensitivityTask(ForwardTask, ABC):
    changes: Sequence[Any]
    solutions: Solutions
    tensors: Mapping[str, TensorRef]
    is_last: bool

    @abstractmethod
    def changed(self, change: Any, batch: Batch, reader: Reader, context: Context) -> Batch:
        """What the shard hands on with one change made."""

    @abstractmethod
    def distance(self, expected: Microbatch, actual: Microbatch, context: Context) -> float: ...

    def run(self, context: Context) -> list[float]:
        outputs = self._outputs(context)
        if not self.is_last:
            for index, batch in enumerate(outputs):
                self.lanes[0].put(self.span.stop, index, batch)
            return []
        expected = next(outputs)
        return [sum(self.distance(*pair, context) for pair in zip(expected, batch, strict=True)) for batch in outputs]

    def solved_bytes(self, part: str, owner: str) -> np.ndarray:
        return Reader(self.solutions).checked(self.tensors[result_key(part, owner)])

    def _outputs(self, context: Context) -> Iterator[Batch]:
        reader, first = Reader(self.weights), list[Microbatch]()
        runner = Runner(self.shard.program, self.feeder, reader, context.device)
        with arriving(self.lanes[0], self.span.start, context) as batches:
            for batch in batches:
                first = first or batch
                yield runner.run_all(batch, self.shard.gives)
        del runner  # its session makes room for those of the changes
        for change in context.checked(self.changes):
            yield self.changed(change, first, reader, context)


@dataclass(frozen=True)
class SensitivityWave:
    plan: Plan
    weights: WeightFiles
    solved: SolvedModel
    scratch: Folder
    executor: Executor

    def opening_rows(self, rows: Rows) -> Rows:
        """The first few hundred tokens or, for a model of fixed length, the first row."""
        taken, room = [], self.plan.feeder.fixed_length or costs.SENSITIVITY_TOKENS
        for row in rows:
            if room < SHORTEST_ROW:
                break
            taken.append(row[:room])
            room -= len(row)
        return taken

    def measure(
        self, kind: type[SensitivityTask], changes_of: Callable[[Shard], Mapping[str, Any]], rows: Rows
    ) -> dict[str, float]:
        """The distance that each named change makes on `rows`."""
        plan, names, tasks = self.plan, list[str](), []
        Lane(self.scratch, 1).fill([chain.from_iterable(in_batches(rows))])
        for index, part in enumerate(plan.parts):
            changes, batches_in = changes_of(part.shard), 1 + len(names)
            names += changes
            cost = costs.shard_cost(part.shard, count_tokens(rows) * (1 + len(names)), False, plan.load)
            tasks.append(
                kind(
                    label=f"shard {index}",
                    cost=replace(cost, memory=plan.worker_bytes),
                    span=part.span,
                    shard=part.shard,
                    changes=list(changes.values()),
                    weights=self.weights,
                    solutions=self.solved.solutions,
                    tensors=self.solved.shards[part.span].tensors if part.shard.has_results else {},
                    feeder=plan.feeder,
                    lanes=[Lane(self.scratch, batches_in)],
                    is_last=part is plan.parts[-1],
                )
            )
        return dict(zip(names, self.executor.run("Weighing", tasks)[-1], strict=True))
