"""Turn a quantized fp32 graph into an fp16 one, keeping in fp32 what calibration shows could overflow."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir

from shards.graph.editor import Editor
from shards.graph.onnx_graph import SHAPE_READERS, name_of
from shards.observers import Peaks
from shards.tensors import INLINE_LIMIT

FP16_MAX, FP16_TINY = float(np.finfo(np.float16).max), float(np.finfo(np.float16).tiny)
# Equalization may raise an activation 16-fold, and other text may go further than the calibration text did.
SAFE_PEAK = FP16_MAX / 16
FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
DEQUANTIZERS = ("DequantizeLinear", "GatherBlockQuantized", "MatMulNBits", "QMoE")


def convert_to_fp16(model: ir.Model, peaks: Peaks) -> tuple[set[str], list[str]]:
    """Change `model` in place. Returns the initializers to store as fp16, and the values that stay fp32."""
    graph, editor = model.graph, Editor(model)
    types = {value: value.dtype for value in graph.initializers.values() if value.dtype in (FLOAT, HALF)}
    for value in graph.inputs:
        if value.dtype == FLOAT and not value.is_initializer():
            types[value] = value.dtype = HALF
    wanted, kept = _choose_types(graph, peaks, types)
    narrowed = {
        value
        for value in graph.initializers.values()
        if value.dtype == FLOAT
        and not value.is_graph_input()
        and all(wanted.get(node) == HALF for node in value.consumers())
    }
    types |= dict.fromkeys(narrowed, HALF)

    casts: dict[ir.Value, ir.Value] = {}
    for node, dtype in wanted.items():
        for index, value in [(index, value) for index, value in enumerate(node.inputs) if value]:
            if types.get(value, dtype) != dtype:
                if value not in casts:
                    casts[value] = editor.insert(node, "Cast", [value], f"{value.name}.cast", {"to": int(dtype)})
                node.replace_input_with(index, casts[value])
    for value, known in types.items():
        if value.type is not None and value not in narrowed:
            value.dtype = known
    for index, value in enumerate(graph.outputs):
        if types.get(value) == FLOAT:
            half = ir.Value(name=value.name, type=ir.TensorType(HALF), shape=value.shape)
            value.name = editor.unique(f"{value.name}.fp32")
            name = editor.unique(f"{half.name}.cast")
            graph.append(ir.node("Cast", [value], {"to": int(HALF)}, outputs=[half], name=name))
            graph.outputs[index] = half
    return set(map(name_of, narrowed)), kept


def _choose_types(
    graph: ir.Graph, peaks: Peaks, types: dict[ir.Value, ir.DataType]
) -> tuple[dict[ir.Node, ir.DataType], list[str]]:
    """Each node's float type, which also enters `types` for its outputs."""
    wanted, kept = {}, []
    # Positions and rotary angles depend on no weight, and need fp32's precision.
    activations = {value for value in graph.inputs if value in types}
    for node in graph:
        if node.op_type in SHAPE_READERS:
            continue
        floats = [value for value in node.inputs if value is not None and value in types]
        is_active = node.op_type in DEQUANTIZERS or any(value in activations for value in node.inputs)
        is_active |= node.op_type == "Gather" and any(value.is_initializer() for value in floats)
        outputs = [value for value in node.outputs if value.name and _is_float(value, node, peaks, types)]
        if is_active:
            activations.update(outputs)
        if node.op_type == "Cast" or not floats:
            types |= dict.fromkeys(outputs, FLOAT)
            continue
        risky = [value for value in [*floats, *outputs] if not _fits(value, peaks)]
        wanted[node] = HALF if is_active and not risky and _takes_half(node, types) else FLOAT
        types |= dict.fromkeys(outputs, wanted[node])
        kept += [name_of(value) for value in outputs if is_active and risky]
    return wanted, kept


def _is_float(value: ir.Value, node: ir.Node, peaks: Peaks, types: Mapping[ir.Value, ir.DataType]) -> bool:
    if value.name in peaks:
        return peaks[name_of(value)] is not None
    if node.op_type == "Cast":
        return node.attributes.get_int("to") == FLOAT
    # Calibration did not see it: it is one of the rewrite's own, or it only leads to a cache.
    return node.op_type in DEQUANTIZERS or node.inputs[0] in types


def _fits(value: ir.Value, peaks: Peaks) -> bool:
    tensor = value.const_value
    if tensor is None or tensor.nbytes > INLINE_LIMIT or isinstance(tensor, ir.ExternalTensor):
        return (peaks.get(name_of(value)) or 0) <= SAFE_PEAK
    peak = float(np.abs(tensor.numpy()).max(initial=0))
    return peak == 0 or FP16_TINY <= peak <= SAFE_PEAK


def _takes_half(node: ir.Node, types: Mapping[ir.Value, ir.DataType]) -> bool:
    if not onnx.defs.has(node.op_type, node.domain):
        return True
    formal = onnx.defs.get_schema(node.op_type, domain=node.domain).inputs
    floats = (index for index, value in enumerate(node.inputs) if value in types)
    return all("tensor(float16)" in formal[min(index, len(formal) - 1)].types for index in floats)
