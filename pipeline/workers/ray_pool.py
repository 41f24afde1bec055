"""Workers as Ray actors.

An actor holds its cores from the moment it counts as a worker. Plain tasks could queue behind another job's, and two
waves that each held the cores the other's first shard needed would wait for ever.
"""

import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.autoscaler.sdk import request_resources
from threadpoolctl import threadpool_limits

from algorithms.compute.device import Device
from pipeline import version
from pipeline.errors import JobError
from pipeline.redaction import redacted
from pipeline.storage.folders import Folder
from pipeline.workers import machine, speed
from pipeline.workers.context import Context
from pipeline.workers.resources import Node, Worker, WorkerPolicy
from pipeline.workers.scheduler import PATIENCE, CrashedError, LostError
from shards.errors import InputError
from shards.inference.sessions import byte_product

NODE_ID = "ray.io/node-id"
GATHERING = 20  # seconds that the first worker waits for the others, lest a slow one lead the wave
SCALING = 600  # seconds that a job waits for the last of the nodes that it asked for
FAILED_STARTS_ALLOWED = 3
Visible = list[tuple[Folder, Mapping[str, str]]]  # files' quick digests, by folder and name


class WorkerActor:
    """Runs in the actor's process, one task at a time."""

    def __init__(self, threads: int, gpu: bool) -> None:
        threadpool_limits(1)  # `algorithms.compute.tiles` says why
        self._threads, self._gpu = threads, gpu
        self._device = Device(threads, byte_product())
        self._contexts: dict[int, Context] = {}

    def prepare(self) -> tuple[float, float]:
        """The speed of the cores and of the GPU. Measuring the GPU's proves that CuPy and the runtime both reach it."""
        import algorithms.compute.kernels  # noqa: F401  (now, while other workers start too, and not while they wait on this one)

        if self._gpu:
            self._device = machine.open_gpu(self._threads)
        return self._threads * speed.core_gflops(), speed.gflops(self._device) if self._gpu else 0

    def run(self, number: int, task: Any) -> Any:
        """The task's result or its exception, so that any error that Ray raises is about the worker."""
        try:
            return task.run(self._context(number))
        except Exception as error:
            error.add_note(f"On the worker: {traceback.format_exc()}")
            return error.with_traceback(None)
        finally:
            self._device.release()

    def cancel(self, number: int) -> None:
        self._context(number).cancelled.set()

    def _context(self, number: int) -> Context:
        # A cancellation can overtake its task.
        return self._contexts.setdefault(number, Context(self._device))


@dataclass
class Slot:
    node_id: str
    node: Node
    threads: int
    actor: Any = None
    starting: Any = None
    worker: Worker | None = None
    running: Any = None
    tasks_given: int = 0
    failed_starts: int = 0


def live_nodes() -> dict[str, Node]:
    """Nodes with cores to give, by id: those with GPUs first, then the largest."""
    nodes = {
        node["NodeID"]: Node(
            f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})",
            int(resources["CPU"]), int(resources.get("memory", 0)), int(resources.get("GPU", 0)),
        )
        for node in ray.nodes()
        if node["Alive"] and (resources := node["Resources"]).get("CPU", 0) >= 1
    }  # fmt: skip
    return dict(sorted(nodes.items(), key=lambda item: (-item[1].gpus, -item[1].cores)))


@contextmanager
def requested_nodes(wanted: dict[str, int], say: Callable[[str], None]) -> Iterator[None]:
    """Have the autoscaler keep so many nodes of each kind. A node's kind is a Ray resource, of which it has one."""

    def missing() -> str:
        there = ray.cluster_resources()
        return ", ".join(f"{n:g} {kind}" for kind, count in wanted.items() if (n := count - there.get(kind, 0)) > 0)

    request_resources(bundles=[{kind: 1} for kind, count in wanted.items() for _ in range(count)])
    try:
        if absent := missing():
            say(f"Waiting for the autoscaler to add {absent}")
        # The plan is cut for the nodes that are there, and the first to come are seldom those with GPUs.
        deadline = time.monotonic() + SCALING
        while (absent := missing()) and time.monotonic() < deadline:
            time.sleep(0.5)
        if absent:
            say(f"Going on without {absent}, which can still join")
        yield
    finally:
        with suppress(ray.exceptions.RayError):
            request_resources(bundles=[])


