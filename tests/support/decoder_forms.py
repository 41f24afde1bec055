"""Small decoders, each in a form that some exporter writes."""

import json

import numpy as np
import onnx
from onnx import TensorProto

from tests.support.graphs import VOCABULARY, Builder, decoder

HIDDEN, CONTRIB = 64, "com.microsoft"


def model_of(folder, body, head=lambda b, x: x, logits=("batch", "length", VOCABULARY)):
    """Two blocks around `body`, and a head on what `head` selects."""
    b = Builder()
    x = b.op("Gather", b.constant(b.table(HIDDEN), "table"), b.input("input_ids", ["batch", "length"], np.int64))
    x = block(b, body(b, block(b, x)))
    b.output(b.linear(head(b, x), HIDDEN, VOCABULARY, "head"), "logits", logits)
    return b.save(folder)


def block(b, x):
    return b.op("Add", x, b.linear(b.op("Tanh", b.linear(x, HIDDEN, 96)), 96, HIDDEN))


def running_sum(b, x, name="past.0.recurrent", present="present.0.recurrent", shape=("batch", 4, 4, 4)):
    """A recurrent layer: each token sees the sum of all before it."""
    state = b.op("Reshape", b.input(name, shape), [-1, 1, HIDDEN])
    sums = b.op("Add", b.op("CumSum", x, np.int64(1)), state)
    b.output(b.op("Reshape", b.op("Gather", sums, np.int64(-1), axis=1), [-1, *shape[1:]]), present, shape)
    return b.op("Add", x, b.op("Tanh", b.op("Mul", sums, 0.3)))


def convolution(b, x):
    joined = b.op("Concat", b.input("past_conv.0", ["batch", HIDDEN, 2]), b.op("Transpose", x, perm=[0, 2, 1]), axis=2)
    b.output(b.op("Slice", joined, [-2], [2**30], [2]), "present_conv.0", ["batch", HIDDEN, 2])
    mixed = b.op("Conv", joined, b.random.normal(0, 0.5, (HIDDEN, 1, 3)), group=HIDDEN)
    return b.op("Transpose", mixed, perm=[0, 2, 1])


def cache(shape):
    """Each token sees the sum of a cache that grows along the axis named `past`."""

    def body(b, x):
        axis, batch = shape.index("past"), shape.index("batch")
        others = [at for at in range(len(shape)) if at not in (axis, batch)]
        order = np.argsort([batch, axis, *others]).tolist()
        new = b.op("Transpose", b.op("Reshape", x, [0, 0, *(shape[at] for at in others)]), perm=order)
        past = b.input("past_key_values.0", shape)
        b.output(b.op("Concat", past, new, axis=axis), "present.0", [*shape[:axis], "total", *shape[axis + 1 :]])
        before = b.op("Transpose", b.op("ReduceSum", past, [axis]), perm=[batch, axis, *others])
        sums = b.op("Add", b.op("CumSum", x, np.int64(1)), b.op("Reshape", before, [0, 1, HIDDEN]))
        return b.op("Add", x, b.op("Tanh", b.op("Mul", sums, 0.3)))

    return body


def positions_on_three_axes(b, x):
    positions = b.op("ReduceSum", b.input("position_ids", [3, "batch", "length"], np.int64), [0], keepdims=0)
    angles = b.op("Mul", b.op("Unsqueeze", b.op("Cast", positions, to=TensorProto.FLOAT), [2]), b.uneven(HIDDEN))
    return running_sum(b, b.op("Add", x, b.op("Sin", angles)))


def cache_position(b, x):
    positions = b.op("Cast", b.input("cache_position", ["length"], np.int64), to=TensorProto.FLOAT)
    return running_sum(b, b.op("Add", x, b.op("Sin", b.op("Unsqueeze", positions, [1]))))


def as_many_as_asked(b, x):
    start = b.op("Unsqueeze", b.op("Neg", b.input("num_logits_to_keep", [], np.int64)), [0])
    return b.op("Slice", x, start, [2**30], [1])


def last_by_shape(b, x):
    last = b.op("Sub", b.op("Gather", b.op("Shape", x), [1]), [1])
    return b.op("Gather", x, last, axis=1)


def last_token(select, logits=("batch", 1, VOCABULARY)):
    return lambda folder: model_of(folder, running_sum, select, logits)


def with_body(body):
    return lambda folder: model_of(folder, body)


STEPPING = {
    "recurrent state": with_body(running_sum),
    "state of any name": with_body(lambda b, x: running_sum(b, x, "h0", "hn", ("batch", HIDDEN))),
    "convolution state": with_body(convolution),
    "both states": with_body(lambda b, x: convolution(b, running_sum(b, x))),
    "stacked keys and values": with_body(cache([2, "batch", 2, "past", 16])),
    "stacked layers": with_body(cache([2, 2, "batch", 2, "past", 8])),
    "cache without heads": with_body(cache(["batch", "past", HIDDEN])),
    "cache with tokens first": with_body(cache(["past", "batch", 4, 16])),
    "transposed keys": with_body(cache(["batch", 4, 16, "past"])),
    "positions on three axes": with_body(positions_on_three_axes),
    "cache position": with_body(cache_position),
    "as many as asked": last_token(as_many_as_asked, ("batch", "kept", VOCABULARY)),
    "last by slice": last_token(lambda b, x: b.op("Slice", x, [-1], [2**30], [1])),
    "last by shape": last_token(last_by_shape),
    "last, with no axis": last_token(lambda b, x: b.op("Gather", x, np.int64(-1), axis=1), ("batch", VOCABULARY)),
    "last, before the norm": last_token(
        lambda b, x: b.op(
            "LayerNormalization", b.op("Unsqueeze", b.op("Gather", x, np.int64(-1), axis=1), [1]), b.uneven(HIDDEN)
        )
    ),
}


