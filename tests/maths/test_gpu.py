"""What can be checked of the GPU path with no GPU. `shardquant gpu-check` does the rest where there is one."""

import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from algorithms.compute import kernels
from algorithms.compute.device import Device
from algorithms.grids.grid import Grid
from algorithms.methods import gptq
from algorithms.solver import fitting
from algorithms.statistics.hessian import Hessian
from pipeline import InputError
from pipeline.workers import machine
from shards.inference.sessions import matrix_product
from tests.support.helpers import ROOT, cli

without_gpu = pytest.mark.skipif(machine.this_node("auto").gpus > 0, reason="this machine has a GPU")


@pytest.fixture(scope="module")
def simulated_check():
    """What `gpu-check` prints, and then the files that it imported."""
    command = [sys.executable, "-m", "tests.support.simulated_gpu", "gpu-check", "tiny", "--tokens", "200"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_simulated_gpu_agrees_with_the_cpu(simulated_check):
    assert simulated_check.count(": agrees") == 10


def test_what_the_check_imports_is_python_3_12(simulated_check):
    packages = tuple(str(ROOT / name) for name in ("algorithms", "deploy", "pipeline", "shards"))
    files = [line for line in simulated_check.splitlines() if line.startswith(packages)]
    assert str(ROOT / "algorithms/compute/cuda.py") in files
    # Ruff finds newer syntax, and annotations that only 3.14 would put off.
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", "--target-version", "py312"]
    result = subprocess.run([*ruff, *files], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="needs NVIDIA's compiler")
@pytest.mark.parametrize("architecture", [(8, 0), (9, 0)])
def test_the_kernels_compile_for_real_gpus_in_fp32(architecture):
    from numba_cuda_mlir import cuda, types

    from algorithms.compute.cuda import KERNELS, for_cuda

    def for_gpu(cpu_type):
        if hasattr(cpu_type, "ndim"):
            return types.Array(for_gpu(cpu_type.dtype), cpu_type.ndim, cpu_type.layout)
        return getattr(types, str(cpu_type))

    hessian = Hessian(32)
    hessian.add(np.eye(32))
    gptq.Solver(hessian, np.ones(32, np.float32), 32, polishes=True).quantize(
        np.eye(32), Grid(4, 32, False, np.dtype(np.float32))
    )
    for name in KERNELS:
        signature = tuple(map(for_gpu, getattr(kernels, name).signatures[0]))
        code, _ = cuda.compile_ptx(for_cuda(name).py_func, signature, cc=architecture)
        assert f".target sm_{architecture[0]}0" in code
        assert "%tid.x" in code
        assert not re.search(r"(add|sub|mul|div|fma)\S*\.f64", code)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_scales_rounded_by_arithmetic_equal_a_cast(dtype):
    random = np.random.default_rng(0)
    scales = (random.choice([-1, 1], 10_000) * 10 ** random.uniform(-7, 4.8, 10_000)).astype(np.float32)
    rounded = fitting.as_stored(scales, np.dtype(dtype), np)
    assert rounded.dtype == np.float32
    assert np.array_equal(rounded, scales.astype(dtype).astype(np.float32))


@without_gpu
def test_a_runtime_that_falls_back_to_the_cpu_is_an_error():
    device = Device()
    device.name = "cuda"
    with pytest.raises(InputError, match="fell back to the CPU"):
        matrix_product(8, device)


@without_gpu
def test_asking_for_a_gpu_that_is_not_there_exits_2(model, out):
    for result in (cli("gpu-check"), cli("quantize", model, out, "--method", "rtn", "--device", "cuda")):
        assert result.returncode == 2
        assert "`gpu` extra" in result.stderr
