"""How a graph reads each of its float constants."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from shards.graph.onnx_graph import SHAPE_READERS, ancestry, is_fed, is_standard, name_of, swaps_axes
from shards.inputs.detect import token_inputs

WEIGHT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
EXPERT_MATRICES = (2, 4, 6)  # MoE's inputs
EXPERT_DOWN = 4
# What these make of token ids is no longer ids. RoBERTa counts its positions so.
COUNTING = ("CumSum", "Equal", "Greater", "Less")
ADDERS = ("Add", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization")


@dataclass(frozen=True)
class Use:
    """A node that multiplies `activation` by a constant matrix or, with no activation, looks up tokens in it."""

    node: ir.Node
    position: int
    matrix: ir.Value
    transposed: bool
    activation: ir.Value | None
    dtype: ir.DataType  # in which the node gets the matrix, after any Cast

    @property
    def shape(self) -> tuple[int, int]:
        """`(K, N)`. A table's N is its vocabulary, and experts' columns are counted end to end."""
        assert self.matrix.const_value is not None
        *outer, columns = self.matrix.const_value.shape.numpy()
        if self.node.op_type == "Conv":
            return math.prod(outer[1:]) * columns, outer[0]
        return (columns, math.prod(outer)) if self.transposed else (math.prod(outer), columns)

    @property
    def sees_activation(self) -> bool:
        """False for experts' down projections, whose input never leaves the operator."""
        inside = self.node.op_type == "MoE" and self.node.inputs[EXPERT_DOWN] is self.matrix
        return self.activation is not None and not inside


Readings = list[Use | str]  # a string says why a reader needs the float values


# Operators besides MatMul and Gemm whose second input is a weight, by domain and type. Each has a function that takes
# the node, the weight and whether it arrives transposed, and says why it must stay float, if it must.
OtherProducts = Mapping[tuple[str, str], Callable[[ir.Node, ir.TensorProtocol, bool], str | None]]


def read_constants(graph: ir.Graph, in_branches: bool, others: OtherProducts) -> dict[str, Readings]:
    tokens = set(token_inputs(graph))
    positions = {node: index for index, node in enumerate(graph.all_nodes() if in_branches else graph)}
    return {
        name_of(value): list(_readings(value, tensor, tokens, positions, others))
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None and tensor.dtype.is_floating_point() and tensor.size > 1
    }


def uses_in(readings: Readings) -> list[Use]:
    return [reading for reading in readings if isinstance(reading, Use)]


def has_one_activation(uses: Iterable[Use]) -> bool:
    """Whether all the products with a matrix take one value, which calibration can see."""
    products = [use for use in uses if use.activation is not None]
    return len({use.activation for use in products}) == 1 and products[0].sees_activation


def by_activation(uses: Iterable[Use]) -> dict[ir.Value | None, list[Use]]:
    groups = defaultdict(list)
    for use in uses:
        groups[use.activation].append(use)
    return groups


def stream_of(use: Use) -> ir.Value | None:
    """The value that a product is added to, after any bias or reshaping: in a transformer, the residual stream."""
    value = use.node.outputs[0]
    while len(readers := [node for node in value.consumers() if node.op_type not in SHAPE_READERS]) == 1:
        node = readers[0]
        other = next((operand for operand in node.inputs[:2] if operand is not value), None)
        if node.op_type in ADDERS and other is not None and not other.is_initializer():
            return other
        if not is_standard(node, "Add", "Cast", "Identity", "Reshape"):
            break
        value = node.outputs[0]
    return None


def _readings(
    constant: ir.Value,
    tensor: ir.TensorProtocol,
    tokens: set[ir.Value],
    positions: dict[ir.Node, int],
    others: OtherProducts,
) -> Iterator[Use | str]:
    """Each reading of a constant, seen through Transpose, Identity and Cast."""
    rank = len(tensor.shape)
    if is_fed(constant):
        yield "it is the default of an input, such as a LoRA adapter's, that can still be fed"
        return
    if rank < 2:
        yield "it is a vector, such as a norm's weight or a bias"
        return
    if tensor.dtype not in WEIGHT_TYPES:
        yield f"the quantized operators do not take {tensor.dtype.name}"
        return
    pending = [(constant, False, tensor.dtype)]
    while pending:
        value, flipped, dtype = pending.pop()
        if value.is_graph_output():
            yield "it is an output of the graph"
        for node, index in value.uses():
            if node not in positions:
                yield "it is used inside a loop or a branch that depends on the data"
            elif rank == 3 and node.op_type == "MoE" and index in EXPERT_MATRICES:
                yield Use(node, positions[node], constant, True, node.inputs[0], dtype)
            elif index == 1 and (obstacle := others.get((node.domain, node.op_type))):
                use = Use(node, positions[node], constant, rank > 2, node.inputs[0], dtype)
                yield obstacle(node, tensor, flipped) or use
            elif rank > 2 and not (others and is_standard(node, "Identity")):
                yield "it is neither a 2-D matrix nor the experts of an MoE node"
            elif is_standard(node, "Identity") or swaps_axes(node):
                pending.append((node.outputs[0], flipped != swaps_axes(node), dtype))
            elif is_standard(node, "Cast") and (target := node.attributes.get_int("to")) in WEIGHT_TYPES:
                pending.append((node.outputs[0], flipped, ir.DataType(target)))
            elif index == 1 and _is_product(node):
                transposed = flipped != bool(node.attributes.get_int("transB"))
                yield Use(node, positions[node], constant, transposed, node.inputs[0], dtype)
            elif index == 0 and _is_token_lookup(node, tokens):
                yield Use(node, positions[node], constant, not flipped, None, dtype)
            else:
                yield f"it is input {index} of {node.op_type}, not a matrix that multiplies an activation"


def _is_product(node: ir.Node) -> bool:
    attributes = node.attributes
    plain = (
        not attributes.get_int("transA") and attributes.get_float("alpha", 1) == attributes.get_float("beta", 1) == 1
    )
    left = node.inputs[0]
    return is_standard(node, "MatMul", "Gemm") and plain and left is not None and not left.is_initializer()


def _is_token_lookup(node: ir.Node, tokens: set[ir.Value]) -> bool:
    return _looks_up_by(node, tokens, but_not_through=(*SHAPE_READERS, *COUNTING))


def counted_tables(graph: ir.Graph) -> list[ir.Value]:
    """The position tables whose rows are found by counting the tokens that are not padding, as RoBERTa's are."""
    tokens, tables = set(token_inputs(graph)), []
    for table in graph.initializers.values():
        lookups = (node for node, index in table.uses() if index == 0)
        if any(_looks_up_by(node, tokens, SHAPE_READERS) and not _is_token_lookup(node, tokens) for node in lookups):
            tables.append(table)
    return tables


def _looks_up_by(node: ir.Node, tokens: set[ir.Value], but_not_through: Collection[str]) -> bool:
    if not is_standard(node, "Gather") or node.attributes.get_int("axis") or node.inputs[1] is None:
        return False

    def stops(value: ir.Value) -> bool:
        producer = value.producer()
        return producer is not None and producer.op_type in but_not_through

    return bool(tokens & ancestry([node.inputs[1]], stops))
