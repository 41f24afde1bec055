"""The rewrite of a method that quantizes activations, over all of a model's graphs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from shards.activations.calibrated import Calibrated, RangeLookup
from shards.activations.config import ActivationConfig
from shards.activations.integer_nodes import IntegerRewriter
from shards.activations.node_selection import Selection
from shards.activations.operator_table import label_of
from shards.errors import InputError
from shards.graph.onnx_graph import name_of
from shards.graph.weight_uses import Use
from shards.inventory import FloatWeight, Inventory
from shards.rewriting import Draft
from shards.spec import Weight
from shards.views import ENCODER
from shards.weights.overrides import Override


@dataclass
class ActivationOutcome:
    """Nodes are known by their names or, if they have none, by their outputs'."""

    config: ActivationConfig
    quantized: dict[str, str] = field(default_factory=dict)  # each node's operator
    floats: dict[str, tuple[str, str]] = field(default_factory=dict)  # each node's operator, and the reason
    integer_weights: set[str] = field(default_factory=set)  # that multiply a quantized activation
    reasons: dict[str, str] = field(default_factory=dict)  # why each of the others does not
    float_weights: dict[str, FloatWeight] = field(default_factory=dict)  # that were solved, and are not used
    share: float = 0  # of the weights, the head aside, that multiply a quantized activation

    def record(self, selection: Selection, products: Mapping[ir.Node, Weight], prefix: str) -> None:
        self.quantized |= {prefix + label_of(node): node.op_type for node in selection.chosen}
        self.floats |= {prefix + label_of(node): (node.op_type, why) for node, why in selection.reasons.items()}
        self.integer_weights |= {weight.name for node, weight in products.items() if node in selection.chosen}
        self.reasons |= {w.name: selection.reasons[node] for node, w in products.items() if node in selection.reasons}


def rewrite_activations(
    drafts: Sequence[Draft],
    inventory: Inventory,
    config: ActivationConfig,
    overrides: tuple[Override, ...],
    calibrated: Calibrated | None,
) -> ActivationOutcome:
    outcome, looked_up = ActivationOutcome(config), set[str]()
    for draft in drafts:
        prefix = "" if draft is drafts[-1] else ENCODER  # keeps an encoder's nodes apart from its decoder's
        uses = [use for group in draft.uses.values() for use in group]
        products = linear_weights_of((use for use in uses if use.activation is not None), inventory)
        lookups = linear_weights_of((use for use in uses if use.activation is None), inventory)
        looked_up |= {weight.name for weight in lookups.values()}
        ranges = RangeLookup(config, overrides, products, calibrated, prefix)
        selection = Selection(draft.editor.model.graph, config, products, ranges.obstacle)
        outcome.record(selection, products, prefix)
        IntegerRewriter(draft.editor, selection, ranges, lookups, inventory.float_type or ir.DataType.FLOAT).rewrite()

    # A smoothed weight stays quantized beside a float activation.
    unused = () if config.smooths else outcome.reasons.keys() - outcome.integer_weights - looked_up
    for name, weight in inventory.weights.items():
        if name in unused:
            shape = weight.kernel or weight.tensor.shape
            outcome.float_weights[name] = FloatWeight(name, shape, weight.tensor.nbytes, outcome.reasons[name])
    if len(unused) == len(inventory.weights) and not (calibrated and calibrated.floats):
        name, reason = next(iter(outcome.reasons.items()))
        raise InputError(f"No weight can be quantized ({name!r} stays float: {reason}). Check the settings and data.")
    layers = [use for use in inventory.uses if use.activation is not None and use != inventory.head]
    sizes = [(math.prod(use.shape), use.matrix.name in outcome.integer_weights) for use in layers]
    outcome.share = sum(size for size, is_integer in sizes if is_integer) / max(1, sum(size for size, _ in sizes))
    return outcome


def linear_weights_of(uses: Iterable[Use], inventory: Inventory) -> dict[ir.Node, Weight]:
    found = ((use.node, inventory.weights.get(name_of(use.matrix))) for use in uses)
    return {node: weight for node, weight in found if weight and weight.linear}
