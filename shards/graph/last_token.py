"""Find where a graph keeps only its last positions for the head. Shards skip that step, to see every prediction."""

from collections.abc import Collection

import onnx_ir as ir

from shards.graph.onnx_graph import SHAPE_READERS, ancestry, is_standard, name_of
from shards.graph.weight_uses import Use
from shards.inputs.detect import main_output

TOKEN_AXES = ([1], [-2])
RESHAPING = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def selections(graph: ir.Graph, uses: Collection[Use], head: Use) -> tuple[str, ...]:
    """The outputs of the nodes that select positions, and of those that only mend the rank after them."""
    last = max((use.position for use in uses if use != head), default=0)
    hidden = {use.node.outputs[0] for use in uses}
    feeding = ancestry([main_output(graph)], stops=lambda value: False)
    found = []
    for position, node in enumerate(graph):
        if node.op_type in SHAPE_READERS or hidden.isdisjoint(node.inputs):
            continue
        hidden.update(node.outputs)
        if position > last and node.inputs[0] in hidden and node.outputs[0] in feeding and _selects(node):
            mending = [other for other in node.outputs[0].consumers() if is_standard(other, "Squeeze", "Unsqueeze")]
            found += [name_of(each.outputs[0]) for each in (node, *mending)]
    return tuple(found)


def _selects(node: ir.Node) -> bool:
    if is_standard(node, "Gather"):
        return [node.attributes.get_int("axis")] in TOKEN_AXES and _numbers(node.inputs[1]) in ([-1], None)
    if not is_standard(node, "Slice") or len(node.inputs) < 4:
        return False
    return _numbers(node.inputs[3]) in TOKEN_AXES and _numbers(node.inputs[1]) in ([-1], None)


def _numbers(value: ir.Value | None) -> list[int] | None:
    """None unless it is a constant in the graph's own file."""
    while value is not None and (producer := value.producer()) is not None and is_standard(producer, *RESHAPING):
        value = producer.inputs[0]
    if value is None or value.const_value is None or isinstance(value.const_value, ir.ExternalTensor):
        return None
    numbers: list[int] = value.const_value.numpy().reshape(-1).tolist()
    return numbers
