"""The gate's first check: each stitched shard must be what its solve made, whatever its width."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.models.source import WeightFiles
from pipeline.output.stitch import Stitched
from pipeline.planning import costs
from pipeline.planning.plan import PlannedShard
from pipeline.report import ShardCheck, finite
from pipeline.storage.folders import Folder
from pipeline.storage.store import Solutions, SolvedModel
from pipeline.workers.context import Context
from pipeline.workers.executor import Executor
from pipeline.workers.scheduler import Task
from shards.experts.probes import ExpertProbe
from shards.graph import onnx_graph
from shards.graph.subgraph import Extractor
from shards.inference.weight_probes import Probe, is_copy
from shards.spec import FLOAT_RESPONSE, Shard, result_key
from shards.tensors import Reader, TensorRef
from shards.weights.layout import layout

TOLERANCE, FLOAT_NOISE = 0.1, 1e-7


@dataclass(frozen=True, kw_only=True)
class CheckTask(Task):
    """Weights are probed. What no probe reaches, such as folded norms and most experts, is compared byte for byte."""

    number: int
    probes: Sequence[Probe]
    expert_probes: Sequence[ExpertProbe]
    predicted: Sequence[float]
    copies: Sequence[tuple[TensorRef, TensorRef]]  # as stitched, and as solved
    source: WeightFiles
    stitched: Folder
    solutions: Solutions

    def run(self, context: Context) -> ShardCheck:
        stitched, solutions = Reader(self.stitched), Reader(self.solutions)
        errors = [probe.error(stitched, solutions, context.cpu) for probe in self.probes]
        is_intact = all(is_copy(*pair, stitched, solutions) for pair in self.copies)
        is_intact &= all(
            probe.passes(Reader(self.source), stitched, solutions, context.cpu) for probe in self.expert_probes
        )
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
            expert_probes=list(_expert_probes(part.shard, extractor, tensors)),
            predicted=[predicted[weight.label] for weight in weights],
            copies=copies,
            source=stitched.source.weights,
            stitched=stitched.folder,
            solutions=solved.solutions,
        )

    parts = (part for part in plan.parts if part.shard.weights)
    return executor.run("Checking", [task_for(number, part) for number, part in enumerate(parts)])


def _expert_probes(shard: Shard, extractor: Extractor, tensors: Mapping[str, TensorRef]) -> Iterator[ExpertProbe]:
    weights = {weight.name: weight for weight in shard.weights}
    # The site whose gains an up projection has: its own or, in the sequential schedule, that of its input.
    sites = {weight.name: site for site in (*shard.sites, *shard.experts) for weight in site.weights}
    for mixture in shard.program.mixtures:
        if mixture.up.name in weights and mixture.down.name in weights:
            site = sites.get(mixture.up.name)
            program = extractor.extract([mixture.tokens, mixture.router], [mixture.output])
            gains = tensors[result_key("gains", site.activation)] if site and site.needs_mul else None
            yield ExpertProbe(mixture, (weights[mixture.up.name], weights[mixture.down.name]), program, tensors, gains)


def _mean(errors: Sequence[float]) -> float:
    return sum(errors) / max(1, len(errors))
