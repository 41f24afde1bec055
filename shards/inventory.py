"""Decide which of a graph's weights are quantized, and on what grid."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from algorithms.grid import Grid
from shards import layout
from shards.errors import InputError
from shards.graph import ancestry, name_of, stored
from shards.interface import main_output
from shards.spec import Form, Weight
from shards.uses import EXPERT_MATRICES, Readings, Use, read_constants

QUANTIZED_OPERATORS = {
    "ConvInteger", "DequantizeLinear", "DynamicQuantizeMatMul", "GatherBlockQuantized", "MatMulBnb4", "MatMulFpQ4",
    "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits", "QAttention", "QGemm", "QLinearConv", "QLinearMatMul",
    "QMoE",
}  # fmt: skip
BEFORE_ROUTING = ("Add", "Cast", "Reshape", "Sigmoid", "Softmax")
ROUTING_STEPS = 4


@dataclass(frozen=True)
class Precision:
    bits: int
    head_bits: int | None  # of the output head and the token table; None keeps them float
    block_size: int
    symmetric: bool
    form: Form = "nbits"
    scale_type: np.dtype | None = None  # if not each weight's own
    positive_scales: bool = False


@dataclass(frozen=True)
class Skipped:
    name: str
    shape: tuple[int, ...]
    bytes: int
    reason: str


@dataclass
class Inventory:
    uses: list[Use]  # in the graph that is run, in its order, whether or not their matrix is quantized
    head: Use | None
    vocabulary: int | None
    weights: dict[str, Weight] = field(default_factory=dict)
    to_rewrite: dict[str, list[Use]] = field(default_factory=dict)  # each weight's uses in the graphs that are saved
    data_free: set[str] = field(default_factory=set)  # the head, tables, and weights with no one visible activation
    skipped: list[Skipped] = field(default_factory=list)


def take_inventory(view: ir.Graph, originals: Sequence[ir.Graph], precision: Precision) -> Inventory:
    """`view` is what is run of `originals`, which are what is saved; often they are one graph."""
    found = sorted({node.op_type for graph in originals for node in graph.all_nodes()} & QUANTIZED_OPERATORS)
    if found:
        raise InputError(f"The model is already quantized (it has {', '.join(found)} nodes). Pass its float original.")
    seen = read_constants(view, in_branches=False)
    saved = {name: found for graph in originals for name, found in read_constants(graph, in_branches=True).items()}
    uses = sorted((use for readings in seen.values() for use in _uses(readings)), key=lambda use: use.position)
    vocabulary = min((use.shape[1] for use in uses if use.activation is None), default=None)
    inventory = Inventory(uses, _head(view, uses, vocabulary), vocabulary)
    for name, readings in seen.items():
        matrix = view.initializers[name]
        if reason := _admit(inventory, matrix, readings, saved[name], precision):
            assert matrix.const_value is not None
            inventory.skipped.append(
                Skipped(name, tuple(matrix.const_value.shape.numpy()), matrix.const_value.nbytes, reason)
            )
    return inventory


def _uses(readings: Readings) -> list[Use]:
    return [reading for reading in readings if isinstance(reading, Use)]


def _admit(inventory: Inventory, matrix: ir.Value, seen: Readings, saved: Readings, precision: Precision) -> str | None:
    """Enter `matrix` as a weight to quantize, or return the reason why it stays float."""
    uses = _uses(seen)
    if obstacle := next((reading for reading in seen + saved if isinstance(reading, str)), None):
        return obstacle
    if not uses:
        return "only the cached branch uses it" if saved else "no node uses its values"
    if len({use.transposed for use in uses + _uses(saved)}) > 1:
        return "it is used both as stored and transposed"
    if any(_routes(use.node.outputs[0]) for use in uses if use != inventory.head and use.activation is not None):
        return "it is a router, whose small errors would change which experts run"
    outer = any(use.activation is None or use == inventory.head for use in uses)
    bits = precision.head_bits if outer else precision.bits
    if bits is None:
        return "--head-bits float keeps the output head and the token table"
    tensor, (k, n) = stored(matrix), uses[0].shape
    grid = Grid(
        bits, precision.block_size, precision.symmetric, precision.scale_type or tensor.dtype, precision.positive_scales
    )
    weight = Weight(tensor, uses[0].transposed, grid, precision.form)
    if len(tensor.shape) == 3:
        if not all(_fits_qmoe(use.node, precision.block_size) for use in uses):
            return "QMoE needs constant experts shaped [experts, outputs, inputs], with inputs in whole blocks"
        weight = Weight(replace(tensor, shape=(n, k)), True, grid, "nbits", experts=tensor.shape[0])
    elif layout.size(weight) >= tensor.nbytes:
        return "it is so thin that blocks would make it larger"
    inventory.weights[weight.name], inventory.to_rewrite[weight.name] = weight, _uses(saved)
    if outer or len({use.activation for use in uses}) > 1 or not uses[0].sees_activation:
        inventory.data_free.add(name_of(matrix))
    return None


def _fits_qmoe(node: ir.Node, block_size: int) -> bool:
    tensors = [value.const_value for index, value in enumerate(node.inputs) if value and index in EXPERT_MATRICES]
    widths = [tensor.shape.numpy()[-1] for tensor in tensors if tensor is not None]
    # An older convention declares the same bytes with their last two axes swapped.
    hidden = shape[-1] if node.inputs[0] and (shape := node.inputs[0].shape) else None
    swapped = isinstance(hidden, int) and widths[:1] != [hidden]
    return len(widths) == len(tensors) and not swapped and all(width % block_size == 0 for width in widths)


def _routes(value: ir.Value, steps: int = ROUTING_STEPS) -> bool:
    return any(
        (node.op_type, index) in (("TopK", 0), ("MoE", 1))
        or (steps > 0 and node.op_type in BEFORE_ROUTING and _routes(node.outputs[0], steps - 1))
        for node, index in value.uses()
    )


def _head(graph: ir.Graph, uses: list[Use], vocabulary: int | None) -> Use | None:
    """The last product before the main output, if it has a column for every token."""
    if vocabulary is None:
        return None
    products = {use.node.outputs[0]: use for use in uses if use.activation is not None}
    nearest = ancestry([main_output(graph)], stops=products.__contains__)
    last = [use for output, use in products.items() if output in nearest]
    return last[-1] if last and last[-1].shape[1] >= vocabulary else None
