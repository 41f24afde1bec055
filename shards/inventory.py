"""Decide which of a graph's weights are quantized, and on what grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from algorithms.grids.grid import Grid
from shards.activations.config import Scheme
from shards.activations.operator_table import names_of
from shards.errors import InputError
from shards.graph.onnx_graph import OTHER_NAMES, ancestry, name_of, node_names, stored
from shards.graph.weight_uses import EXPERT_MATRICES, Readings, Use, read_constants
from shards.inputs.detect import carried_inputs, embeddings_input, main_output
from shards.spec import Form, Weight
from shards.weights import layout
from shards.weights.overrides import Override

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
    float_zeros: bool = False
    overrides: tuple[Override, ...] = ()
    widths: tuple[int, ...] = ()  # for mixed precision to choose from
    scheme: Scheme | None = None  # if activations are quantized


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
    data_free: set[str] = field(default_factory=set)  # weights with no one visible activation, such as a token table
    skipped: list[Skipped] = field(default_factory=list)
    matched: set[Override] = field(default_factory=set)

    def choose(self, widths: Mapping[str, int], alone: bool) -> None:
        """Set each group's width; `alone` if its other widths are not to be solved."""
        for name, weight in self.weights.items():
            if weight.widths and weight.group:
                self.weights[name] = replace(weight.at(widths[weight.group]), widths=() if alone else weight.widths)


def take_inventory(view: ir.Graph, originals: Sequence[ir.Graph], precision: Precision) -> Inventory:
    """`view` is what is run of `originals`, which are what is saved; often they are one graph."""
    found = sorted({node.op_type for graph in originals for node in graph.all_nodes()} & QUANTIZED_OPERATORS)
    if found:
        raise InputError(f"The model is already quantized (it has {', '.join(found)} nodes). Pass its float original.")
    seen = read_constants(view, in_branches=False, scheme=precision.scheme)
    every = (read_constants(graph, in_branches=True, scheme=precision.scheme) for graph in originals)
    saved = {name: found for constants in every for name, found in constants.items()}
    uses = sorted((use for readings in seen.values() for use in _uses(readings)), key=lambda use: use.position)
    vocabulary = min((use.shape[1] for use in uses if use.activation is None), default=None)
    head = _head(view, uses, vocabulary)
    inventory = Inventory(uses, head, vocabulary or (head.shape[1] if head else None))
    for name, readings in seen.items():
        matrix = view.initializers[name]
        if reason := _admit(inventory, matrix, readings, saved[name], precision):
            assert matrix.const_value is not None
            inventory.skipped.append(
                Skipped(name, tuple(matrix.const_value.shape.numpy()), matrix.const_value.nbytes, reason)
            )
    if precision.scheme:
        names = [name for graph in originals for node in graph.all_nodes() for name in names_of(node)]
        inventory.matched |= {entry for entry in precision.overrides if entry.stays_float and entry.matches(names)}
    if idle := next((entry for entry in precision.overrides if entry not in inventory.matched), None):
        some = "; ".join(
            " or ".join(map(repr, [name, *node_names(uses[0].node)[-1:]]))
            for name, uses in list(inventory.to_rewrite.items())[:3]
        )
        raise InputError(
            f"--override {idle.pattern!r} matches no weight that can be quantized. A pattern must match the whole name "
            f"of a weight, its node or its module, with * for any text. Some names are {some}."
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
    products = [use for use in uses if use.activation is not None]
    if len({use.dtype for use in products}) > 1:
        return "it is multiplied in several float types"
    outer = any(use.activation is None or use == inventory.head for use in uses)
    scheme, is_experts = precision.scheme, uses[0].node.op_type == "MoE"
    # One operator holds all of an MoE node's experts, at one width.
    fellows = [v for at, v in enumerate(uses[0].node.inputs) if v and at in EXPERT_MATRICES] if is_experts else [matrix]
    names = [*map(name_of, fellows), *(name for use in uses + _uses(saved) for name in node_names(use.node))]
    names += matrix.meta.get(OTHER_NAMES, [])
    if scheme:
        names += (name for use in uses + _uses(saved) for name in names_of(use.node))
    bits, block_size = precision.head_bits if outer else precision.bits, precision.block_size
    widths, reason = () if outer else precision.widths, "--head-bits float keeps the output head and the token table"
    for entry in (entry for entry in precision.overrides if entry.matches(names)):
        inventory.matched.add(entry)
        block_size = entry.block_size or block_size
        if entry.bits or entry.stays_float:
            bits, widths, reason = entry.bits, (), "--override keeps it in float"
    if bits is None:
        return reason
    tensor, (k, n) = stored(matrix), uses[0].shape
    float_type = (products or uses)[0].dtype.numpy()
    # Only MatMulNBits takes float zero points, and not at 8 bits.
    float_zeros = precision.float_zeros and bits < 8 and not outer and len(tensor.shape) == 2
    scale_type = precision.scale_type or float_type
    grid = Grid(bits, block_size, precision.symmetric, scale_type, precision.positive_scales, float_zeros)
    probed = (products or uses)[0].node
    ends = name_of(probed.inputs[0 if products else 1] or matrix), name_of(probed.outputs[0])
    group = None if outer else names[0]
    weight = Weight(tensor, uses[0].transposed, grid, precision.form, 0, group, widths, ends, bool(products))
    weight = replace(weight, cast_to=float_type) if float_type != tensor.dtype else weight
    has_one_activation = len({use.activation for use in products}) == 1 and products[0].sees_activation
    # Smoothing needs a site, and leaves the head and the token table to blocks.
    if scheme and bits == 8 and not is_experts and not (scheme.smooths and (outer or not has_one_activation)):
        if scheme.is_fp8 and len(products) < len(uses):
            return "Gather takes no FP8 table"
        kernel = tensor.shape if len(tensor.shape) > 2 else ()
        weight = replace(weight, linear=scheme.weight_grid(kernel[2:]), kernel=kernel)
        weight = replace(weight, tensor=replace(tensor, shape=(n, k))) if kernel else weight
    elif any(use.node.op_type in ("Conv", "Attention") for use in uses):
        return "the quantized Conv and Attention take only 8 bits"
    elif is_experts:
        if not all(_fits_qmoe(use.node, block_size) for use in uses):
            return "QMoE needs constant experts shaped [experts, outputs, inputs], with inputs in whole blocks"
        weight = replace(weight, tensor=replace(tensor, shape=(n, k)), form="nbits", experts=tensor.shape[0])
    elif precision.form == "qdq" and bits == 2 and (k % 4 or n % 4):
        return "ONNX Runtime 1.32 misreads 2-bit qdq weights unless both sides are multiples of 4"
    elif layout.size(weight) >= tensor.nbytes:
        return "it is so thin that blocks would make it larger"
    inventory.weights[weight.name], inventory.to_rewrite[weight.name] = weight, _uses(saved)
    if not has_one_activation or (scheme and not (scheme.smooths and weight.linear)):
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
    products = {use.node.outputs[0]: use for use in uses if use.activation is not None}
    nearest = ancestry([main_output(graph)], stops=products.__contains__)
    if not (last := [use for output, use in products.items() if output in nearest]):
        return None
    k, n = last[-1].shape
    if vocabulary is not None:
        return last[-1] if n >= vocabulary else None
    # With embeddings as the input, there is no table to count the tokens in.
    embeddings = embeddings_input(graph)
    is_decoder = embeddings is not None and (n > k or bool(carried_inputs(graph, embeddings)))
    return last[-1] if is_decoder and main_output(graph).name == "logits" else None