def await_nodes(say: Callable[[str], None]) -> list[Node]:
    started = time.monotonic()
    if not live_nodes():
        say("Waiting for a node with cores to join the cluster")
    while not (nodes := live_nodes()):
        if time.monotonic() - started > PATIENCE:
            raise JobError("No node with cores joined the cluster. Add one, and run again.")
        time.sleep(1)
    return list(nodes.values())


def _inspection(expected: str, visible: Visible) -> Callable[[], str | None]:
    """A function that says why its node cannot work. It is sent whole, as the node may have other code or none."""
    pickled = ray.cloudpickle.dumps(visible)

    def inspect() -> str | None:
        import pickle

        try:
            from pipeline.version import build

            if build() != expected:
                return f"has shardquant {build()}, and the driver has {expected}. Install one version everywhere."
            import pipeline.workers.ray_pool  # noqa: F401
        except ImportError as error:
            return f"cannot import shardquant {expected} ({error}). Install it, or submit with its runtime-env.yaml."
        remedy = "Use object storage such as s3://, or a disk that all nodes mount."
        for folder, quick_digests in pickle.loads(pickled):
            for name, quick_digest in quick_digests.items():
                if folder.size(name) is None:
                    return f"cannot see {folder.label()}. {remedy}"
                if folder.quick_digest(name) != quick_digest:
                    return f"has another file than the driver at {folder.label(name)}. {remedy}"
        return None

    return inspect


