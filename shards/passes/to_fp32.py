"""An fp32 copy of a 16-bit program. The CPU has no bf16 kernels, and statistics must not pass through fp16."""

from collections.abc import Collection

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BF16 = (np.dtype(ml_dtypes.bfloat16),)
ALL_16_BIT = (*BF16, np.dtype(np.float16))
TYPE_ATTRIBUTES = ("dtype", "output_dtype", "to")


def widened(array: np.ndarray, narrow: Collection[np.dtype]) -> np.ndarray:
    return array.astype(np.float32) if array.dtype in narrow else array


def widen(graph: onnx.GraphProto, narrow: Collection[np.dtype]) -> None:
    """Change `graph` in place. Of an external tensor, only the declaration changes."""
    codes = {helper.np_dtype_to_tensor_dtype(dtype) for dtype in narrow}
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))]:
        if tensor.data_type in codes and tensor.external_data:
            tensor.data_type = TensorProto.FLOAT
            for entry in tensor.external_data:
                entry.value = str(2 * int(entry.value)) if entry.key == "length" else entry.value
        elif tensor.data_type in codes:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in attributes:
        if attribute.name in TYPE_ATTRIBUTES and attribute.i in codes:
            attribute.i = TensorProto.FLOAT
        if attribute.HasField("g"):
            widen(attribute.g, narrow)
    for value in [*graph.input, *graph.output, *graph.value_info]:
        if value.type.tensor_type.elem_type in codes:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
