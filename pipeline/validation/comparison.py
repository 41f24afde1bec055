"""The comparing wave: shards cut from the stitched files, against the float model's last hidden states."""

import uuid
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

from algorithms.metrics.divergence import Divergence
from algorithms.metrics.fidelity import Fidelity
from pipeline.data.batches import IDS, NUMBERS
from pipeline.output.stitched import Stitched
from pipeline.planning import costs
from pipeline.schedules.shard_task import Pass, ShardTask
from pipeline.schedules.wave import LaneInput
from pipeline.storage.folders import Folder
from pipeline.storage.store import Lane, Row
from pipeline.workers.context import Context, arriving
from pipeline.workers.executor import Executor
from pipeline.workers.resources import Cost
from shards.graph.subgraph import Extractor
from shards.inference import predictions
from shards.inputs.tensor_feeds import Signature
from shards.inputs.token_feeds import Decoder
from shards.runtime import Runner
from shards.spec import Program, Shard
from shards.tensors import Reader


@dataclass(frozen=True)
class Head:
    """A model's last shard, and the lane that brings its input."""

    program: Program
    decoder: Decoder
    weights: Folder
    lane: Lane


@dataclass(frozen=True)
class CompareTask:
    """The end of the wave: both models' last shards, each on its own activations."""

    label: str
    cost: Cost
    span: range
    original: Head
    quantized: Head
    share: slice  # of the batches
    in_wave: bool = True

    def run(self, context: Context) -> dict[int, Divergence | Fidelity]:
        """One result for each row, by its number, so that their sum is the same however they were shared."""
        original, quantized = (
            Runner(head.program, head.decoder, Reader(head.weights), context.cpu, quantized=head is self.quantized)
            for head in (self.original, self.quantized)
        )
        runners, decoder, results = (original, quantized), self.original.decoder, dict[int, Divergence | Fidelity]()
        with (
            arriving(self.original.lane, self.span.start, context, self.share) as expected,
            arriving(self.quantized.lane, self.span.start, context, self.share) as actual,
        ):
            for batches in zip(expected, actual, strict=True):
                for rows in zip(*batches, strict=True):
                    context.check()
                    ids, carried, output = rows[0][IDS], tuple(map(_activations, rows)), decoder.output
                    number = int(rows[0][NUMBERS][0])
                    if isinstance(decoder, Signature):
                        results[number] = predictions.compare_last_shards(ids, runners, carried, output)
                    else:
                        results[number] = predictions.compare_heads(
                            ids[0], runners, carried, output, context.cpu.threads
                        )
        return results


def compare_with(reference: LaneInput, stitched: Stitched, executor: Executor, title: str) -> Any:
    """Gives a `Divergence` for a language model, and a `Fidelity` for any other."""
    return reduce(add, compare_rows(reference, stitched, executor, title))


def compare_rows(reference: LaneInput, stitched: Stitched, executor: Executor, title: str) -> list[Any]:
    """As `compare_with`, for each row in turn."""
    plan = stitched.plan
    assert plan.decoder is not None
    *body, head = plan.parts
    extractor = Extractor(stitched.view, stitched.qdq_level, plan.decoder.selections)
    # A lane of its own, so that it cannot read a batch that a lost worker wrote late for an earlier model.
    lane = Lane(stitched.folder / "activations" / uuid.uuid4().hex, reference.lane.batches)
    lane.fill(reference.batches)

    def quantized(shard: Shard) -> Program:
        return extractor.extract(shard.takes, shard.gives)

    tasks: list[ShardTask | CompareTask] = []
    for index, part in enumerate(body):
        shard = replace(part.shard, program=quantized(part.shard))
        cost = costs.quantized_run_cost(shard, plan.load)
        tasks.append(
            ShardTask(
                label=f"shard {index}",
                cost=replace(cost, memory=min(cost.memory, plan.worker_bytes)),
                span=part.span,
                shard=shard,
                weights=stitched.data_folder,
                decoder=stitched.decoder,
                passes=[Pass(lane, calibrates=False, hands_on=True)],
                solutions=None,
                quantized=True,
            )
        )
    heads = (
        Head(head.shard.program, plan.decoder, stitched.source.folder, reference.lane),
        Head(quantized(head.shard), stitched.decoder, stitched.data_folder, lane),
    )
    for share, cost in costs.comparison_shares(head.shard, plan.load, lane.batches, len(executor.pool.workers())):
        tasks.append(CompareTask("the head", cost, head.span, *heads, share))

    def discard_input(task: ShardTask | CompareTask) -> None:
        if isinstance(task, ShardTask):
            lane.discard(task.span.start)

    def has_input(task: ShardTask | CompareTask) -> bool:
        return lane.is_complete(task.span.start) and reference.lane.is_complete(head.span.start)

    shares = executor.run(title, tasks, discard_input, has_input)[len(body) :]
    lane.folder.remove_all()
    by_number = {number: result for share in shares for number, result in share.items()}
    return [by_number[number] for number in sorted(by_number)]


def _activations(row: Row) -> Row:
    return {name: value for name, value in row.items() if name not in (IDS, NUMBERS)}
