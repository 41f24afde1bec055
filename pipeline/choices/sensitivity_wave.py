"""How much each of many small changes costs a model's output, measured by one wave.

Batch 0 is the float model's. Each shard passes on every batch that it gets, and adds one for each of its own changes:
batch 0 again, with only that change made. The last shard compares their outputs with those of batch 0.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.data.batches import IDS, NUMBERS, in_batches
from pipeline.data.samples import SHORTEST_ROW, Rows, count_tokens
from pipeline.planning import costs
from pipeline.planning.plan import Plan
from pipeline.storage.folders import Folder
from pipeline.storage.store import Lane, Row, Solution, Solutions
from pipeline.workers.context import Context, arriving
from pipeline.workers.executor import Executor
from pipeline.workers.resources import Cost
from shards.inputs.token_feeds import Decoder
from shards.runtime import Runner
from shards.spec import Shard, result_key
from shards.tensors import Reader, Stored


@dataclass(frozen=True, kw_only=True)
class SensitivityTask(ABC):
    label: str
    cost: Cost
    span: range
    shard: Shard
    changes: Sequence[Any]
    weights: Folder
    solutions: Solutions
    tensors: Mapping[str, Stored]
    decoder: Decoder
    lane: Lane
    is_last: bool
    in_wave: bool = True

    @abstractmethod
    def changed(self, change: Any, rows: list[Row], reader: Reader, context: Context) -> list[Row]:
        """What the shard hands on with one change made."""

    @abstractmethod
    def distance(self, expected: Row, actual: Row, context: Context) -> float: ...

    def run(self, context: Context) -> list[float]:
        outputs = self._outputs(context)
        if not self.is_last:
            for index, rows in enumerate(outputs):
                self.lane.put(self.span.stop, index, rows)
            return []
        expected = next(outputs)
        return [sum(self.distance(*pair, context) for pair in zip(expected, rows, strict=True)) for rows in outputs]

    def through(self, runner: Runner, rows: list[Row], context: Context) -> list[Row]:
        context.check()
        return [runner.run(row[IDS], row, [IDS, NUMBERS, *self.shard.gives])[0] for row in rows]

    def solved_bytes(self, part: str, owner: str) -> np.ndarray:
        return Reader(self.solutions).checked(self.tensors[result_key(part, owner)])

    def _outputs(self, context: Context) -> Iterator[list[Row]]:
        reader, first = Reader(self.weights), list[Row]()
        runner = Runner(self.shard.program, self.decoder, reader, context.device)
        with arriving(self.lane, self.span.start, context) as batches:
            for rows in batches:
                first = first or rows
                yield self.through(runner, rows, context)
        del runner  # its session makes room for those of the changes
        for change in self.changes:
            yield self.changed(change, first, reader, context)


@dataclass(frozen=True, kw_only=True)
class SensitivityWave:
    plan: Plan
    weights: Folder
    solutions: Solutions
    solved: Mapping[range, Solution]
    scratch: Folder
    executor: Executor

    def opening_rows(self, rows: Rows) -> Rows:
        """The first few hundred tokens or, for a model of fixed length, the first row."""
        assert self.plan.decoder is not None
        taken, room = [], self.plan.decoder.fixed_length or costs.SENSITIVITY_TOKENS
        for row in rows:
            if room < SHORTEST_ROW:
                break
            taken.append(row[:room])
            room -= len(row)
        return taken

    def weigh(
        self, kind: type[SensitivityTask], changes_of: Callable[[Shard], Mapping[str, Any]], rows: Rows
    ) -> dict[str, float]:
        """The distance that each named change makes on `rows`."""
        plan, names, tasks = self.plan, list[str](), []
        assert plan.decoder is not None
        Lane(self.scratch, 1).fill([[row for batch in in_batches(rows) for row in batch]])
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
                    solutions=self.solutions,
                    tensors=self.solved[part.span].tensors if part.shard.has_results else {},
                    decoder=plan.decoder,
                    lane=Lane(self.scratch, batches_in),
                    is_last=part is plan.parts[-1],
                )
            )
        distances = self.executor.run(
            "Weighing",
            tasks,
            lambda task: task.lane.discard(task.span.start),
            lambda task: task.lane.is_complete(task.span.start),
        )[-1]
        return dict(zip(names, distances, strict=True))
