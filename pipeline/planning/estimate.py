"""What a plan will need of a fleet, and whether it is there."""

import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pipeline import units
from pipeline.job import Job
from pipeline.planning import costs
from pipeline.planning.plan import Plan
from pipeline.planning.simulation import SimulatedTask, SimulatedWaveTask, simulate
from pipeline.storage.folders import Folder, LocalFolder
from pipeline.workers.resources import Node, Worker, WorkerPolicy
from shards.errors import InputError

START_SECONDS = 1.0  # imports and planning
RAY_SECONDS = 6.5
SHORT_SECONDS = 60
SMALL_BYTES = 2**30


def policy_for(job: Job, plan: Plan) -> WorkerPolicy:
    return WorkerPolicy(plan.worker_bytes, job.workers, job.threads, job.device != "cpu" and plan.analysis.runs_model)


def memory_limits(job: Job, nodes: Sequence[Node]) -> tuple[int, int]:
    """What to cut shards to, so that most workers can calibrate; and the most that any worker has."""
    workers = workers_on(
        [(node, 1, node.gpus) for node in nodes], WorkerPolicy(1, job.workers, job.threads, job.device != "cpu")
    )
    sizes = sorted(worker.memory for worker in [worker for worker in workers if worker.gpu_gflops] or workers)
    most = max(worker.memory for worker in workers)
    return min(sizes[(len(sizes) - 1) // 2], job.worker_memory or most), min(most, job.worker_memory or most)


def workers_on(nodes: Sequence[tuple[Node, float, float]], policy: WorkerPolicy) -> list[Worker]:
    """Each node comes with the GFLOP/s of one core and of one GPU."""
    workers: list[Worker] = []
    for node, gflops, gpu_gflops in nodes:
        for threads in policy.threads_on(node, started_elsewhere=len(workers)):
            workers.append(
                Worker(
                    f"worker {len(workers) + 1}", threads, node.memory, gflops * threads, gpu_gflops * policy.use_gpus
                )
            )
    return workers


def first_wave(plan: Plan, fastest: Worker) -> list[SimulatedTask]:
    load = plan.load
    batches = -(-(load.calibration_tokens + load.gate_tokens) // load.batch_tokens)
    tasks = []
    for part in plan.parts:
        share = 1 - fastest.seconds(costs.solve_cost(part.shard, load)) / max(fastest.seconds(part.cost), 1e-9)
        task = SimulatedWaveTask(part.cost, batches, share) if part.tokens_run else SimulatedTask(part.cost)
        if part.shard.sites and not part.shard.experts:
            calibration, solve = costs.handover_costs(part.shard, part.tokens_run, load)
            share *= fastest.seconds(part.cost) / fastest.seconds(calibration)
            task = replace(task, handover=(SimulatedWaveTask(calibration, batches, share), SimulatedTask(solve)))
        tasks.append(task)
    return tasks


def seconds_on(plan: Plan, workers: Sequence[Worker]) -> float:
    """Simulated, from the first task to the last."""
    load, solving = plan.load, first_wave(plan, workers[0])
    files = plan.data_files
    stages = [solving, [SimulatedTask(costs.copy_cost(plan.output_bytes // files))] * files]
    if load.gate_tokens:
        gate = [replace(costs.quantized_run_cost(part.shard, load), memory=0) for part in plan.parts[:-1]]
        batches = -(-load.gate_tokens // load.batch_tokens)
        heads = costs.comparison_shares(plan.parts[-1].shard, load, batches, len(workers))
        stages += [[SimulatedWaveTask(cost, batches) for cost in gate], [SimulatedTask(cost) for _, cost in heads]]
        whole = costs.whole_model_cost(plan.output_bytes)
        if whole.memory > min(costs.whole_model_limit(plan.worker_bytes), max(worker.memory for worker in workers)):
            whole = replace(costs.chained_model_cost(plan.output_bytes, plan.worker_bytes), memory=0)
        stages.append([SimulatedTask(whole)])
    return sum(simulate(stage, workers) for stage in stages)


def runs_in_process(job: Job, plan: Plan, node: Node, workers: Sequence[Worker]) -> bool:
    """Ray takes seconds to start, but keeps each worker's memory, and its death, to a process of its own."""
    if job.executor != "auto":
        return job.executor == "process"
    if node.gpus and policy_for(job, plan).use_gpus:
        return False
    return process_bytes(plan, len(workers)) <= SMALL_BYTES and seconds_on(plan, workers) <= SHORT_SECONDS


def process_bytes(plan: Plan, workers: int) -> int:
    """The peak of a process that holds so many workers."""
    return costs.PROCESS_BYTES + workers * (plan.worker_bytes - costs.PROCESS_BYTES)


def check_memory(plan: Plan, limit: int) -> None:
    if plan.worker_bytes > limit:
        raise InputError(
            f"A worker needs about {units.size(plan.worker_bytes)} of memory, even with layers cut at every site, and "
            f"{units.size(limit)} is available. Use a larger machine or --worker-memory, or a shorter --seq-len."
        )


def check_disk(plan: Plan, work_bytes: int, work: Folder, output: Folder, already_stored: int) -> None:
    needs: Counter[int] = Counter()
    if isinstance(work, LocalFolder):
        needs[work.device] += work_bytes - already_stored
    if isinstance(output, LocalFolder) and output.device not in needs:  # on one device, delivery is a rename
        needs[output.device] += plan.output_bytes
    for folder in (work, output):
        if isinstance(folder, LocalFolder):
            need, free = needs[folder.device], shutil.disk_usage(folder.nearest_existing).free
            if need > free:
                raise InputError(
                    f"The disk of {folder.label()} has {units.size(free)} free, and the job needs about "
                    f"{units.size(need)}. Free some, put OUTPUT or --work elsewhere, or lower --samples."
                )
