"""Where a job runs: on the cluster it was given, on an embedded Ray, or in this process."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from pipeline.job import Job
from pipeline.planning import estimate
from pipeline.planning.plan import Plan
from pipeline.progress import Progress
from pipeline.storage.folders import Folder, LocalFolder
from pipeline.workers import machine, ray_session, speed
from pipeline.workers.resources import Node
from pipeline.workers.scheduler import Pool
from pipeline.workers.thread_pool import thread_pool
from shards.errors import GPU_REMEDY, InputError


def on_cluster() -> bool:
    ray = sys.modules.get("ray")
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local") or bool(ray and ray.is_initialized())


def wanted_nodes() -> dict[str, int]:
    """What to ask the cluster's autoscaler for."""
    text = os.environ.get("SHARDQUANT_NODES", "")
    kinds = [re.fullmatch(r"\s*([\w./-]+)=([0-9]{1,4})\s*", part) for part in text.split(",") if part]
    if not all(kinds):
        raise InputError(f"SHARDQUANT_NODES cannot be {text[:60]!r}. Write it like gpu-node=2,cpu-node=4.")
    return {kind[1]: int(kind[2]) for kind in kinds if kind}


def check_lasting(folder: Folder) -> None:
    """`ray job submit --working-dir` runs the job in a copy of that folder, and deletes the copy afterwards."""
    in_copy = Path.cwd().parent.name == "working_dir_files"
    if in_copy and isinstance(folder, LocalFolder) and folder.path.is_relative_to(Path.cwd()):
        raise InputError(
            f"{folder.path.relative_to(Path.cwd())} is inside the job's working directory, which Ray deletes. "
            "Use object storage such as s3://, or the full path of a disk that all nodes mount."
        )


def check_placement(job: Job) -> None:
    """What can be refused without joining a cluster."""
    if not on_cluster():
        if job.device == "cuda":
            check_device(job, [_this_node(job)])
        return
    if job.executor == "process":
        raise InputError("--executor process cannot be used on a cluster. Leave it out, or unset RAY_ADDRESS.")
    wanted_nodes()


def check_device(job: Job, nodes: Sequence[Node]) -> None:
    if job.device == "cuda" and not any(node.gpus for node in nodes):
        raise InputError(f"--device cuda needs a GPU and Ray, and no worker would have both. {GPU_REMEDY}")


def _this_node(job: Job) -> Node:
    return machine.this_node("cpu" if job.executor == "process" else job.device)


class Placement:
    def __init__(self, job: Job, nodes: list[Node], progress: Progress, is_cluster: bool) -> None:
        check_device(job, nodes)
        self.nodes = nodes
        self._job = job
        self._progress = progress
        self._is_cluster = is_cluster

    def worker_count(self, plan: Plan) -> int:
        return len(estimate.workers_on([(node, 1, 0) for node in self.nodes], estimate.policy_for(self._job, plan)))

    @contextmanager
    def pool(self, plan: Plan, visible: list[tuple[Folder, Mapping[str, str]]]) -> Iterator[Pool]:
        """`visible` are files that every node must see, with their quick digests."""
        policy = estimate.policy_for(self._job, plan)
        with ExitStack() as stack:
            if not self._is_cluster:
                workers = estimate.workers_on([(self.nodes[0], speed.core_gflops(), 0)], policy)
                if estimate.runs_in_process(self._job, plan, self.nodes[0], workers):
                    self._progress.say(f"Workers: {len(workers)}, in this process")
                    yield stack.enter_context(thread_pool(workers))
                    return
                stack.enter_context(ray_session.embedded(self.nodes[0]))
            from pipeline.workers.ray_pool import ray_pool

            pool = stack.enter_context(ray_pool(policy, visible, self._progress.say))
            where = "the cluster" if self._is_cluster else "an embedded Ray"
            gpus = sum(worker.gpu_gflops > 0 for worker in pool.workers())
            self._progress.say(f"Workers: {len(pool.workers())}, on {where}, with {gpus or 'no'} GPUs")
            yield pool


@contextmanager
def open_placement(job: Job, progress: Progress) -> Iterator[Placement]:
    if not on_cluster():
        yield Placement(job, [_this_node(job)], progress, is_cluster=False)
        return
    wanted = wanted_nodes()
    with ray_session.joined():
        from pipeline.workers.ray_pool import await_nodes, requested_nodes

        with requested_nodes(wanted, progress.say) if wanted else nullcontext():
            yield Placement(job, await_nodes(progress.say), progress, is_cluster=True)
