"""Raise a model's opset, converting its nodes."""

import onnx.version_converter
import onnx_ir as ir

from shards import graph
from shards.errors import InputError

# The first opset and IR version with blocked DequantizeLinear and tensors of these bits.
VERSIONS = {2: (25, 13), 4: (21, 10), 8: (21, 10)}


def ready_for_qdq(model: ir.Model, narrowest: int) -> ir.Model:
    opset, ir_version = VERSIONS[narrowest]
    model.ir_version = max(model.ir_version, ir_version)
    current = model.opset_imports.get("", opset)
    if current >= opset:
        return model
    try:
        converted = onnx.version_converter.convert_version(ir.to_proto(model), opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        cause = " ".join(str(error).rpartition("failed:")[2].split())[:200]
        raise InputError(
            f"--format qdq needs opset {opset}, and the model cannot be converted from {current} ({cause}). "
            f"Export it with opset {opset}, or use --format nbits."
        ) from None
    return graph.load(converted.SerializeToString(), "The converted model")
