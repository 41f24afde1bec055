"""Seeded models for the tests. No node has a name, so nothing can depend on one."""

import json
from itertools import count

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

VOCABULARY = 128


class Builder:
    def __init__(self, seed=0, dtype=np.float32):
        self.random = np.random.default_rng(seed)
        self.dtype = np.dtype(dtype)
        self.nodes, self.initializers, self.inputs, self.outputs = [], [], [], []
        self._numbers = count()

    def input(self, name, shape, dtype=None):
        self.inputs.append(self._declare(name, shape, dtype))
        return name

    def output(self, value, name, shape):
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(self._declare(name, shape, None))

    def constant(self, array, name=None):
        array = np.asarray(array)
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.initializers.append(numpy_helper.from_array(array, name or f"c{next(self._numbers)}"))
        return self.initializers[-1].name

    def op(self, op_type, *inputs, outputs=1, domain="", **attributes):
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        results = [f"v{next(self._numbers)}" for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, results, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def reference(self, shape, offset=0, name=None):
        """An fp32 weight that is declared to be in the data file, and is not written."""
        weight = TensorProto(
            name=name or f"c{next(self._numbers)}", data_type=TensorProto.FLOAT, dims=shape, raw_data=b""
        )
        onnx.external_data_helper.set_external_data(weight, "weights.bin", offset, 4 * shape[0] * shape[1])
        weight.ClearField("raw_data")
        self.initializers.append(weight)
        return weight.name

    def matrix(self, k, n):
        return self.random.normal(0, k**-0.5, (k, n))

    def linear(self, x, k, n, name=None):
        return self.op("MatMul", x, self.constant(self.matrix(k, n), name))

    def uneven(self, channels):
        """A norm's weight with a few loud channels, as real models have."""
        return np.exp(self.random.normal(-0.5, 0.9, channels))

    def table(self, hidden, vocabulary=VOCABULARY):
        """Correlated channels, without which error feedback has nothing to use."""
        mixed = self.random.normal(size=(vocabulary, 8)) @ self.random.normal(size=(8, hidden)) / 3
        return mixed + self.random.normal(0, 0.3, (vocabulary, hidden))

    def save(self, folder, ir_version=10, opset=17, **external):
        graph = helper.make_graph(self.nodes, "test", self.inputs, self.outputs, self.initializers)
        opsets = [helper.make_opsetid("", opset)]
        opsets += [helper.make_opsetid("com.microsoft", 1)] * any(node.domain for node in self.nodes)
        model = helper.make_model(graph, ir_version=ir_version, opset_imports=opsets)
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(model, folder / "model.onnx", **{"save_as_external_data": True, "location": "weights.bin"} | external)
        return folder

    def _declare(self, name, shape, dtype):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype)), shape
        )


def token_rows(rows, length, seed=1, vocabulary=VOCABULARY):
    return np.random.default_rng(seed).integers(3, vocabulary, (rows, length)).tolist()


def products(folder, weights, dtype=np.float32, **saving):
    """`x` times each weight in turn."""
    b = Builder(dtype=dtype)
    x = b.input("x", ["rows", len(weights[0])])
    for weight in weights:
        x = b.op("MatMul", x, weight)
    b.output(x, "y", ["rows", weights[-1].shape[1]])
    return b.save(folder, **saving)


def token_model(folder, body, table=None, hidden=64):
    """A token table, `body(builder, x)` which keeps the width, and a head."""
    b = Builder()
    table = b.table(hidden) if table is None else table
    x = body(b, b.op("Gather", b.constant(table, "table"), b.input("input_ids", ["batch", "length"], np.int64)))
    b.output(b.linear(x, table.shape[1], len(table), "head"), "logits", ["batch", "length", len(table)])
    return b.save(folder)


def sparse_chain(folder, layers, width):
    """Square products whose weights are a hole in a file, but for one row each. It takes almost no disk."""
    b = Builder()
    x = b.input("x", ["rows", width])
    folder.mkdir()
    size = 4 * width * width
    with (folder / "weights.bin").open("wb") as file:
        for layer in range(layers):
            file.seek(layer * size)
            file.write(np.ones(width, np.float32).tobytes())
            x = b.op("MatMul", x, b.reference((width, width), layer * size))
        file.truncate(layers * size)
    b.output(x, "y", ["rows", width])
    return b.save(folder, save_as_external_data=False)


