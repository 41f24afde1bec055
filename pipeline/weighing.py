"""How much each of many small changes costs a model's output, measured by one wave.

Batch 0 is the float model's. Each shard passes on every batch that it gets, and adds one for each of its own changes:
batch 0 again, with only that change made. The last shard compares their outputs with those of batch 0.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline import costs
from pipeline.context import Context, arriving
from pipeline.fleet import Cost
from pipeline.plan import Plan
from pipeline.samples import Rows, count_tokens
from pipeline.stage import Crew
from pipeline.storage import Folder
from pipeline.store import IDS, NUMBERS, Lane, Row, Solutions, in_batches
from shards.decoder import Decoder
from shards.runtime import Runner
from shards.spec import Shard
from shards.tensors import Reader, Stored


@dataclass(frozen=True)
class WeighingTask(ABC):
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

    def _outputs(self, context: Context) -> Iterator[list[Row]]:
        reader, first = Reader(self.weights), None
        runner = Runner(self.shard.program, self.decoder, reader, context.device)
        with arriving(self.lane, self.span.start, context) as batches:
            for rows in batches:
                first = first or rows
                yield self.through(runner, rows, context)
        del runner
        for change in self.changes:
            yield self.changed(change, first or [], reader, context)


@dataclass(frozen=True)
class Scales:
    """Where a weighing runs."""

    plan: Plan
    weights: Folder
    solutions: Solutions
    scratch: Folder
    crew: Crew

    def weigh(
        self, kind: type[WeighingTask], changes_of: Callable[[Shard], Mapping[str, Any]], rows: Rows
    ) -> dict[str, float]:
        """The distance that each named change makes on `rows`."""
        plan, lane, names, tasks = self.plan, Lane(self.scratch, 1), list[str](), []
        assert plan.decoder is not None
        lane.fill([[row for batch in in_batches(rows) for row in batch]])
        for index, part in enumerate(plan.parts):
            lane, changes = replace(lane, batches=1 + len(names)), changes_of(part.shard)
            names += changes
            cost = costs.shard_cost(part.shard, count_tokens(rows) * (1 + len(names)), False, plan.load)
            tensors = self.solutions.get(part.span).tensors if part.shard.has_results else {}
            places = self.weights, self.solutions, tensors, plan.decoder, lane, part is plan.parts[-1]
            cost = replace(cost, memory=plan.worker_bytes)
            tasks.append(kind(f"shard {index}", cost, part.span, part.shard, list(changes.values()), *places))
        distances = self.crew.run(
            "Weighing",
            tasks,
            lambda task: task.lane.discard(task.span.start),
            lambda task: task.lane.is_complete(task.span.start),
        )[-1]
        return dict(zip(names, distances, strict=True))
