"""`shardquant gpu-check`: check and time the GPU's maths against the CPU's. It needs neither Ray nor ONNX Runtime."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
from threadpoolctl import threadpool_limits

from algorithms.compute.device import Device
from algorithms.grids.grid import Grid
from algorithms.methods import registry
from algorithms.statistics.hessian import Hessian

# Hidden and intermediate widths.
LAYERS = {"tiny": (64, 96), "8b": (4096, 14336), "70b": (8192, 28672)}
GRID = Grid(4, 32, False, np.dtype(np.float16))
SAMPLED = 256  # rows and columns of the results that are compared
HESSIAN_TOLERANCE = 1e-5  # TF32 would miss it tenfold
ERROR_TOLERANCE = 0.02  # codes can differ after a near tie, but not the error that they leave


@dataclass(frozen=True)
class Recipe:
    method: str = "gptq"
    grid: Grid = GRID
    is_sequential: bool = False


RECIPES = {
    "gptq": Recipe(),
    "gptq, sequential": Recipe(is_sequential=True),
    "gptq, 2 bits, float zero points": Recipe(grid=replace(GRID, bits=2, float_zeros=True)),
    "gptq, 8 bits, bf16 scales": Recipe(grid=replace(GRID, bits=8, scale_type=np.dtype(ml_dtypes.bfloat16))),
    "gptq, symmetric, blocks of 16": Recipe(grid=Grid(4, 16, True, np.dtype(np.float32), positive=True)),
    "awq": Recipe("awq"),
}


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


def compare_recipes(gpu: Device) -> Iterator[Comparison]:
    """Each method and kind of grid, on a small site whose last block is short."""
    X, W = _site(tokens=200, k=72, n=24)
    X[[0, 70]] *= 100  # attention sinks
    for label, recipe in RECIPES.items():
        yield _compare(label, X, W, recipe, gpu)


def compare_layer(size: str, gpu: Device, tokens: int) -> Iterator[Comparison]:
    """A layer's two largest sites."""
    hidden, inner = LAYERS[size]
    for k, n in ((hidden, inner), (inner, hidden)):
        X, W = _site(tokens, k, n)
        for label in ("gptq", "gptq, sequential"):
            yield _compare(f"{size}, {k} by {n}, {label}", X, W, RECIPES[label], gpu)


def _site(tokens: int, k: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Seeded synthetic activations, whose channels are correlated and of unequal sizes, and weights."""
    random = np.random.default_rng(0)
    X = random.standard_normal((tokens, k), np.float32)
    X += np.roll(X, 1, axis=1)
    X *= np.exp(random.standard_normal(k, np.float32))
    return X, random.standard_normal((k, n), np.float32)


def _compare(label: str, X: np.ndarray, W: np.ndarray, recipe: Recipe, gpu: Device) -> Comparison:
    outcomes = []
    with threadpool_limits(1):
        for device in (Device(gpu.threads), gpu):
            _solve(X[:, :32], W[:32, :8], recipe, device)  # compiles the kernels
            outcomes.append(_solve(X, W, recipe, device))
    return Comparison(label, *outcomes)


def _solve(X: np.ndarray, W: np.ndarray, recipe: Recipe, device: Device) -> Outcome:
    method, grid = registry.load(recipe.method), recipe.grid
    hessian, activations = Hessian(len(W), device), device.xp.asarray(X)
    device.synchronize()
    started = time.perf_counter()
    hessian.add(activations, [len(X)])
    last_rows = device.to_host(hessian.H[-SAMPLED:])
    summed = time.perf_counter()
    gains = method.gains(hessian, [W], grid)
    if recipe.is_sequential:
        result = method.Solver(hessian, gains, grid.block_size, device, polishes=True).quantize(W, grid, cross_term=W)
    else:
        result = method.Solver(hessian, gains, grid.block_size, device).quantize(W, grid)
    solved = time.perf_counter()

    rounded = result[:SAMPLED].values(len(W)) / gains[:, None]
    error = np.linalg.norm(X @ (rounded - W[:, :SAMPLED])) / np.linalg.norm(X @ W[:, :SAMPLED])
    return Outcome(summed - started, solved - summed, np.tril(last_rows, len(W) - len(last_rows)), float(error))
