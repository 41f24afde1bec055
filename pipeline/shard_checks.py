"""The gate's first check: each stitched shard must be what its solve made, whatever its width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from pipeline import costs
from pipeline.context import Context
from pipeline.fleet import Cost
from pipeline.plan import Plan
from pipeline.report import ShardCheck
from pipeline.stage import Crew
from pipeline.storage import Folder
from pipeline.store import Solutions
from shards import graph
from shards.extraction import Extractor
from shards.layout import layout
from shards.probing import Probe, is_copy
from shards.spec import result_key
from shards.tensors import Reader, Stored

TOLERANCE, FLOAT_NOISE = 0.1, 1e-7


@dataclass(frozen=True)
class CheckTask:
    """Weights are probed. What no probe reaches, such as folded norms and experts, is compared byte for byte."""

    label: str
    cost: Cost
    number: int
    probes: Sequence[Probe]
    predicted: Sequence[float]
    copies: Sequence[tuple[Stored, Stored]]  # as stitched, and as solved
    stitched: Folder
    solutions: Solutions
    in_wave: bool = False

    def run(self, context: Context) -> ShardCheck:
        solutions = Reader(self.solutions)
        errors = [probe.error(Reader(self.stitched), solutions, context.cpu) for probe in self.probes]
        is_intact = all(is_copy(*pair, Reader(self.stitched), solutions) for pair in self.copies)
        predicted, measured = (sum(values) / max(1, len(values)) for values in (self.predicted, errors))
        return ShardCheck(
            shard=self.number,
            predicted=predicted,
            measured=measured if is_intact and math.isfinite(measured) else None,
            passed=is_intact and np.allclose(errors, self.predicted, rtol=TOLERANCE, atol=FLOAT_NOISE),
        )


def check_shards(plan: Plan, view: ir.Model, folder: Folder, solutions: Solutions, crew: Crew) -> list[ShardCheck]:
    """`view` is the stitched graph, whose data is in `folder`."""
    extractor, initializers, tasks = Extractor(view), view.graph.initializers, []
    for number, part in enumerate(part for part in plan.parts if part.shard.weights):
        solution = solutions.get(part.span)
        tensors, predicted = solution.tensors, solution.findings.predicted
        weights = [weight for weight in part.shard.weights if not weight.experts and weight.label in predicted]
        probes = [
            Probe(w, extractor.extract(w.ends[:1], w.ends[1:]), tensors[result_key("witness", w.label)])
            for w in weights
        ]
        unprobed = tensors.keys() - {result_key(name, weight.label) for weight in weights for name in layout(weight)}
        copies = [
            (graph.stored(initializers[name]), tensors[key])
            for name, key in plan.result_keys.items()
            if key in unprobed and name in initializers
        ]
        cost = costs.probe_cost(part.shard)
        cost, errors = replace(cost, memory=min(cost.memory, plan.worker_bytes)), [predicted[w.label] for w in weights]
        tasks.append(CheckTask(f"shard {number}", cost, number, probes, errors, copies, folder, solutions))
    return crew.run("Checking", tasks)
