"""Take the weights out of the operators that onnxruntime's optimizer fuses them into, which have no quantized form."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from shards.graph.editor import CONTRIB, Editor
from shards.graph.onnx_graph import is_fed, name_of

SLICE_OPSET, AXES_OPSET = 11, 13  # from which these operators take inputs in place of attributes
ATTENTION_ATTRIBUTES = ("num_heads", "unidirectional", "scale", "mask_filter_value")
PLAIN_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh")


def fused_nodes(model: ir.Model, with_attention: bool) -> list[ir.Node]:
    """Those that `take_weights_out` can take apart."""
    if model.opset_imports.get("", 0) < SLICE_OPSET:
        return []
    nodes = (node for node in model.graph.all_nodes() if node.domain == CONTRIB and node.op_type in REWRITES)
    return [
        node
        for node in nodes
        if _has_weight(node) and _is_plain(node) and (with_attention or node.op_type != "Attention")
    ]


def take_weights_out(model: ir.Model, with_attention: bool) -> None:
    """Change `model` in place. It computes the same."""
    editor = Editor(model)
    for node in fused_nodes(model, with_attention):
        REWRITES[node.op_type](editor, node, model.opset_imports[""])


def _weight(node: ir.Node) -> ir.Value | None:
    return node.inputs[2 if node.op_type == "EmbedLayerNormalization" else 1]


def _has_weight(node: ir.Node) -> bool:
    weight = _weight(node)
    return (
        weight is not None
        and weight.const_value is not None
        and len(weight.const_value.shape) == 2
        and not is_fed(weight)
    )


def _is_plain(node: ir.Node) -> bool:
    rare = ("transA", "transBatchA", "transBatchB", "do_rotary", "past_present_share_buffer")
    if any(node.attributes.get_int(name) for name in rare):
        return False
    if node.op_type == "FusedGemm":
        return node.attributes.get_string("activation") in PLAIN_ACTIVATIONS
    mask = _input(node, 3) if node.op_type == "Attention" else None
    # MultiHeadAttention takes neither Megatron's mask nor pairs of starts and ends.
    return mask is None or mask.shape is None or len(mask.shape) in (2, 3) or mask.producer() is not None


def _input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def _shape(node: ir.Node) -> tuple[int, ...]:
    weight = _weight(node)
    assert weight is not None and weight.const_value is not None
    return tuple(weight.const_value.shape.numpy())


def _look_up_first(editor: Editor, node: ir.Node, opset: int) -> None:
    """The node keeps its work, on a table that holds just the rows of these tokens."""
    ids, table = node.inputs[0], _weight(node)
    assert table is not None
    stem = f"{table.name}.lookup"
    rows = editor.insert(node, "Gather", [table, ids], stem)
    shape = editor.constant(f"{stem}.shape", np.array([-1, _shape(node)[1]], np.int64))
    node.replace_input_with(2, editor.insert(node, "Reshape", [rows, shape], f"{stem}.rows"))
    zero, one = (editor.constant(f"{stem}.{number}", np.array(number, np.int64)) for number in (0, 1))
    numbers = editor.insert(node, "Range", [zero, editor.insert(node, "Size", [ids], stem), one], stem)
    numbers = editor.insert(node, "Cast", [numbers], stem, {"to": int(ir.DataType.INT32)})
    node.replace_input_with(
        0, editor.insert(node, "Reshape", [numbers, editor.insert(node, "Shape", [ids], stem)], stem)
    )


def _project_first(editor: Editor, node: ir.Node, opset: int) -> None:
    x, weight, bias, mask, past, attention_bias = (_input(node, index) for index in range(6))
    assert weight is not None
    stem = f"{weight.name}.attention"

    def numbers(*values: int) -> ir.Value:
        return editor.constant(f"{stem}.numbers", np.array(values, np.int64))

    def stackable(cache: ir.Value) -> ir.Value:
        if opset < AXES_OPSET:
            return editor.insert(node, "Unsqueeze", [cache], stem, {"axes": [0]})
        return editor.insert(node, "Unsqueeze", [cache, numbers(0)], stem)

    packed = editor.insert(node, "MatMul", [x, weight], stem, name=node.name)
    if bias is not None:
        packed = editor.insert(node, "Add", [packed, bias], stem)
    widths = node.attributes.get_ints("qkv_hidden_sizes") or [_shape(node)[1] // 3] * 3
    ends = np.cumsum([0, *widths]).tolist()
    qkv = [
        editor.insert(node, "Slice", [packed, numbers(ends[at]), numbers(ends[at + 1]), numbers(2)], stem)
        for at in range(3)
    ]
    halves = (editor.constant(f"{stem}.half", np.array(at, np.int64)) for at in (0, 1))
    pasts = [editor.insert(node, "Gather", [past, half], stem) for half in halves] if past is not None else []
    has_present = len(node.outputs) > 1 and bool(node.outputs[1].name)
    attributes = {name: node.attributes[name] for name in ATTENTION_ATTRIBUTES if name in node.attributes}
    inputs = [*qkv, None, mask, attention_bias, *pasts]
    attended, *presents = editor.insert_many(
        node, "MultiHeadAttention", inputs, [stem] * (3 if has_present else 1), attributes, CONTRIB
    )
    if has_present:
        stacked, old = editor.insert(node, "Concat", [*map(stackable, presents)], stem, {"axis": 0}), node.outputs[1]
        stacked.name, stacked.type, stacked.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(stacked, replace_graph_outputs=True)
    editor.replace(node, attended)


def _multiply_plainly(editor: Editor, node: ir.Node, opset: int) -> None:
    x, weight = node.inputs[:2]
    assert weight is not None and weight.const_value is not None
    stem, dtype = f"{name_of(weight)}.product", weight.const_value.dtype.numpy()
    if node.attributes.get_int("transB"):
        weight = editor.insert(node, "Transpose", [weight], stem, {"perm": [1, 0]})
    product = editor.insert(node, "MatMul", [x, weight], stem, name=node.name)
    if (alpha := node.attributes.get_float("alpha", 1)) != 1:
        product = editor.insert(node, "Mul", [product, editor.constant(f"{stem}.alpha", np.array(alpha, dtype))], stem)
    editor.replace(node, product)


def _activate_apart(editor: Editor, node: ir.Node, opset: int) -> None:
    stem = f"{name_of(node.outputs[0])}.product"
    attributes = {name: value for name, value in node.attributes.items() if not name.startswith("activation")}
    product = editor.insert(node, "Gemm", node.inputs, stem, attributes, name=node.name)
    editor.replace(node, editor.insert(node, node.attributes.get_string("activation") or "", [product], stem))


REWRITES: dict[str, Callable[[Editor, ir.Node, int], None]] = {
    "EmbedLayerNormalization": _look_up_first,
    "Attention": _project_first,
    "FusedMatMul": _multiply_plainly,
    "FusedGemm": _activate_apart,
}
