"""The comparing wave: shards cut from the stitched files, against the float model's last hidden states."""

import uuid
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

from algorithms.metrics.divergence import Divergence
from algorithms.metrics.fidelity import Fidelity
from pipeline.models.source import WeightFiles
from pipeline.output.stitch import Stitched
from pipeline.planning import costs
from pipeline.schedules.shard_tasks import ForwardTask
from pipeline.schedules.wave import LaneInput
from pipeline.storage.store import Lane
from pipeline.workers.context import Context, arriving
from pipeline.workers.executor import Executor
from pipeline.workers.scheduler import Task
from shards.graph.subgraph import Extractor
from shards.inference import predictions
from shards.inputs.feeder import Feeder
from shards.runtime import Runner
from shards.spec import Program, Shard
from shards.tensors import Reader


@dataclass(frozen=True)
class Head:
    """A model's last shard, and the lane that brings its input."""

    program: Program
    feeder: Feeder
    weights: WeightFiles
    lane: Lane


@dataclass(frozen=True)
class CompareTask(Task):
    """The end of the wave: both models' last shards, each on its own activations."""

    span: range
    original: Head
    quantized: Head
    share: slice  # of the batches
    in_wave = True

    def has_input(self) -> bool:
        return all(head.lane.is_complete(self.span.start) for head in (self.original, self.quantized))

    def run(self, context: Context) -> dict[int, Divergence | Fidelity]:
        """One result for each row, by its number, so that their sum is the same however they were shared."""
        runners = [
            Runner(head.program, head.feeder, Reader(head.weights), context.cpu, quantized=head is self.quantized)
            for head in (self.original, self.quantized)
        ]
        feeder, results = self.original.feeder, dict[int, Divergence | Fidelity]()
        with (
            arriving(self.original.lane, self.span.start, context, self.share) as expected,
            arriving(self.quantized.lane, self.span.start, context, self.share) as actual,
        ):
            for batches in zip(expected, actual, strict=True):
                for inputs in zip(*batches, strict=True):
                    number = int(inputs[0].numbers[0])
                    if feeder.predicts_tokens:
                        results[number] = predictions.compare_heads(runners, inputs, feeder.output, context.cpu.threads)
                    else:
                        results[number] = predictions.compare_last_shards(runners, inputs, feeder.output)
        return results


def compare_with(reference: LaneInput, stitched: Stitched, executor: Executor, title: str) -> Any:
    """Gives a `Divergence` for a language model, and a `Fidelity` for any other."""
    return reduce(add, compare_rows(reference, stitched, executor, title))


def compare_rows(reference: LaneInput, stitched: Stitched, executor: Executor, title: str) -> list[Any]:
    """As `compare_with`, for each row in turn."""
    plan = stitched.plan
    *body, head = plan.parts
    extractor = Extractor(stitched.view, plan.analysis.job.qdq_level, plan.feeder.selections)
    # A lane of its own, so that it cannot read a batch that a lost worker wrote late for an earlier model.
    lane = Lane(stitched.saved.folder / "activations" / uuid.uuid4().hex, reference.lane.batches)
    lane.fill(reference.batches)

    def quantized(shard: Shard) -> Program:
        return extractor.extract(shard.takes, shard.gives)

    tasks: list[Task] = []
    for index, part in enumerate(body):
        shard = replace(part.shard, program=quantized(part.shard))
        cost = costs.quantized_run_cost(shard, plan.load)
        tasks.append(
            ForwardTask(
                label=f"shard {index}",
                cost=replace(cost, memory=min(cost.memory, plan.worker_bytes)),
                span=part.span,
                shard=shard,
                weights=stitched.weights,
                feeder=stitched.feeder,
                lanes=[lane],
                quantized=True,
            )
        )
    heads = (
        Head(head.shard.program, plan.feeder, stitched.source.weights, reference.lane),
        Head(quantized(head.shard), stitched.feeder, stitched.weights, lane),
    )
    for share, cost in costs.comparison_shares(head.shard, plan.load, lane.batches, len(executor.pool.workers())):
        tasks.append(CompareTask("the head", cost, head.span, *heads, share))

    shares = executor.run(title, tasks)[len(body) :]
    lane.folder.remove_all()
    by_number = {number: result for share in shares for number, result in share.items()}
    return [by_number[number] for number in sorted(by_number)]
