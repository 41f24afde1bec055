"""Change a model's opset, converting its nodes."""

import re

import onnx.version_converter
import onnx_ir as ir

from shards.errors import InputError
from shards.graph import onnx_graph

# The first opset and IR version with blocked DequantizeLinear and tensors of these bits.
VERSIONS = {2: (25, 13), 4: (21, 10), 8: (21, 10)}


def ready_for_qdq(model: ir.Model, narrowest: int) -> ir.Model:
    opset, ir_version = VERSIONS[narrowest]
    model.ir_version = max(model.ir_version, ir_version)
    current = model.opset_imports.get("", opset)
    remedy = f"The format needs opset {opset}. Export the model with it, or use --format nbits."
    return model if current >= opset else _converted(model, opset, remedy)


def at_least(model: ir.Model, opset: int) -> ir.Model:
    if model.opset_imports.get("", 0) >= opset:
        return model
    return at_opset(model, opset, f"The method needs it. Export the model with opset {opset}.")


def at_opset(model: ir.Model, opset: int, remedy: str = "Export it with that opset, or leave out --opset.") -> ir.Model:
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, needed)
    if model.opset_imports.setdefault("", opset) == opset:
        return model
    return _converted(model, opset, remedy)


def check_opset(model: ir.Model, wanted: int | None) -> None:
    if wanted and (needed := model.opset_imports[""]) != wanted:
        raise InputError(f"These settings need opset {needed}. Raise --opset, or choose another format or method.")


def _converted(model: ir.Model, opset: int, remedy: str) -> ir.Model:
    try:
        converted = onnx.version_converter.convert_version(ir.to_proto(model), opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        cause = " ".join(str(error).rpartition("failed:")[2].split())[:200]
        if unknown := re.search(r"has no registered schema.*\.([A-Za-z]+)", cause):  # ONNX leaves this one unformatted
            cause = f"{unknown[1]} is not a standard operator"
        raise InputError(
            f"The model cannot be converted from opset {model.opset_imports['']} to opset {opset} ({cause}). {remedy}"
        ) from None
    return onnx_graph.load(converted.SerializeToString(), "The converted model")
