"""Raise a model's opset, converting its nodes."""

import onnx.version_converter
import onnx_ir as ir

from shards import graph
from shards.errors import InputError

OPSET, IR_VERSION = 21, 10  # the first with blocked DequantizeLinear, and with 4-bit tensors


def ready_for_qdq(model: ir.Model) -> ir.Model:
    model.ir_version = max(model.ir_version, IR_VERSION)
    current = model.opset_imports.get("", OPSET)
    if current >= OPSET:
        return model
    try:
        converted = onnx.version_converter.convert_version(ir.to_proto(model), OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        cause = " ".join(str(error).rpartition("failed:")[2].split())[:200]
        raise InputError(
            f"--format qdq needs opset {OPSET}, and the model cannot be converted from {current} ({cause}). "
            f"Export it with opset {OPSET}, or use --format nbits."
        ) from None
    return graph.load(converted.SerializeToString(), "The converted model")
