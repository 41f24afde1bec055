"""The nodes that multiply by a quantized weight, or look tokens up in it, in each form."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from shards.activations.operator_table import bias_of
from shards.graph.editor import CONTRIB, Editor
from shards.graph.onnx_graph import name_of
from shards.spec import Weight

Parts = list[ir.Value]  # codes, scales and any zero points
# MoE's inputs: each weight with its bias.
EXPERT_INPUTS = {2: 3, 4: 5, 6: 7}


def multiply(editor: Editor, weight: Weight, node: ir.Node, parts: Parts, accuracy_level: int) -> ir.Value:
    grid, stem = weight.grid, f"{weight.name}.product"
    if weight.form == "qdq":
        # One for each use, since the runtime only fuses a DequantizeLinear that has one reader.
        product = editor.insert(node, "MatMul", [node.inputs[0], _dequantize(editor, weight, node, parts)], stem)
    else:
        shapes = {"K": weight.k, "N": weight.n, "bits": grid.bits, "block_size": grid.block_size}
        attributes = shapes | {"accuracy_level": accuracy_level}
        product = editor.insert(node, "MatMulNBits", [node.inputs[0], *parts], stem, attributes, CONTRIB)
    bias = bias_of(node)
    return product if bias is None else editor.insert(node, "Add", [product, bias], f"{stem}.biased")


def look_up(editor: Editor, weight: Weight, node: ir.Node, parts: Parts) -> ir.Value:
    if weight.form == "qdq":
        return _look_up_columns(editor, weight, node, parts)
    grid, stem = weight.grid, f"{weight.name}.lookup"
    codes, *grids = parts
    if codes.shape is not None and len(codes.shape) == 3:
        shape = editor.constant(f"{stem}.shape", np.array([weight.n, -1], np.int64))
        codes = editor.insert(node, "Reshape", [codes, shape], f"{stem}.table")
    attributes = {"bits": grid.bits, "block_size": grid.block_size, "gather_axis": 0, "quantize_axis": 1}
    rows = editor.insert(node, "GatherBlockQuantized", [codes, node.inputs[1], *grids], stem, attributes, CONTRIB)
    if weight.k % grid.block_size == 0:
        return rows
    channels = editor.constant(f"{stem}.channels", np.arange(weight.k, dtype=np.int32))
    return editor.insert(node, "Gather", [rows, channels], f"{stem}.unpadded", {"axis": -1})


def mix_experts(
    editor: Editor, weight: Weight, node: ir.Node, parts: Mapping[str, Parts], accuracy_level: int
) -> ir.Value:
    """QMoE in place of MoE. `weight` is any one of the node's, and `parts` has them all."""
    given = dict(enumerate(node.inputs))
    inputs, zeros = [given[0], given[1]], []
    for matrix_at, bias_at in EXPERT_INPUTS.items():
        matrix = given.get(matrix_at)
        codes, scales, zero_points = (*(parts[name_of(matrix)] if matrix else ()), None, None, None)[:3]
        inputs += [codes, scales, given.get(bias_at)]
        zeros.append(zero_points)
    form = {"expert_weight_bits": weight.grid.bits, "block_size": weight.grid.block_size, "weights_prepacked": 0}
    form["accuracy_level"] = accuracy_level
    return editor.insert(node, "QMoE", inputs + zeros, f"{weight.name}.experts", {**node.attributes, **form}, CONTRIB)


def _dequantize(editor: Editor, weight: Weight, node: ir.Node, parts: Parts) -> ir.Value:
    attributes = {"axis": 0, "block_size": weight.grid.block_size}
    home = parts[0].graph
    if home is not None and home is not node.graph:
        # ONNX Runtime 1.32 fails to load a branch that dequantizes an outer weight, so both branches share this one.
        shared = (reader for reader in parts[0].consumers() if reader.op_type == "DequantizeLinear")
        if (reader := next(shared, None)) is not None:
            return reader.outputs[0]
        node = home[0]
    return editor.insert(node, "DequantizeLinear", parts, f"{weight.name}.dequantized", attributes)


def _look_up_columns(editor: Editor, weight: Weight, node: ir.Node, parts: Parts) -> ir.Value:
    stem, ids = f"{weight.name}.lookup", node.inputs[1]
    flat = editor.insert(node, "Reshape", [ids, editor.constant(f"{stem}.flat", np.array([-1], np.int64))], stem)

    def gather(table: ir.Value) -> ir.Value:
        return editor.insert(node, "Gather", [table, flat], stem, {"axis": 1})

    if weight.grid.bits == 8:
        columns = _dequantize(editor, weight, node, [*map(gather, parts)])
    else:  # Gather takes no narrower tensors
        columns = gather(_dequantize(editor, weight, node, parts))
    width = editor.constant(f"{stem}.width", np.array([weight.k], np.int64))
    shape = editor.insert(node, "Concat", [editor.insert(node, "Shape", [ids], stem), width], stem, {"axis": 0})
    rows = editor.insert(node, "Transpose", [columns], stem, {"perm": [1, 0]})
    return editor.insert(node, "Reshape", [rows, shape], stem)
