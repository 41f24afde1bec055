"""What the rewrite of activations knows from calibration, and which nodes that keeps in float."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from algorithms.statistics.ranges import Range
from shards.activations.config import ActivationConfig
from shards.activations.node_selection import Selection
from shards.activations.operator_table import OPERATORS, bias_of, has_role, label_of, names_of, operands_of
from shards.graph.onnx_graph import constant_behind, name_of, reference_to
from shards.spec import SolveLog, Weight, result_key
from shards.stitching import Origins
from shards.tensors import TensorRef
from shards.weights.overrides import Override

LARGEST_BIAS = 2**30  # half of int32, which leaves room for the sums
NO_RANGE = "calibration found no finite range for its values"


@dataclass(frozen=True)
class Calibrated:
    """The solved shards. `floats` names nodes, or their weights, that are to stay float after all."""

    solve_log: SolveLog
    tensors: Mapping[str, TensorRef]
    origins: Origins
    floats: Collection[str] = ()


@dataclass
class RangeLookup:
    """With nothing `calibrated` yet, every range and scale is a stand-in: the graph then only shows its size."""

    config: ActivationConfig
    overrides: tuple[Override, ...]
    weights: Mapping[ir.Node, Weight]
    calibrated: Calibrated | None = None
    prefix: str = ""  # of this graph's nodes, in `floats`
    _scales: dict[str, np.ndarray] = field(default_factory=dict)

    def span(self, value: ir.Value, weight: Weight | None = None) -> Range | None:
        """A cached branch is never calibrated, so a product there has the range that its `weight` saw in the other."""
        if self.config.is_dynamic:
            return None
        if self.calibrated is None:
            return 0, 1
        ranges = self.calibrated.solve_log.ranges
        if weight and (self.config.smooths or name_of(value) not in ranges):
            found = ranges.get(weight.ends[0])
        else:
            found = ranges.get(name_of(value))
        return (found[0], found[1]) if found else None

    def constant(self, value: ir.Value) -> np.ndarray:
        tensor = constant_behind(value)
        assert tensor is not None
        if self.calibrated is None:
            return np.zeros(tensor.shape.numpy(), np.float32)
        return self.calibrated.origins.source.array(reference_to(tensor, name_of(value))).astype(np.float32)

    def scales(self, weight: Weight) -> np.ndarray:
        assert weight.linear is not None
        shape = (weight.n,) if weight.linear.per_channel else ()
        if self.calibrated is None:
            return np.ones(shape, np.float32)
        if weight.name not in self._scales:
            content = self.calibrated.origins.solutions.checked(
                self.calibrated.tensors[result_key("scales", weight.label)]
            )
            self._scales[weight.name] = content.view(np.float32).reshape(shape)
        return self._scales[weight.name]

    def is_vector(self, bias: ir.Value | None, weight: Weight) -> bool:
        return (tensor := constant_behind(bias)) is not None and tensor.shape.numpy() == (weight.n,)

    def holds_bias(self, bias: ir.Value, weight: Weight, step: np.ndarray | None) -> bool:
        """Whether int32 can, where the activation's scale is `step`."""
        return bool((np.abs(self.constant(bias)) <= LARGEST_BIAS * self.scales(weight) * step).all())

    def obstacle(self, selection: Selection, node: ir.Node) -> str | None:
        weight, names = self.weights.get(node), names_of(node)
        if not weight and any(entry.stays_float and entry.matches(names) for entry in self.overrides):
            return "--override keeps it in float"
        known_as = self.prefix + label_of(node), weight and weight.name
        if self.calibrated and any(name in self.calibrated.floats for name in known_as):
            return "tuning returned it to float"
        if has_role(node, "moves") or has_role(node, "bounds") or self.config.is_dynamic:
            return None
        if self.calibrated and weight and (reason := self.calibrated.solve_log.weight_only.get(weight.name)):
            return reason
        spans = [self.span(value, weight) for value in selection.activations_of(node)]
        if selection.must_give_codes(node) and not OPERATORS[node.op_type].fixed_range:
            spans.append(self.span(selection.result_of(node)))
        if None in spans:
            return NO_RANGE
        if not weight:
            constants = [self.constant(value) for value in operands_of(node) if constant_behind(value) is not None]
            return None if all(np.isfinite(array).all() for array in constants) else "its constant is not finite"
        return self._bias_obstacle(node, weight, spans[0])

    def _bias_obstacle(self, node: ir.Node, weight: Weight, span: Range | None) -> str | None:
        bias = bias_of(node)
        if bias is None or span is None or self.config.is_fp8 or node.op_type == "Attention":
            return None
        if not self.is_vector(bias, weight):
            return "its bias is not a constant" if weight.kernel else None
        return None if self.holds_bias(bias, weight, self.config.grid.fit(*span)[0]) else "its bias does not fit int32"
