"""Where the graph proves that dividing an activation by a vector can be folded into its producer."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from shards.graph.onnx_graph import SHAPE_READERS, before_identities, is_fed, is_standard

# The inputs that a norm's first output is linear in, channel by channel.
NORM_VECTORS = {
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1,),
    "SkipLayerNormalization": (2, 3),
    "SkipSimplifiedLayerNormalization": (2,),
}


def only_feeds(value: ir.Value, nodes: Collection[ir.Node]) -> bool:
    """Whether `value` may change without anything but `nodes` noticing, each of which reads it once."""
    readers = [node for node, _ in value.uses() if node.op_type not in SHAPE_READERS]
    return not value.is_graph_output() and len(readers) == len(nodes) and set(readers) == set(nodes)


def vector_inputs(activation: ir.Value, channels: int) -> dict[int, ir.Value]:
    """The constant inputs of the activation's producer, by position, whose division divides the activation."""
    producer = activation.producer()
    if producer is None or activation.index() != 0:
        return {}
    constants = {index: _channel_vector(value, channels) for index, value in enumerate(producer.inputs) if value}
    if is_standard(producer, "Mul"):
        return next(({index: vector} for index, vector in constants.items() if vector), {})
    needed = {index: constants[index] for index in NORM_VECTORS.get(producer.op_type, ()) if index in constants}
    vectors = {index: vector for index, vector in needed.items() if vector}
    return vectors if len(vectors) == len(needed) else {}


def producing_weight(activation: ir.Value, weight_behind: Mapping[ir.Value, str]) -> str | None:
    """The weight whose columns scale the activation, as an up projection's do through the gating Mul."""
    producer = activation.producer()
    if activation in weight_behind:
        return weight_behind[activation]
    if producer is None or not is_standard(producer, "Mul"):
        return None
    factors = (value for value in producer.inputs if value is not None and value in weight_behind)
    return next((weight_behind[factor] for factor in factors if only_feeds(factor, [producer])), None)


def _channel_vector(value: ir.Value | None, channels: int) -> ir.Value | None:
    value = before_identities(value)
    if value is None or value.const_value is None or is_fed(value):
        return None
    tensor = value.const_value
    return value if tensor.size == channels and tensor.shape.numpy()[-1:] == (channels,) else None
