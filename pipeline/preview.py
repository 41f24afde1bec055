"""`shardquant plan`: what a job would do and need, from the graph alone."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import ByteSize, TypeAdapter

from pipeline import placement, preflight
from pipeline.job import Job
from pipeline.models.finding import find_model
from pipeline.planning import costs, estimate, work_store
from pipeline.progress import Progress
from pipeline.workers import machine, speed
from pipeline.workers.resources import Node
from shards.errors import InputError

FLEET_EXAMPLE = "nodes=4,cores=32,memory=128GiB,gflops=60"
MOST_NODES, MOST_CORES = 1000, 4096


def preview(job: Job, fleet: Sequence[str] = (), has_output: bool = False) -> dict[str, Any]:
    """It refuses what `quantize` would, except that the model's data files need not be there yet."""
    nodes = [node for group in fleet for node in _parse_nodes(group)]
    if job.publish is not None:
        from pipeline.publishing import to_hub  # the Hub's client is slow to import

        to_hub.check_publishing(job)
    if fleet:
        placement.check_device(job, [node for node, *_ in nodes])
    else:
        placement.check_placement(job)
    places = preflight.open_places(job) if has_output else None
    data = preflight.check_data(job, places)
    found = find_model(job.model)
    source = preflight.open_model(job, found, places, Progress(quiet=True), weights_needed=False)
    inputs = preflight.read_inputs(job, found, source, data, places)
    source, load = inputs.source, inputs.load
    if places:
        places.output.check(inputs.naming.coming(places.output.folder), job.may_fail)
    nodes = sorted(nodes or [_this_machine(job)], key=lambda entry: (-entry[0].gpus, -entry[0].cores))
    _, limit = estimate.memory_limits(job, [node for node, *_ in nodes])
    plan = preflight.checked_plan(inputs, [node for node, *_ in nodes])
    workers = estimate.workers_on(nodes, estimate.policy_for(job, plan))
    work_bytes = work_store.fullest(job, plan, len(workers))
    if places and not fleet:
        stored = sum(places.store.root.listing(deep=True).values())
        estimate.check_disk(plan, work_bytes, places.store.home, places.output.folder, stored)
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
        "float_weights": [vars(weight) for weight in plan.float_weights],
        "copied": [*source.companions, *inputs.naming.attachments],
        "left_behind": source.left_behind,
        "missing_data_files": [
            name for name, size in source.data_sizes.items() if (source.folder.size(name) or 0) < size
        ],
        "source_bytes": source.size,
        "output_bytes": plan.output_bytes,
        "work_store_bytes": work_bytes,
        "calibration_tokens": load.calibration_tokens,
        "workers": len(workers),
        "executor": "process" if in_process else "ray",
        "peak_memory_bytes": estimate.process_bytes(plan, len(workers) if in_process else 1),
        "whole_model_check_bytes": whole_model
        if job.validate and whole_model <= min(limit, costs.whole_model_limit(plan.worker_bytes))
        else None,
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
        is_counted = 0 < count <= MOST_NODES and 0 < cores <= MOST_CORES and gpus >= 0
        if given or not (is_counted and gflops > 0 and (gpu_gflops > 0 or not gpus)):
            raise ValueError
    except KeyError, ValueError:
        raise InputError(
            f"--fleet cannot be {group!r}. Write it as {FLEET_EXAMPLE}, with at most {MOST_NODES} nodes of "
            f"{MOST_CORES} cores; gflops is for one core. For GPUs, add gpus=1,gpu-gflops=40000."
        ) from None
    return [(Node("planned", cores, memory, gpus), gflops, gpu_gflops)] * count


def _this_machine(job: Job) -> tuple[Node, float, float]:
    node = machine.this_node(job.device)
    return node, speed.core_gflops(), speed.gflops(machine.open_gpu(1)) if node.gpus else 0
