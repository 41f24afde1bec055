"""The rewrite of a method that quantizes activations, over all of a model's graphs."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from shards.activations.calibrated import Calibrated, RangeLookup
from shards.activations.config import ALL, Scheme
from shards.activations.integer_nodes import IntegerRewriter
from shards.activations.node_selection import Selection
from shards.activations.operator_table import QUANTIZABLE, label_of
from shards.errors import InputError
from shards.graph.editor import Editor
from shards.graph.onnx_graph import name_of
from shards.graph.weight_uses import Use
from shards.inventory import Inventory, Skipped
from shards.spec import Weight
from shards.weights.overrides import Override


@dataclass
class Outcome:
    """Nodes are known by their names or, if they have none, by their outputs'."""

    quantized: dict[str, str] = field(default_factory=dict)  # each node's operator
    floats: dict[str, tuple[str, str]] = field(default_factory=dict)  # each node's operator, and the reason
    integer_weights: set[str] = field(default_factory=set)  # that multiply a quantized activation
    reasons: dict[str, str] = field(default_factory=dict)  # why each of the others does not
    float_weights: set[str] = field(default_factory=set)  # that were solved, and are not used
    share: float = 0  # of the weights, the head aside, that multiply a quantized activation

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(self.quantized.values()))


@dataclass
class ActivationRewriter:
    scheme: Scheme
    inventory: Inventory
    overrides: tuple[Override, ...]
    float_type: ir.DataType
    calibrated: Calibrated | None
    outcome: Outcome = field(default_factory=Outcome)

    def ranged(self, view: ir.Graph) -> dict[str, ir.Node]:
        """The values of `view` whose histograms are wanted, each with the first node that needs it."""
        if not self.scheme.is_static:
            return {}
        weights = self._weights([use for use in self.inventory.uses if use.activation is not None])
        selection = Selection(view, self.scheme, weights, RangeLookup(self.scheme, self.overrides, weights).obstacle)
        return {name_of(value): node for node, value in reversed(list(selection.ranged()))}

    def rewrite(self, model: ir.Model, editor: Editor, prefix: str = "") -> None:
        """Change `model` in place. `prefix` keeps its nodes' names apart from another graph's."""
        own = set(model.graph.all_nodes())
        uses = [use for group in self.inventory.to_rewrite.values() for use in group if use.node in own]
        products = self._weights([use for use in uses if use.activation is not None])
        lookups = self._weights([use for use in uses if use.activation is None])
        measures = RangeLookup(self.scheme, self.overrides, products, self.calibrated, prefix)
        selection = Selection(model.graph, self.scheme, products, measures.obstacle)
        self._record(selection, products, lookups, prefix)
        IntegerRewriter(model, editor, selection, measures, lookups, self.float_type).rewrite()

    def finish(self) -> Outcome:
        """Once every graph is rewritten. The inventory gains the weights that stayed float."""
        outcome, inventory = self.outcome, self.inventory
        if outcome.float_weights == inventory.weights.keys() and not (self.calibrated and self.calibrated.floats):
            name, reason = next(iter(outcome.reasons.items()))
            raise InputError(
                f"No weight can be quantized ({name!r} stays float: {reason}). Check the settings and data."
            )
        for weight in (weight for weight in inventory.weights.values() if weight.name in outcome.float_weights):
            shape = weight.kernel or weight.tensor.shape
            inventory.skipped.append(Skipped(weight.name, shape, weight.tensor.nbytes, outcome.reasons[weight.name]))
        layers = [use for use in inventory.uses if use.activation is not None and use != inventory.head]
        sizes = [(math.prod(use.shape), use.matrix.name in outcome.integer_weights) for use in layers]
        outcome.share = sum(size for size, is_integer in sizes if is_integer) / max(1, sum(size for size, _ in sizes))
        return outcome

    def _weights(self, uses: Sequence[Use]) -> dict[ir.Node, Weight]:
        found = ((use.node, self.inventory.weights.get(name_of(use.matrix))) for use in uses)
        return {node: weight for node, weight in found if weight and weight.linear}

    def _record(
        self, selection: Selection, products: Mapping[ir.Node, Weight], lookups: Mapping[ir.Node, Weight], prefix: str
    ) -> None:
        outcome = self.outcome
        outcome.quantized |= {prefix + label_of(node): node.op_type for node in selection.chosen}
        outcome.floats |= {prefix + label_of(node): (node.op_type, why) for node, why in selection.reasons.items()}
        outcome.integer_weights |= {weight.name for node, weight in products.items() if node in selection.chosen}
        outcome.reasons |= {
            w.name: selection.reasons[node] for node, w in products.items() if node in selection.reasons
        }
        if not self.scheme.smooths:
            outcome.float_weights |= {weight.name for weight in products.values()}
            outcome.float_weights -= outcome.integer_weights | {weight.name for weight in lookups.values()}


def check_operators(scheme: Scheme) -> None:
    if (unknown := next((name for name in scheme.operators if name not in (ALL, *QUANTIZABLE)), None)) is not None:
        raise InputError(f"--operators cannot have {unknown[:60]!r}. Use {ALL}, or some of {', '.join(QUANTIZABLE)}.")
