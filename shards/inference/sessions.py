"""Open ONNX Runtime sessions on the device that was asked for, or fail."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx.helper import make_node
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from algorithms.compute.device import CPU, ByteProduct, Device
from shards.errors import GPU_REMEDY, RUN_REMEDY, InputError, RefusedError

FATAL_ONLY = 4  # errors arrive as exceptions
CUDA = "CUDAExecutionProvider"
CUDA_OPTIONS = {"use_tf32": "0", "arena_extend_strategy": "kSameAsRequested"}
PRODUCTS = ("FusedMatMul", "Gemm", "MatMul")


def open_session(
    model: bytes | Path, device: Device, options: ort.SessionOptions | None = None, qdq_level: int = 1
) -> ort.InferenceSession:
    options = options or ort.SessionOptions()
    options.intra_op_num_threads = device.threads
    options.log_severity_level = FATAL_ONLY
    # Spinning threads would take the cores from the Hessian update that follows each run.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", str(qdq_level))
    if device.name == "cpu":
        return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)

    _find_cuda_libraries()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort.InferenceSession(model, options, providers=[(CUDA, CUDA_OPTIONS)], enable_fallback=False)
    # The runtime lists the provider, and then does without it, with only a log line.
    if CUDA not in session.get_providers():
        raise InputError(f"ONNX Runtime fell back to the CPU on a GPU worker. {GPU_REMEDY}")
    for assigned in session.get_provider_graph_assignment_info():
        if assigned.ep_name != CUDA and any(node.op_type in PRODUCTS for node in assigned.get_nodes()):
            raise InputError("ONNX Runtime has no GPU kernel for this model's products. Use --device cpu.")
    return session


def matrix_product(size: int, device: Device = CPU) -> Callable[[], object]:
    """One square product in the runtime, to measure its speed with."""
    declared = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [size, size]) for name in "xy"]
    session = _session_of([make_node("MatMul", ["x", "x"], ["y"])], declared[:1], declared[1], device)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(np.ones((size, size), np.float32), device.name))
    binding.bind_output("y", device.name)
    return partial(session.run_with_iobinding, binding)


@cache
def byte_product() -> ByteProduct | None:
    """The runtime's integer product, unless this processor saturates in it, as those with AVX2 but no VNNI do."""
    types = {"a": onnx.TensorProto.UINT8, "b": onnx.TensorProto.INT8, "y": onnx.TensorProto.INT32}
    *inputs, output = (onnx.helper.make_tensor_value_info(name, dtype, [None, None]) for name, dtype in types.items())
    middle = onnx.numpy_helper.from_array(np.array(128, np.uint8), "middle")
    # NumPy is slow to transpose bytes.
    nodes = [make_node("Transpose", ["a"], ["rows"]), make_node("MatMulInteger", ["rows", "b", "middle"], ["y"])]
    session = _session_of(nodes, inputs, output, CPU, middle)

    def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return session.run(None, {"a": a, "b": b})[0]

    largest = product(np.full((64, 8), 255, np.uint8), np.full((64, 8), 127, np.int8))
    return product if (largest == 64 * 127**2).all() else None


def _session_of(
    nodes: list[onnx.NodeProto],
    inputs: list[onnx.ValueInfoProto],
    output: onnx.ValueInfoProto,
    device: Device,
    *constants: onnx.TensorProto,
) -> ort.InferenceSession:
    graph = onnx.helper.make_graph(nodes, "", inputs, [output], constants)
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
    return open_session(model.SerializeToString(), device)


@contextmanager
def explained(remedy: str = RUN_REMEDY) -> Iterator[None]:
    """Turn the runtime's refusal of a model into an error for its user."""
    refusals = (
        ort_errors.Fail,
        ort_errors.InvalidArgument,
        ort_errors.InvalidGraph,
        ort_errors.NotImplemented,
        ort_errors.RuntimeException,
        RuntimeError,  # bound runs raise only this
    )
    try:
        yield
    except refusals as error:
        if any(sign in str(error) for sign in ("bad_alloc", "Failed to allocate", "out of memory")):
            raise MemoryError(str(error)) from None
        raise RefusedError(f"ONNX Runtime cannot run this model: {' '.join(str(error).split())}", remedy) from None


@cache
def _find_cuda_libraries() -> None:
    ort.preload_dlls()
