"""The gate's first check: each stitched shard must be what its solve made, whatever its width."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.output.stitch import Stitched
from pipeline.planning import costs
from pipeline.planning.plan import PlannedShard
from pipeline.report import ShardCheck, finite
from pipeline.storage.folders import Folder
from pipeline.storage.store import Solutions, SolvedModel
from pipeline.workers.context import Context
from pipeline.workers.executor import Executor
from pipeline.workers.scheduler import Task
from shards.graph import onnx_graph
from shards.graph.subgraph import Extractor
from shards.inference.weight_probes import Probe, is_copy
from shards.spec import FLOAT_RESPONSE, result_key
from shards.tensors import Reader, TensorRef
from shards.weights.layout import layout

TOLERANCE, FLOAT_NOISE = 0.1, 1e-7


@dataclass(frozen=True, kw_only=True)
class CheckTask(Task):
    """Weights are probed. What no probe reaches, such as folded norms and experts, is compared byte for byte."""

    number: int
    probes: Sequence[Probe]
    predicted: Sequence[float]
    copies: Sequence[tuple[TensorRef, TensorRef]]  # as stitched, and as solved
    stitched: Folder
    solutions: Solutions

    def run(self, context: Context) -> ShardCheck:
        stitched, solutions = Reader(self.stitched), Reader(self.solutions)
        errors = [probe.error(stitched, solutions, context.cpu) for probe in self.probes]
        is_intact = all(is_copy(*pair, stitched, solutions) for pair in self.copies)
        return ShardCheck(
            shard=self.number,
            predicted=_mean(self.predicted),
            measured=finite(_mean(errors)) if is_intact else None,
            passed=is_intact and np.allclose(errors, self.predicted, rtol=TOLERANCE, atol=FLOAT_NOISE),
        )


def check_shards(stitched: Stitched, solved: SolvedModel, executor: Executor) -> list[ShardCheck]:
    plan, extractor, initializers = stitched.plan, Extractor(stitched.view), stitched.view.graph.initializers

    def task_for(number: int, part: PlannedShard) -> CheckTask:
        tensors, predicted = solved.shards[part.span].tensors, solved.shards[part.span].solve_log.predicted
        weights = [weight for weight in part.shard.weights if not weight.experts and weight.label in predicted]
        probes = [
            Probe(w, extractor.extract(w.ends[:1], w.ends[1:]), tensors[result_key(FLOAT_RESPONSE, w.label)])
            for w in weights
        ]
        unprobed = tensors.keys() - {result_key(name, weight.label) for weight in weights for name in layout(weight)}
        copies = [
            (onnx_graph.stored(initializers[name]), tensors[key])
            for name, key in stitched.rewritten.result_keys.items()
            if key in unprobed and name in initializers
        ]
        cost = costs.probe_cost(part.shard)
        return CheckTask(
            label=f"shard {number}",
            cost=replace(cost, memory=min(cost.memory, plan.worker_bytes)),
            number=number,
            probes=probes,
            predicted=[predicted[weight.label] for weight in weights],
            copies=copies,
            stitched=stitched.folder,
            solutions=solved.solutions,
        )

    parts = (part for part in plan.parts if part.shard.weights)
    return executor.run("Checking", [task_for(number, part) for number, part in enumerate(parts)])


def _mean(errors: Sequence[float]) -> float:
    return sum(errors) / max(1, len(errors))
