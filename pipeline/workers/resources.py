"""Machines, the workers that they are divided into, and what a task costs on one."""

from dataclasses import dataclass

MOST_THREADS = 8  # past this, a second worker uses the cores better than more threads do
EFFICIENCY = 0.85  # the share of a square product's speed that a job's products reach


@dataclass(frozen=True)
class Node:
    name: str
    cores: int
    memory: int
    gpus: int = 0


@dataclass(frozen=True)
class WorkerPolicy:
    """How to divide nodes into workers."""

    memory: int  # that the largest task needs
    workers: int | None = None
    threads: int | None = None
    use_gpus: bool = True

    def threads_on(self, node: Node, started_elsewhere: int = 0) -> list[int]:
        """The thread count of each worker on `node`, given how many the other nodes have."""
        if node.gpus and self.use_gpus:
            count = min(node.gpus, node.cores)
        elif self.threads:
            count = max(1, node.cores // self.threads)
        else:
            count = min(node.cores, max(2, -(-node.cores // MOST_THREADS), self.workers or 0))
        count = min(
            count, max(1, node.memory // self.memory), self.workers - started_elsewhere if self.workers else count
        )
        return [max(1, min(self.threads or node.cores, node.cores // count)) for _ in range(count)]


@dataclass(frozen=True)
class Cost:
    memory: int
    flops: float = 0  # in matrix products
    core_seconds: float = 0  # in loops and copies that threads share
    seconds: float = 0  # that neither threads nor a faster processor shorten
    suits_gpu: bool = False


@dataclass(frozen=True)
class Worker:
    name: str
    threads: int
    memory: int  # its node's, which `WorkerPolicy` has already shared out
    gflops: float
    gpu_gflops: float = 0

    def seconds(self, cost: Cost) -> float:
        gflops = self.gpu_gflops if self.gpu_gflops and cost.suits_gpu else self.gflops
        return cost.flops / (EFFICIENCY * gflops * 1e9) + cost.core_seconds / self.threads + cost.seconds
