"""Which of a graph's weights are quantized, on what grids, and why each of the others is not."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from shards.graph.weight_uses import Use
from shards.spec import Weight


@dataclass(frozen=True)
class FloatWeight:
    name: str
    shape: tuple[int, ...]
    bytes: int
    reason: str


@dataclass(frozen=True)
class Inventory:
    uses: list[Use]  # in the graph that is run, in its order, whether or not their matrix is quantized
    head: Use | None
    vocabulary: int | None
    float_type: ir.DataType | None
    weights: dict[str, Weight]
    in_sites: set[str]  # the weights that are solved with their activation's statistics
    float_weights: list[FloatWeight]

    def at_widths(self, widths: Mapping[str, int], alone: bool) -> Inventory:
        """With each group's width set; `alone` if its other widths are not to be solved."""
        weights = dict(self.weights)
        for name, weight in self.weights.items():
            if weight.widths and weight.group:
                weights[name] = replace(weight.at(widths[weight.group]), widths=() if alone else weight.widths)
        return replace(self, weights=weights)
