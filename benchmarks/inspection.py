"""What stock ONNX Runtime makes of a model: its outputs, its kernels and its speed."""

import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import shards  # noqa: F401  (it turns the runtime's telemetry off)
from pipeline.workers import machine

# isort: split
import onnxruntime

INTEGER_PRODUCTS = {
    "ConvInteger", "DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat", "QAttention", "QGemm",
    "QLinearConv", "QLinearMatMul",
}  # fmt: skip
FLOAT_PRODUCTS = {"Attention", "Conv", "FusedConv", "FusedGemm", "FusedMatMul", "Gemm", "MatMul", "MatMulNBits"}
Feed = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Loaded:
    session: onnxruntime.InferenceSession
    kernels: Counter[str]  # the optimised graph's products
    integer_weights: int  # the parameters that integer kernels multiply

    def output(self, feed: Feed) -> np.ndarray:
        return self.session.run([self.session.get_outputs()[0].name], feed)[0]

    def shown_kernels(self) -> str:
        groups = (
            ", ".join(f"{self.kernels[name]} {name}" for name in sorted(kind & self.kernels.keys())) or "none"
            for kind in (INTEGER_PRODUCTS, FLOAT_PRODUCTS)
        )
        return " | ".join(groups)


def load(graph: Path) -> Loaded:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, machine.cores()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # several sessions take turns
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    with tempfile.TemporaryDirectory() as scratch:
        options.optimized_model_filepath = f"{scratch}/optimised.onnx"
        session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        optimised = onnx.load(options.optimized_model_filepath, load_external_data=False).graph
    sizes = {tensor.name: int(np.prod(tensor.dims)) for tensor in optimised.initializer if len(tensor.dims) > 1}
    products = [node for node in optimised.node if node.op_type in INTEGER_PRODUCTS | FLOAT_PRODUCTS]
    in_integers = (name for node in products if node.op_type in INTEGER_PRODUCTS for name in node.input)
    return Loaded(session, Counter(node.op_type for node in products), sum(sizes.get(name, 0) for name in in_integers))


def layer_weights(graph: Path) -> int:
    """The parameters of a float language model's products, without its head."""
    found = onnx.load(graph, load_external_data=False).graph
    sizes = {tensor.name: int(np.prod(tensor.dims)) for tensor in found.initializer}
    products = (node for node in found.node if node.op_type == "MatMul" and "logits" not in node.output)
    return sum(sizes.get(node.input[1], 0) for node in products)


def agreement(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> tuple[float, float]:
    """Top-1 agreement along the last axis, and the plain signal-to-noise ratio in dB."""
    p, q = (np.concatenate([each.reshape(-1, each.shape[-1]) for each in outputs]) for outputs in (expected, actual))
    noise = np.square(p - q).sum(dtype=np.float64)
    return float((p.argmax(1) == q.argmax(1)).mean()), float(10 * np.log10(np.square(p).sum(dtype=np.float64) / noise))


def latencies(models: Mapping[str, Loaded], feed: Feed, seconds: float) -> dict[str, float]:
    """Medians, after a warm-up. The models take turns, so that a busy moment costs them all alike."""
    times: dict[str, list[float]] = {label: [] for label in models}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or min(map(len, times.values())) < 4:
        for label, model in models.items():
            started = time.perf_counter()
            model.output(feed)
            times[label].append(time.perf_counter() - started)
    return {label: statistics.median(taken[1:]) for label, taken in times.items()}
