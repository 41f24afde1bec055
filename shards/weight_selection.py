"""Decide which of a graph's weights are quantized, and at what width."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from algorithms.grids.grid import Grid
from shards.errors import InputError
from shards.graph.onnx_graph import OTHER_NAMES, ancestry, float_type_of, name_of, node_names, stored
from shards.graph.weight_uses import EXPERT_MATRICES, Readings, Use, read_constants, uses_in
from shards.inputs.detect import carried_inputs, embeddings_input, main_output
from shards.inventory import FloatWeight, Inventory
from shards.spec import Weight
from shards.weights.overrides import Override
from shards.weights.quantizer import Quantizer

QUANTIZED_OPERATORS = {
    "ConvInteger", "DequantizeLinear", "DynamicQuantizeMatMul", "GatherBlockQuantized", "MatMulBnb4", "MatMulFpQ4",
    "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits", "QAttention", "QGemm", "QLinearConv", "QLinearMatMul",
    "QMoE",
}  # fmt: skip
BEFORE_ROUTING = ("Add", "Cast", "Reshape", "Sigmoid", "Softmax")
ROUTING_STEPS = 4


def take_inventory(
    view: ir.Graph, originals: Sequence[ir.Graph], quantizer: Quantizer, scale_type: np.dtype | None
) -> Inventory:
    """`view` is what is run of `originals`, which are what is saved; often they are one graph.

    With no `scale_type`, each weight's scales have its own float type.
    """
    nodes = [node for graph in originals for node in graph.all_nodes()]
    if found := sorted({node.op_type for node in nodes} & QUANTIZED_OPERATORS):
        raise InputError(f"The model is already quantized (it has {', '.join(found)} nodes). Pass its float original.")
    seen = read_constants(view, in_branches=False, others=quantizer.other_products)
    saved: dict[str, Readings] = {}
    for graph in originals:
        saved |= read_constants(graph, in_branches=True, others=quantizer.other_products)
    uses = sorted((use for readings in seen.values() for use in uses_in(readings)), key=lambda use: use.position)
    vocabulary = min((use.shape[1] for use in uses if use.activation is None), default=None)
    head = _head(view, uses, vocabulary)
    if head and not vocabulary:
        vocabulary = head.shape[1]
    inventory = Inventory(uses, head, vocabulary, float_type_of(view), {}, set(), [])

    operators = [name for node in nodes for name in quantizer.operator_names(node)]
    matched = {entry for entry in quantizer.overrides if entry.stays_float and entry.matches(operators)}
    for name, readings in seen.items():
        own: list[Use] = uses_in(readings)
        weight: Weight | str | None = _obstacle(readings, saved[name], head)
        if weight is None:
            names = _names(own + uses_in(saved[name]), quantizer)
            overrides = [entry for entry in quantizer.overrides if entry.matches(names)]
            matched.update(overrides)
            is_outer = any(use.activation is None or use == head for use in own)
            weight = _weight(own, None if is_outer else names[0], overrides, quantizer, scale_type)
        if isinstance(weight, str):
            tensor = view.initializers[name].const_value
            assert tensor is not None
            inventory.float_weights.append(FloatWeight(name, tuple(tensor.shape.numpy()), tensor.nbytes, weight))
            continue
        inventory.weights[name] = weight
        if quantizer.has_site(weight, own):
            inventory.in_sites.add(name)

    if idle := next((entry for entry in quantizer.overrides if entry not in matched), None):
        examples = ([name, *node_names(uses_in(saved[name])[0].node)[-1:]] for name in list(inventory.weights)[:3])
        raise InputError(
            f"--override {idle.pattern!r} matches no weight that can be quantized. A pattern must match the whole name "
            "of a weight, its node or its module, with * for any text. "
            f"Some names are {'; '.join(' or '.join(map(repr, names)) for names in examples)}."
        )
    return inventory


def _obstacle(seen: Readings, saved: Readings, head: Use | None) -> str | None:
    """Why no setting could have this matrix quantized, if that is so."""
    uses = uses_in(seen)
    if obstacle := next((reading for reading in seen + saved if isinstance(reading, str)), None):
        return obstacle
    if not uses:
        return "only the cached branch uses it" if saved else "no node uses its values"
    if len({use.transposed for use in uses + uses_in(saved)}) > 1:
        return "it is used both as stored and transposed"
    products = [use for use in uses if use.activation is not None]
    if any(_routes(use.node.outputs[0]) for use in products if use != head):
        return "it is a router, whose small errors would change which experts run"
    if len({use.dtype for use in products}) > 1:
        return "it is multiplied in several float types"
    return None


def _names(uses: list[Use], quantizer: Quantizer) -> list[str]:
    """All that a pattern may know a matrix by. The first is the name of its group."""
    node, matrix = uses[0].node, uses[0].matrix
    group = [matrix]
    if node.op_type == "MoE":  # one operator holds all of its experts, at one width
        group = [value for at, value in enumerate(node.inputs) if value and at in EXPERT_MATRICES]
    of_nodes = (name for use in uses for name in node_names(use.node) + quantizer.operator_names(use.node))
    return [*map(name_of, group), *of_nodes, *matrix.meta.get(OTHER_NAMES, [])]


def _weight(
    uses: list[Use], group: str | None, overrides: list[Override], quantizer: Quantizer, scale_type: np.dtype | None
) -> Weight | str:
    """The matrix as a weight to quantize, or the reason why it stays float. The head and the table have no `group`."""
    bits, widths = (quantizer.bits, quantizer.widths) if group else (quantizer.head_bits, ())
    block_size, reason = quantizer.block_size, "--head-bits float keeps the output head and the token table"
    for entry in overrides:
        block_size = entry.block_size or block_size
        if entry.bits or entry.stays_float:
            bits, widths, reason = entry.bits, (), "--override keeps it in float"
    if bits is None:
        return reason
    use = next((use for use in uses if use.activation is not None), uses[0])
    tensor, float_type = stored(use.matrix), use.dtype.numpy()
    # Only MatMulNBits takes float zero points, and not at 8 bits.
    float_zeros = quantizer.float_zeros and bits < 8 and bool(group) and len(tensor.shape) == 2
    grid = Grid(bits, block_size, quantizer.symmetric, scale_type or float_type, quantizer.positive_scales, float_zeros)
    ends = name_of(use.activation or use.node.inputs[1] or use.matrix), name_of(use.node.outputs[0])
    weight = Weight(
        tensor,
        use.transposed,
        grid,
        quantizer.form,
        group=group,
        widths=widths,
        ends=ends,
        multiplied=use.activation is not None,
        cast_to=float_type if float_type != tensor.dtype else None,
    )
    return quantizer.fitted(weight, uses)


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
