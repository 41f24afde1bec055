"""`shardquant plan`: what a job would do and need, from the graph alone."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import ByteSize, TypeAdapter

from pipeline.data.samples import row_length
from pipeline.models.adapting import adapted
from pipeline.models.finding import find_graphs
from pipeline.models.source import open_source
from pipeline.planning import costs, estimate
from pipeline.planning.costs import Workload
from pipeline.planning.plan import Planner
from pipeline.settings import DEFAULT_TOKENS, GATE_TOKENS, Job
from pipeline.workers import machine, speed
from pipeline.workers.fleet import Node
from shards.errors import InputError
from shards.signature import Signature

FLEET_EXAMPLE = "nodes=4,cores=32,memory=128GiB,gflops=60"
MOST_NODES = 1000


def preview(job: Job, fleet: Sequence[str] = ()) -> dict[str, Any]:
    folder, names = find_graphs(job.model)
    if not names:
        raise InputError(f"{folder.label()} is a safetensors checkpoint, and a plan needs a graph. Export it first.")
    source = adapted(open_source(folder, names, weights_needed=False), job)
    planner = Planner(job, source)
    length = row_length(job, planner.decoder) if planner.decoder else 0
    has_both_sets = (job.calibration or job.validation) and not isinstance(planner.decoder, Signature)
    gate_sets = 2 if has_both_sets else 1
    load = Workload(
        (job.samples * length if job.samples else DEFAULT_TOKENS) * planner.reads_rows,
        GATE_TOKENS * job.validate * gate_sets,
        length,
    )
    nodes = [node for group in fleet for node in _parse_nodes(group)] or [_this_machine(job)]
    nodes.sort(key=lambda entry: (-entry[0].gpus, -entry[0].cores))
    cut_to, limit = estimate.memory_limits(job, [node for node, *_ in nodes])
    plan = planner.plan(load, cut_to)
    estimate.check_memory(plan, limit)
    workers = estimate.workers_on(nodes, estimate.staffing_for(job, plan))
    in_process = not fleet and estimate.runs_in_process(job, plan, nodes[0][0], workers)
    whole_model = costs.whole_model_cost(plan.output_bytes).memory
    return {
        "shards": [
            {
                "weights": [weight.name for weight in part.shard.weights],
                "float_bytes": sum(weight.tensor.nbytes for weight in part.shard.weights),
                "memory_bytes": part.cost.memory,
            }
            for part in plan.parts
        ],
        "float_weights": [weight.model_dump() for weight in plan.float_weights],
        "source_bytes": source.size,
        "output_bytes": plan.output_bytes,
        "work_store_bytes": plan.work_bytes(len(workers)),
        "calibration_tokens": load.calibration_tokens,
        "workers": len(workers),
        "executor": "process" if in_process else "ray",
        "peak_memory_bytes": estimate.process_bytes(plan, len(workers) if in_process else 1),
        "whole_model_check_bytes": whole_model if job.validate and whole_model <= limit else None,
        "seconds": estimate.seconds_on(plan, workers)
        + estimate.START_SECONDS
        + estimate.RAY_SECONDS * (not in_process),
    }


def _parse_nodes(group: str) -> list[tuple[Node, float, float]]:
    try:
        given = dict(re.split(r"\s*=\s*", entry.strip().lower()) for entry in group.split(","))
        count, cores, gpus = int(given.pop("nodes", 1)), int(given.pop("cores")), int(given.pop("gpus", 0))
        memory = TypeAdapter(ByteSize).validate_python(given.pop("memory"))
        gflops = float(given.pop("gflops", 0) or speed.core_gflops())
        gpu_gflops = float(given.pop("gpu-gflops")) if gpus else 0
        if given or not (
            0 < count <= MOST_NODES and cores > 0 and gpus >= 0 and gflops > 0 and (gpu_gflops > 0 or not gpus)
        ):
            raise ValueError
    except KeyError, ValueError:
        raise InputError(
            f"--fleet cannot be {group!r}. Write it as {FLEET_EXAMPLE}, with at most {MOST_NODES} nodes; "
            "gflops is for one core. For GPUs, add gpus=1,gpu-gflops=40000."
        ) from None
    return [(Node("planned", cores, memory, gpus), gflops, gpu_gflops)] * count


def _this_machine(job: Job) -> tuple[Node, float, float]:
    node = machine.this_node(job.device)
    return node, speed.core_gflops(), speed.gflops(machine.open_gpu(1)) if node.gpus else 0
