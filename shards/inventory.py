"""Find a graph's weights from its structure, and decide which are quantized."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from algorithms.grid import Grid
from shards import nbits
from shards.errors import InputError
from shards.graph import SHAPE_READERS, ancestry, is_standard, name_of, stored, swaps_axes
from shards.interface import main_output, token_input
from shards.spec import Weight

WEIGHT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
QUANTIZED_OPERATORS = {
    "ConvInteger", "DequantizeLinear", "DynamicQuantizeMatMul", "GatherBlockQuantized", "MatMulBnb4", "MatMulFpQ4",
    "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits", "QAttention", "QGemm", "QLinearConv", "QLinearMatMul",
    "QMoE",
}  # fmt: skip


@dataclass(frozen=True)
class Precision:
    bits: int
    head_bits: int | None  # of the output head and the token table; None keeps them float
    block_size: int
    symmetric: bool


@dataclass(frozen=True)
class Use:
    """A node that multiplies `activation` by a constant matrix or, with no activation, looks up tokens in it."""

    node: ir.Node
    matrix: ir.Value
    transposed: bool
    activation: ir.Value | None

    @property
    def shape(self) -> tuple[int, int]:
        """`(K, N)`. A table's N is its vocabulary."""
        assert self.matrix.const_value is not None
        rows, columns = self.matrix.const_value.shape.numpy()
        return (columns, rows) if self.transposed else (rows, columns)


@dataclass(frozen=True)
class Skipped:
    name: str
    shape: tuple[int, ...]
    bytes: int
    reason: str


@dataclass
class Inventory:
    uses: list[Use]  # in graph order, whether or not their matrix is quantized
    head: Use | None
    vocabulary: int | None
    weights: dict[str, Weight] = field(default_factory=dict)
    data_free: set[str] = field(default_factory=set)  # the head, tables, and weights that several activations share
    skipped: list[Skipped] = field(default_factory=list)


def take_inventory(graph: ir.Graph, precision: Precision) -> Inventory:
    found = sorted({node.op_type for node in graph.all_nodes()} & QUANTIZED_OPERATORS)
    if found:
        raise InputError(f"The model is already quantized (it has {', '.join(found)} nodes). Pass its float original.")
    tokens = token_input(graph)
    floats = [
        (value, tensor)
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None and tensor.dtype.is_floating_point() and tensor.size > 1
    ]
    readings = {value: list(_readings(value, tensor, tokens)) for value, tensor in floats}
    position = {node: index for index, node in enumerate(graph)}
    uses = [use for found_uses in readings.values() for use in found_uses if isinstance(use, Use)]
    uses.sort(key=lambda use: position[use.node])
    vocabulary = min((use.shape[1] for use in uses if use.activation is None), default=None)
    inventory = Inventory(uses, _head(graph, uses, vocabulary), vocabulary)
    for value, tensor in floats:
        reason = _admit(inventory, value, readings[value], precision)
        if reason:
            inventory.skipped.append(Skipped(name_of(value), tuple(tensor.shape.numpy()), tensor.nbytes, reason))
    return inventory


def _admit(inventory: Inventory, matrix: ir.Value, readings: list[Use | str], precision: Precision) -> str | None:
    """Enter `matrix` as a weight to quantize, or return the reason why it stays float."""
    uses = [reading for reading in readings if isinstance(reading, Use)]
    obstacles = [reading for reading in readings if isinstance(reading, str)]
    if obstacles or not uses:
        return obstacles[0] if obstacles else "no node uses its values"
    if len({use.transposed for use in uses}) > 1:
        return "it is used both as stored and transposed"
    outer = any(use.activation is None or use == inventory.head for use in uses)
    bits = precision.head_bits if outer else precision.bits
    if bits is None:
        return "--head-bits float keeps the output head and the token table"
    tensor = stored(matrix)
    weight = Weight(tensor, uses[0].transposed, Grid(bits, precision.block_size, precision.symmetric, tensor.dtype))
    if nbits.size(weight) >= tensor.nbytes:
        return "it is so thin that blocks would make it larger"
    inventory.weights[weight.name] = weight
    if outer or len({use.activation for use in uses}) > 1:
        inventory.data_free.add(weight.name)
    return None


def _readings(constant: ir.Value, tensor: ir.TensorProtocol, tokens: ir.Value | None) -> Iterator[Use | str]:
    """Each reading of a constant, seen through Transpose and Identity: a `Use`, or why it needs the float values."""
    if len(tensor.shape) != 2:
        yield "it is a vector, such as a norm's weight or a bias" if len(tensor.shape) < 2 else "it is not a 2-D matrix"
        return
    if tensor.dtype not in WEIGHT_TYPES:
        yield f"MatMulNBits does not take {tensor.dtype.name}"
        return
    pending = [(constant, False)]
    while pending:
        value, flipped = pending.pop()
        if value.is_graph_output():
            yield "it is an output of the graph"
        for node, index in value.uses():
            if node.graph is not constant.graph:
                yield "it is used inside a subgraph"
            elif is_standard(node, "Identity") or swaps_axes(node):
                pending.append((node.outputs[0], flipped != swaps_axes(node)))
            elif index == 1 and _is_product(node):
                yield Use(node, constant, flipped != bool(node.attributes.get_int("transB")), node.inputs[0])
            elif index == 0 and _is_token_lookup(node, tokens):
                yield Use(node, constant, not flipped, None)
            else:
                yield f"it is input {index} of {node.op_type}, not a matrix that multiplies an activation"


def _is_product(node: ir.Node) -> bool:
    attributes = node.attributes
    plain = (
        not attributes.get_int("transA") and attributes.get_float("alpha", 1) == attributes.get_float("beta", 1) == 1
    )
    left = node.inputs[0]
    return is_standard(node, "MatMul", "Gemm") and plain and left is not None and not left.is_initializer()


def _is_token_lookup(node: ir.Node, tokens: ir.Value | None) -> bool:
    if not is_standard(node, "Gather") or node.attributes.get_int("axis") or node.inputs[1] is None:
        return False

    def is_shape(value: ir.Value) -> bool:
        producer = value.producer()
        return producer is not None and producer.op_type in SHAPE_READERS

    return tokens in ancestry([node.inputs[1]], stops=is_shape)


def _head(graph: ir.Graph, uses: list[Use], vocabulary: int | None) -> Use | None:
    """The last product before the main output, if it has a column for every token."""
    if vocabulary is None:
        return None
    products = {use.node.outputs[0]: use for use in uses if use.activation is not None}
    nearest = ancestry([main_output(graph)], stops=products.__contains__)
    last = [use for output, use in products.items() if output in nearest]
    return last[-1] if last and last[-1].shape[1] >= vocabulary else None
