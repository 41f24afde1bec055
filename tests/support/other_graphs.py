"""Small models that are not language models, and data for them."""

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
from onnx import TensorProto, helper, numpy_helper

CLASSES, WIDTH, WORDS = 10, 64, 50


def save(folder, nodes, inputs, outputs, weights):
    graph = helper.make_graph(
        [helper.make_node(op, reads.split(), [result], result, **more) for op, reads, result, more in nodes],
        "model",
        [helper.make_tensor_value_info(*entry) for entry in inputs],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in outputs.items()],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    folder.mkdir()
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), folder / "model.onnx"
    )
    return folder


def drawn(**shapes):
    rng = np.random.default_rng(0)
    return {name: (rng.normal(size=shape) / shape[0] ** 0.5).astype(np.float32) for name, shape in shapes.items()}


def picture_classifier(folder, batch="batch", spiked=False):
    """`spiked` makes one channel before the third product so large that one 8-bit range loses all the others."""
    weights = drawn(w1=(192, WIDTH), w2=(WIDTH, WIDTH), w3=(WIDTH, WIDTH), w4=(WIDTH, CLASSES), side=(WIDTH, 32))
    if spiked:
        weights["w2"][:, 0] *= 1000
        weights["w3"][0] /= 1000
    nodes = [
        ("Flatten", "pixels", "flat", {}),
        ("MatMul", "flat w1", "first", {}),
        ("Tanh", "first", "a", {}),
        ("MatMul", "a w2", "second", {}),
        ("Neg", "second", "b", {}),
        ("MatMul", "b w3", "third", {}),
        ("Tanh", "third", "c", {}),
        ("MatMul", "c side", "features", {}),
        ("MatMul", "c w4", "logits", {}),
    ]
    outputs = {"logits": [batch, CLASSES], "features": [batch, 32]}
    return save(folder, nodes, [("pixels", TensorProto.FLOAT, [batch, 3, 8, 8])], outputs, weights)


def text_classifier(folder):
    weights = drawn(table=(WORDS, WIDTH), w1=(WIDTH, WIDTH), w2=(WIDTH, CLASSES)) | {"axis": np.array([2])}
    nodes = [
        ("Gather", "table input_ids", "embedded", {}),
        ("MatMul", "embedded w1", "hidden", {}),
        ("Cast", "attention_mask", "real", {"to": TensorProto.FLOAT}),
        ("Unsqueeze", "real axis", "gate", {}),
        ("Mul", "hidden gate", "masked", {}),
        ("ReduceMean", "masked", "pooled", {"axes": [1], "keepdims": 0}),
        ("MatMul", "pooled w2", "logits", {}),
    ]
    inputs = [(name, TensorProto.INT64, ["batch", "length"]) for name in ("input_ids", "attention_mask")]
    return save(folder, nodes, inputs, {"logits": ["batch", CLASSES]}, weights)


def pictures(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 3, 8, 8)).astype(np.float32)


def write_pictures(path, pixels, **more):
    pq.write_table(pa.table({"pixels": pa.FixedShapeTensorArray.from_numpy_ndarray(pixels)} | more), path)
    return path