def decoder(folder, layers=3, hidden=64, inner=160, fused=True, tied=True, dtype=np.float32, seed=0):
    """A Llama in the form of the onnxruntime-genai builder: grouped queries, skip norms, a symbolic cache width."""
    b, heads, kv_heads, contrib = Builder(seed, dtype), 4, 2, "com.microsoft"
    size = hidden // heads
    ids = b.input("input_ids", ["batch", "length"], np.int64)
    mask = b.input("attention_mask", ["batch", "total"], np.int64)
    lengths = b.op("Cast", b.op("Sub", b.op("ReduceSum", mask, [1], keepdims=0), [1]), to=TensorProto.INT32)
    total = b.op("Cast", b.op("Gather", b.op("Shape", mask), np.int64(1)), to=TensorProto.INT32)
    angles = np.outer(np.arange(1024), 1e4 ** -(np.arange(size // 2) / (size // 2)))
    rotary = b.constant(np.cos(angles), "cos"), b.constant(np.sin(angles), "sin")
    table = b.table(hidden) * 2 / hidden**0.5
    head = b.constant(table.T if tied else b.matrix(hidden, VOCABULARY), "head")
    residual = b.op("Gather", b.op("Transpose", head, perm=[1, 0]) if tied else b.constant(table, "table"), ids)

    def add_and_norm(update):
        x, *_, stream = b.op(
            "SkipSimplifiedLayerNormalization", residual, update, b.uneven(hidden), outputs=4, domain=contrib
        )
        b.nodes[-1].output[1:3] = ["", ""]
        return x, stream

    x = b.op("SimplifiedLayerNormalization", residual, b.uneven(hidden))
    for layer in range(layers):
        widths = [hidden, kv_heads * size, kv_heads * size]
        qkv = [b.linear(x, hidden, sum(widths)), "", ""] if fused else [b.linear(x, hidden, n) for n in widths]
        past = [
            b.input(f"past_key_values.{layer}.{kind}", ["batch", kv_heads, "past", "size"]) for kind in ("key", "value")
        ]
        attended, *present = b.op(
            "GroupQueryAttention", *qkv, *past, lengths, total, *rotary,
            outputs=3, domain=contrib, num_heads=heads, kv_num_heads=kv_heads, do_rotary=1,
        )  # fmt: skip
        for value, kind in zip(present, ("key", "value"), strict=True):
            b.output(value, f"present.{layer}.{kind}", ["batch", kv_heads, "total", "size"])
        x, residual = add_and_norm(b.linear(attended, hidden, hidden))
        gate, up = b.linear(x, hidden, inner), b.linear(x, hidden, inner)
        x, residual = add_and_norm(b.linear(b.op("Mul", b.op("Mul", gate, b.op("Sigmoid", gate)), up), inner, hidden))
    b.output(b.op("MatMul", x, head), "logits", ["batch", "length", VOCABULARY])
    b.save(folder)
    shapes = {"head_size": size, "hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config = {"type": "llama", "context_length": 1024, "vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1}
    config |= {"eos_token_id": 2, "decoder": shapes | {"filename": "model.onnx", "num_hidden_layers": layers}}
    (folder / "genai_config.json").write_text(json.dumps({"model": config, "search": {"max_length": 64}}))
    return folder


def plain_attention(folder):
    """One block in standard operators, with int32 inputs, positions and a cache that grows by Concat.

    It declares a batch dimension, but its mask only works for one row.
    """
    b, hidden, heads = Builder(), 64, 2
    ids, mask, positions = (
        b.input(name, ["batch", name], np.int32) for name in ("input_ids", "attention_mask", "position_ids")
    )
    x = b.op("Add", b.op("Gather", b.table(hidden), ids), b.op("Gather", b.matrix(512, hidden), positions))
    normed = b.op("LayerNormalization", x, b.uneven(hidden), b.random.normal(0, 0.3, hidden))
    q, k, v = (
        b.op("Transpose", b.op("Reshape", b.linear(normed, hidden, hidden), [0, 0, heads, -1]), perm=[0, 2, 1, 3])
        for _ in range(3)
    )
    k = b.op("Concat", b.input("past_key", ["batch", heads, "past", 32]), k, axis=2)
    v = b.op("Concat", b.input("past_value", ["batch", heads, "past", 32]), v, axis=2)
    order = b.op("CumSum", mask, np.int32(1))
    future = b.op("Greater", b.op("Sub", order, np.int32(1)), b.op("Unsqueeze", positions, [1, 3]))
    scores = b.op("Mul", b.op("MatMul", q, b.op("Transpose", k, perm=[0, 1, 3, 2])), 0.2)
    attended = b.op("MatMul", b.op("Softmax", b.op("Where", future, -1e9, scores)), v)
    merged = b.op("Reshape", b.op("Transpose", attended, perm=[0, 2, 1, 3]), [0, 0, -1])
    x = b.op("Add", x, b.linear(merged, hidden, hidden))
    b.output(b.linear(x, hidden, VOCABULARY), "logits", ["batch", "length", VOCABULARY])
    b.output(k, "present_key", ["batch", heads, "total", 32])
    b.output(v, "present_value", ["batch", heads, "total", 32])
    return b.save(folder)


def llama_shapes(folder, layers, hidden, inner, vocabulary=128_256):
    """A graph with no data file, whose products have the shapes of a large Llama's. It is only good for planning."""
    b, offsets = Builder(), [0]

    def weight(k, n):
        offsets.append(offsets[-1] + 4 * k * n)
        return b.reference((k, n), offsets[-2])

    def norm(x):
        return b.op("SimplifiedLayerNormalization", x, np.ones(hidden))

    x = b.op("Gather", weight(vocabulary, hidden), b.input("input_ids", ["batch", "length"], np.int64))
    for _ in range(layers):
        attended = b.op("Slice", b.op("MatMul", norm(x), weight(hidden, hidden + 2048)), [0], [hidden], [2])
        x = b.op("Add", x, b.op("MatMul", attended, weight(hidden, hidden)))
        gate, up = (b.op("MatMul", normed, weight(hidden, inner)) for normed in [norm(x)] * 2)
        x = b.op("Add", x, b.op("MatMul", b.op("Mul", b.op("Sigmoid", gate), up), weight(inner, hidden)))
    b.output(b.op("MatMul", norm(x), weight(hidden, vocabulary)), "logits", ["batch", "length", vocabulary])
    return b.save(folder, save_as_external_data=False)
