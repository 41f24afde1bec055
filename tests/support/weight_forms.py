"""The ways in which exporters write weights, experts and branches."""

import numpy as np
import onnx
from onnx import helper

from tests.support import graphs


def gemms(b, x):
    x = b.op("Gemm", b.op("Reshape", x, [-1, 64]), b.matrix(64, 96), b.random.normal(size=96))
    return b.op("Reshape", b.op("Gemm", x, b.matrix(96, 64).T, b.random.normal(size=64), transB=1), [1, -1, 64])


def transposed_constant(b, x):
    weight = b.op("Constant", value=onnx.numpy_helper.from_array(b.matrix(64, 64).astype(np.float32)))
    return b.op("MatMul", x, b.op("Transpose", weight))


def one_weight_twice(b, x):
    weight = b.constant(b.matrix(64, 64))
    return b.op("Add", b.op("MatMul", x, weight), b.op("Tanh", b.op("MatMul", x, weight)))


def fused_experts(b, x):
    scores = b.op("Reshape", b.linear(x, 64, 4, "router"), [-1, 4])
    up, down = (b.random.normal(0, 0.15, shape) for shape in ((4, 192, 64), (4, 64, 96)))
    form = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
    return b.op("MoE", x, scores, up, np.zeros((4, 192)), down, domain="com.microsoft", **form)


def in_a_function(folder):
    graphs.token_model(folder, lambda b, x: b.op("Linear", x, b.matrix(64, 64), domain="local"))
    model = onnx.load(folder / "model.onnx")
    body, opsets = [helper.make_node("MatMul", ["x", "w"], ["y"])], [helper.make_opsetid("", 17)]
    model.functions.append(helper.make_function("local", "Linear", ["x", "w"], ["y"], body, opsets))
    model.opset_import.append(helper.make_opsetid("local", 1))
    onnx.save(model, folder / "model.onnx")
    return folder


def merged(folder, with_encoder=False):
    """One If, whose branches multiply by the same outer weights. Its cache is a running sum of the states."""
    b = graphs.Builder()
    ids, past = b.input("input_ids", ["batch", "length"], np.int64), b.input("past", ["batch", 1, "past", 64])
    table, weight, head = (
        b.constant(b.table(64), "table"),
        b.constant(b.matrix(64, 64), "w"),
        b.constant(b.matrix(64, 128)),
    )
    states = b.input("encoder_hidden_states", ["batch", "source", 64]) if with_encoder else None
    branches = {}
    for name in ("then_branch", "else_branch"):
        x = b.op("MatMul", b.op("Gather", table, ids), weight)
        # Exporters number each branch's values afresh, so a name can be a constant in one and computed in the other.
        axes = {"value": onnx.numpy_helper.from_array(np.array([1]))}
        b.op("Constant", **axes) if name == "then_branch" else b.op("Abs", [1])
        b.nodes[-1].output[0] = "axes"
        present = b.op("Unsqueeze", x, "axes")
        present = b.op("Concat", past, present, axis=2) if name == "then_branch" else present
        x = b.op("Add", x, b.op("Gather", b.op("Gather", present, np.int64(0), axis=1), [0], axis=1))
        x = b.op("Add", x, b.op("ReduceMax", states, axes=[1])) if states else x
        outputs = [
            helper.make_tensor_value_info(v, onnx.TensorProto.FLOAT, None) for v in (b.op("MatMul", x, head), present)
        ]
        branches[name], b.nodes = helper.make_graph(b.nodes, name, [], outputs), []
    result, present = b.op("If", b.input("use_cache_branch", [1], bool), outputs=2, **branches)
    b.output(result, "logits", ["batch", "length", 128])
    b.output(present, "present", ["batch", 1, "total", 64])
    return b.save(folder)


def with_body(body):
    return lambda folder: graphs.token_model(folder, body)


FORMS = {
    "Gemm": with_body(gemms),
    "a transposed Constant": with_body(transposed_constant),
    "one weight twice": with_body(one_weight_twice),
    "fused experts": with_body(fused_experts),
    "a function": in_a_function,
    "a merged decoder": merged,
}
