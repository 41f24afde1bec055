"""Ways to run the product, and to check its output with code that it does not share."""

import hashlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import Job, quantize
from pipeline.data.samples import choose_samples
from pipeline.models.finding import find_model
from pipeline.models.source import open_source
from pipeline.planning.analysis import analyse
from tests.support import forked

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "pipeline"]
RTN = {"method": "rtn", "validate": False}
SHORT = {"samples": 8, "seq_len": 128}
SHORT_FLAGS = ["--samples", "8", "--seq-len", "128"]


def run(model, output, calibration=None, **settings):
    return quantize(Job(model, output, calibration, **{"executor": "process"} | settings), quiet=True)


def chosen(model, data, **settings):
    job = Job(model, "unused", data, **{"validate": False} | settings)
    source = open_source(*find_model(job.model)[:2])
    analysis = analyse(job, source)
    samples = choose_samples(job, source, analysis.feeder, analysis.inventory.vocabulary, True)
    own_gate = samples.gate_sets[0].rows if samples.gate_sets else []
    return [row.tolist() for row in samples.calibration], [row.tolist() for row in own_gate]


def cli(*words, env=None, **options):
    """With `env`, even an empty one, it runs in a fresh interpreter."""
    if env is None:
        return forked.run_command([*map(str, words)], **options)
    command = [*COMMAND, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | env, **options)


def write_rows(path, rows, column="input_ids", **more):
    pq.write_table(pa.table({column: rows} | more), path)
    return path


def write_files(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def session(model, optimized=True):
    import onnxruntime  # after `pipeline`, which turns its telemetry off

    if isinstance(model, onnx.ModelProto):
        source = model.SerializeToString()
    else:
        source = model / "model.onnx" if model.is_dir() else model
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def logits(model, ids, optimized=True):
    return _logits(session(model, optimized), np.asarray(ids))


def _logits(runner, ids):
    rows = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(len(ids))}
    types = {
        "tensor(float)": np.float32,
        "tensor(float16)": np.float16,
        "tensor(int64)": np.int64,
        "tensor(int32)": np.int32,
    }
    feeds = {}
    for spec in runner.get_inputs():
        if spec.type == "tensor(bool)":
            feeds[spec.name] = np.array([False])
        elif spec.name in rows:
            feeds[spec.name] = rows[spec.name][None].astype(types[spec.type])
        else:
            width = spec.shape[3] if isinstance(spec.shape[3], int) else 16
            feeds[spec.name] = np.zeros((1, spec.shape[1], 0, width), types[spec.type])
    return runner.run(["logits"], feeds)[0][0].astype(np.float64)


def mean_kl(original, quantized, rows):
    figures, runners = [], [session(original), session(quantized)]
    for ids in rows:
        both = (_logits(runner, np.asarray(ids)) for runner in runners)
        p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in both)
        figures += list((np.exp(p) * (p - q)).sum(axis=1)[:-1])
    return float(np.mean(figures))


def relative_error(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(np.float64(expected))


def nodes(folder, op_type):
    return [
        node
        for node in onnx.load(folder / "model.onnx", load_external_data=False).graph.node
        if node.op_type == op_type
    ]


def initializer(folder, name):
    tensors = onnx.load(folder / "model.onnx").graph.initializer
    return onnx.numpy_helper.to_array(next(tensor for tensor in tensors if tensor.name == name))


def decoded(folder):
    """Each MatMulNBits weight as `[K, N]`, read bit by bit from the operator's description."""
    model = onnx.load(folder / "model.onnx")
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    weights = []
    for node in nodes(folder, "MatMulNBits"):
        k, n, bits, block = (onnx.helper.get_node_attr_value(node, name) for name in ("K", "N", "bits", "block_size"))

        def unpack(packed, n=n, bits=bits):
            return np.unpackbits(packed.reshape(n, -1), axis=1, bitorder="little").reshape(
                n, -1, bits
            ) @ 2 ** np.arange(bits)

        blocks = np.arange(k) // block
        zeros = unpack(arrays[node.input[3]])[:, blocks] if len(node.input) > 3 else 2 ** (bits - 1)
        weights.append(((unpack(arrays[node.input[1]])[:, :k] - zeros) * arrays[node.input[2]][:, blocks]).T)
    return weights


def digests(folder, pattern="model.onnx*"):
    found = {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.glob(pattern) if path.is_file()
    }
    assert found
    return found


def report_of(folder):
    return json.loads((folder / "report.json").read_text())


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Killed(BaseException):
    """Stands for the end of the process: no handler of the product catches it."""
