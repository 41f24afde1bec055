"""What a rewrite did with a model's activations: which nodes take them quantized, and why the others do not."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from shards.activations.config import ActivationConfig
from shards.activations.node_selection import Selection
from shards.activations.operator_table import label_of
from shards.inventory import FloatWeight
from shards.spec import Weight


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