class RayPool:
    def __init__(self, policy: WorkerPolicy, visible: Visible, say: Callable[[str], None]) -> None:
        self._policy = policy
        self._say = say
        retried = ray.remote(num_cpus=0, max_retries=FAILED_STARTS_ALLOWED, retry_exceptions=True)
        self._inspect = retried(_inspection(version.build(), visible))
        self._inspections: dict[str, Any] = {}
        self._unfit: dict[str, str] = {}
        self._slots: list[Slot] = []
        self._admitted = 0

    def gather(self) -> None:
        """Inspect the nodes that are there now, and give their workers time to start."""
        first_ready = None
        deadline = time.monotonic() + PATIENCE
        while True:
            self._update()
            if self._unfit:
                raise InputError(next(iter(self._unfit.values())))
            ready = [slot.worker is not None for slot in self._slots]
            first_ready = first_ready or (time.monotonic() if any(ready) else None)
            late = first_ready is not None and time.monotonic() - first_ready > GATHERING
            if late or time.monotonic() > deadline or (first_ready and all(ready) and not self._inspections):
                return
            self._pause(1)

    def workers(self) -> list[Worker]:
        known = len(self._unfit)
        self._update()
        for problem in list(self._unfit.values())[known:]:
            self._say(f"Left out: {problem}")
        return [slot.worker for slot in self._slots if slot.worker]

    def start(self, worker: Worker, task: Any) -> None:
        slot = self._slot(worker)
        slot.tasks_given += 1
        slot.running = slot.actor.run.remote(slot.tasks_given, task)

    def cancel(self, worker: Worker) -> None:
        slot = self._slot(worker)
        slot.actor.cancel.remote(slot.tasks_given)

    def wait(self) -> list[tuple[Worker, Any]]:
        self._update()
        self._pause(1)
        ended = [slot for slot in self._slots if slot.running and _is_ready(slot.running)]
        return [(slot.worker, self._outcome(slot)) for slot in ended if slot.worker]

    def close(self) -> None:
        for slot in self._slots:
            ray.kill(slot.actor)

    def _slot(self, worker: Worker) -> Slot:
        return next(slot for slot in self._slots if slot.worker == worker)

    def _pause(self, seconds: float) -> None:
        awaited = [*self._inspections.values(), *(r for s in self._slots if (r := s.running or s.starting))]
        if awaited:
            ray.wait(awaited, timeout=seconds)
        else:
            time.sleep(seconds)

    def _outcome(self, slot: Slot) -> Any:
        reference, slot.running = slot.running, None
        try:
            return ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            return error  # the task or its outcome could not be sent
        except ray.exceptions.RayError as error:
            # Ray takes seconds to notice a dead node, so its idle workers must prove themselves again too.
            for other in self._slots:
                if other.node_id == slot.node_id and other.worker and not other.running:
                    self._start_actor(other)
            if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in str(error):
                return MemoryError()
            return CrashedError() if slot.node_id in live_nodes() else LostError()

    def _update(self) -> None:
        nodes = live_nodes()
        # A busy slot on a dead node stays until Ray has failed its task.
        self._slots = [slot for slot in self._slots if slot.node_id in nodes or slot.running]
        self._inspections = {node_id: ref for node_id, ref in self._inspections.items() if node_id in nodes}
        for node_id, node in nodes.items():
            if node_id in self._unfit or any(slot.node_id == node_id for slot in self._slots):
                continue
            node = node if self._policy.use_gpus else replace(node, gpus=0)
            shares = self._policy.threads_on(node, started_elsewhere=len(self._slots))
            if shares:
                self._inspections[node_id] = self._inspect.options(label_selector={NODE_ID: node_id}).remote()
            self._slots += [self._start_actor(Slot(node_id, node, threads)) for threads in shares]
        for node_id in [node_id for node_id, reference in self._inspections.items() if _is_ready(reference)]:
            try:
                problem = ray.get(self._inspections.pop(node_id))
            except ray.exceptions.RayError as error:
                problem = f"cannot work ({_last_line(error)})" if node_id in live_nodes() else None
            if problem:
                self._dismiss(node_id, f"The node {nodes[node_id].name} {problem}")
        for slot in self._slots:
            if slot.starting and slot.node_id not in self._inspections and _is_ready(slot.starting):
                self._admit(slot)

    def _start_actor(self, slot: Slot) -> Slot:
        if slot.actor:
            ray.kill(slot.actor)
        resources = {"num_cpus": slot.threads, "num_gpus": min(1, slot.node.gpus)}
        remote = ray.remote(WorkerActor).options(max_concurrency=2, label_selector={NODE_ID: slot.node_id}, **resources)
        slot.actor = remote.remote(slot.threads, slot.node.gpus > 0)
        slot.starting, slot.worker = slot.actor.prepare.remote(), None
        return slot

    def _admit(self, slot: Slot) -> None:
        try:
            speeds = ray.get(slot.starting)
        except ray.exceptions.RayError as error:
            slot.failed_starts += 1
            if isinstance(error, InputError) or slot.failed_starts > FAILED_STARTS_ALLOWED:
                self._dismiss(slot.node_id, f"The node {slot.node.name} cannot start a worker: {_last_line(error)}")
            else:
                self._start_actor(slot)
            return
        self._admitted += 1
        name = f"worker {self._admitted} on {slot.node.name}"
        slot.starting, slot.failed_starts = None, 0
        slot.worker = Worker(name, slot.threads, slot.node.memory, *speeds)

    def _dismiss(self, node_id: str, problem: str) -> None:
        self._unfit[node_id] = problem
        for slot in self._slots:
            if slot.node_id == node_id and not slot.worker:
                ray.kill(slot.actor)
        self._slots = [slot for slot in self._slots if slot.node_id != node_id or slot.worker]


def _is_ready(reference: Any) -> bool:
    return bool(ray.wait([reference], timeout=0)[0])


def _last_line(error: Exception) -> str:
    return redacted(str(getattr(error, "cause", None) or error).strip().rpartition("\n")[2])


@contextmanager
def ray_pool(policy: WorkerPolicy, visible: Visible, say: Callable[[str], None]) -> Iterator[RayPool]:
    pool = RayPool(policy, visible, say)
    try:
        pool.gather()
        yield pool
    finally:
        with suppress(ray.exceptions.RayError):
            pool.close()
