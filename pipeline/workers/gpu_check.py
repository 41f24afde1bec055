"""`shardquant gpu-check`: check and time the GPU's maths against the CPU's. It needs neither Ray nor ONNX Runtime."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from algorithms.compute.device import Device
from algorithms.grids.grid import Grid
from algorithms.methods import gptq
from algorithms.statistics.hessian import Hessian

# Hidden and intermediate widths.
LAYERS = {"tiny": (64, 96), "8b": (4096, 14336), "70b": (8192, 28672)}
GRID = Grid(4, 32, False, np.dtype(np.float16))
SAMPLED = 256  # rows and columns of the results that are compared
HESSIAN_TOLERANCE = 1e-5  # TF32 would miss it tenfold
ERROR_TOLERANCE = 0.02  # codes can differ after a near tie, but not the error that they leave


@dataclass(frozen=True)
class Outcome:
    hessian_seconds: float
    solve_seconds: float
    hessian_rows: np.ndarray
    error: float


@dataclass(frozen=True)
class Comparison:
    label: str
    cpu: Outcome
    gpu: Outcome

    @property
    def hessian_difference(self) -> float:
        return float(
            np.linalg.norm(self.gpu.hessian_rows - self.cpu.hessian_rows) / np.linalg.norm(self.cpu.hessian_rows)
        )

    @property
    def agrees(self) -> bool:
        return (
            self.hessian_difference < HESSIAN_TOLERANCE and abs(self.gpu.error / self.cpu.error - 1) < ERROR_TOLERANCE
        )

    def __str__(self) -> str:
        cpu, gpu = self.cpu, self.gpu
        return (
            f"{self.label}: Hessian {cpu.hessian_seconds:.3f} s on the CPU, {gpu.hessian_seconds:.3f} s on the GPU, "
            f"apart by {self.hessian_difference:.0e}; solve {cpu.solve_seconds:.3f} s, {gpu.solve_seconds:.3f} s, "
            f"leaving errors of {cpu.error:.5f}, {gpu.error:.5f}: {'agrees' if self.agrees else 'DIFFERS'}"
        )


def compare_layer(size: str, gpu: Device, tokens: int) -> Iterator[Comparison]:
    """A layer's two largest sites, on seeded synthetic weights and activations."""
    hidden, inner = LAYERS[size]
    random = np.random.default_rng(0)
    with threadpool_limits(1):
        for k, n in ((hidden, inner), (inner, hidden)):
            X, W = (random.standard_normal(shape, np.float32) for shape in ((tokens, k), (k, n)))
            X += np.roll(X, 1, axis=1)
            X *= np.exp(random.standard_normal(k, np.float32))
            outcomes = []
            for device in (Device(gpu.threads), gpu):
                _solve(X[:, :32], W[:32, :8], device)  # compiles the kernels
                outcomes.append(_solve(X, W, device))
            yield Comparison(f"{size}, {k} by {n}", *outcomes)


def _solve(X: np.ndarray, W: np.ndarray, device: Device) -> Outcome:
    hessian, activations = Hessian(len(W), device), device.xp.asarray(X)
    device.synchronize()
    started = time.perf_counter()
    hessian.add(activations, [len(X)])
    last_rows = device.to_host(hessian.H[-SAMPLED:])
    summed = time.perf_counter()
    gains = gptq.gains(hessian, [W], GRID)
    result = gptq.Solver(hessian, gains, GRID.block_size, device, polishes=True).quantize(W, GRID, cross_term=W)
    solved = time.perf_counter()

    rounded = result[:SAMPLED].values(len(W)) / gains[:, None]
    error = np.linalg.norm(X @ (rounded - W[:, :SAMPLED])) / np.linalg.norm(X @ W[:, :SAMPLED])
    return Outcome(summed - started, solved - summed, np.tril(last_rows, len(W) - len(last_rows)), float(error))
