"""About how many numbers each activation has for one token. Graphs seldom record their activations' shapes."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from shards.graph.onnx_graph import SHAPE_READERS, inputs_of
from shards.graph.weight_uses import Use

VALUES_PER_POSITION = 768  # a picture counts as a token for each patch of 16 by 16, in three colours


def activation_widths(graph: ir.Graph, uses: Sequence[Use]) -> dict[ir.Value, float]:
    """A weight fixes the width of its input and its output. Any other value is as wide as its widest input."""
    by_node = {use.node: use for use in uses}
    multiplied = {use.activation: use.shape[0] for use in uses if use.node.op_type != "Conv"}
    channels: dict[ir.Value, float] = {}
    pixels: dict[ir.Value, float] = {}  # for each token, where that is not 1
    for node in graph:
        inputs = [value for value in inputs_of(node) if not value.is_initializer()]
        width = max((channels.get(value, 0) for value in inputs), default=0)
        area = min((pixels[value] for value in inputs if value in pixels), default=None)
        if node.op_type == "Conv" and (weight := node.inputs[1]) is not None and weight.const_value is not None:
            width, input_channels = weight.const_value.shape.numpy()[:2]
            if node.attributes.get_int("group", 1) == 1 and not any(map(channels.get, inputs)):
                area = VALUES_PER_POSITION / input_channels
        elif (use := by_node.get(node)) and node.op_type != "MoE":
            width = use.shape[0] if use.activation is None else use.shape[1]
        elif node.op_type in SHAPE_READERS or node.op_type.startswith("Global"):
            width, area = 0, None
        elif node.op_type == "Concat" and node.attributes.get_int("axis") == (-1 if area is None else 1):
            width = sum(channels.get(value, 0) for value in inputs)
        elif node.op_type == "Split":
            width /= len(node.outputs)
        strides = node.attributes.get_ints("strides", (1,))
        for value in node.outputs:
            channels[value] = multiplied.get(value, width)
            if area is not None:
                pixels[value] = area / math.prod(strides)
    return {value: width * pixels.get(value, 1) for value, width in channels.items()}