def edited(folder, edit, **options):
    """The Llama of `graphs.decoder`, after `edit(graph)`."""
    model = onnx.load(decoder(folder, layers=2, **options) / "model.onnx")
    model.opset_import[0].version = 21
    edit(model.graph)
    onnx.save(model, folder / "model.onnx")
    (folder / "weights.bin").unlink()
    return folder


def store_in_fp16(graph):
    """Each matrix is cast where it is multiplied, and a table's rows after their lookup."""
    for tensor in [
        tensor for tensor in graph.initializer if len(tensor.dims) == 2 and tensor.name not in ("cos", "sin")
    ]:
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("e"), tensor.name))
    nodes = []
    for node in graph.node:
        nodes.append(node)
        if node.op_type == "MatMul":
            nodes.insert(-1, onnx.helper.make_node("Cast", [node.input[1]], [f"{node.input[1]}.cast"], to=1))
            node.input[1] += ".cast"
        elif node.op_type == "Gather" and node.input[1] == "input_ids":
            nodes.append(onnx.helper.make_node("Cast", ["rows"], [node.output[0]], to=1))
            node.output[0] = "rows"
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)


def embeddings_decoder(folder, with_graph):
    """As the text part of a multimodal model. Returns the token table too."""
    b = Builder()
    table = b.table(HIDDEN).astype(np.float32)
    x = block(b, b.input("inputs_embeds", ["batch", "length", HIDDEN]))
    b.input("attention_mask", ["batch", "total"], np.int64)
    x = block(b, positions_on_three_axes(b, x))
    b.output(b.linear(x, HIDDEN, VOCABULARY, "head"), "logits", ["batch", "length", VOCABULARY])
    b.save(folder)
    if with_graph:
        b = Builder()
        rows = b.op("Gather", table, b.input("input_ids", ["batch", "length"], np.int64))
        b.output(
            b.op("Add", rows, b.op("ReduceSum", b.input("image_features", ["patches", HIDDEN]))), "inputs_embeds", None
        )
        (b.save(folder / "e", save_as_external_data=False) / "model.onnx").rename(folder / "embedding.onnx")
        parts = {"decoder": {"filename": "model.onnx"}, "embedding": {"filename": "embedding.onnx"}}
        (folder / "genai_config.json").write_text(json.dumps({"model": parts}))
    return table


def fused_gpt(folder, opset):
    """As onnxruntime's optimizer leaves GPT-2, with every operator that hides a weight."""
    b = Builder()
    ids, positions = (b.input(name, ["batch", "length"], np.int32) for name in ("input_ids", "position_ids"))
    tables = b.constant(b.table(HIDDEN), "table"), b.matrix(512, HIDDEN)
    norm = b.uneven(HIDDEN), np.zeros(HIDDEN)
    x, _ = b.op("EmbedLayerNormalization", ids, "", *tables, "", *norm, "", positions, outputs=2, domain=CONTRIB)
    mask, past = b.input("attention_mask", ["batch", "total"], np.int32), b.input("past_0", [2, "batch", 4, "past", 16])
    weights = b.constant(b.matrix(HIDDEN, 192), "qkv"), b.random.normal(0, 0.1, 192)
    attended, present = b.op(
        "Attention", x, *weights, mask, past, outputs=2, domain=CONTRIB, num_heads=4, unidirectional=1
    )
    b.output(present, "present_0", [2, "batch", 4, "total", 16])
    x = b.op(
        "Add",
        x,
        b.op("FusedMatMul", attended, b.constant(b.matrix(HIDDEN, HIDDEN), "out"), domain=CONTRIB, alpha=0.5, transB=1),
    )
    weights = b.constant(b.matrix(HIDDEN, HIDDEN), "mlp"), np.ones(HIDDEN)
    flat = b.op("FusedGemm", b.op("Reshape", x, [-1, HIDDEN]), *weights, domain=CONTRIB, activation="Tanh")
    x = b.op("Add", x, b.op("Reshape", flat, b.op("Shape", x)))
    b.output(b.linear(x, HIDDEN, VOCABULARY, "head"), "logits", ["batch", "length", VOCABULARY])
    return b.save(folder, opset=opset)


def roberta(folder, positions=34):
    """A classifier whose position table is smaller than its vocabulary, and than its last product."""
    b = Builder()
    ids = b.input("input_ids", ["batch", "length"], np.int64)
    real = b.op("Cast", b.op("Not", b.op("Equal", ids, np.int64(1))), to=TensorProto.INT64)
    counted = b.op("Add", b.op("Mul", b.op("CumSum", real, np.int64(1)), real), np.int64(1))
    places = b.op("Gather", b.constant(b.matrix(positions, HIDDEN), "positions"), counted)
    x = block(b, b.op("Add", b.op("Gather", b.constant(b.table(HIDDEN), "table"), ids), places))
    b.output(b.linear(x, HIDDEN, HIDDEN, "last"), "last_hidden_state", ["batch", "length", HIDDEN])
    b.save(folder)
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": positions, "pad_token_id": 1}))
    return folder
