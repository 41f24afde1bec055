"""The kind of method that quantizes activations too. Weights that meet none are left to the blocks of its base."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from algorithms.compute.device import Device
from algorithms.grids.balancing import Moments
from algorithms.methods.smoothquant import Channels
from algorithms.statistics.histogram import Histogram
from shards.activations import linear_weights
from shards.activations.calibrated import Calibrated, RangeLookup
from shards.activations.config import ActivationConfig
from shards.activations.integer_nodes import IntegerRewriter
from shards.activations.node_selection import Selection
from shards.activations.operator_table import fits_qattention, has_role, names_of
from shards.activations.outcome import ActivationOutcome
from shards.errors import InputError
from shards.graph.editor import CONTRIB
from shards.graph.onnx_graph import constant_behind, name_of
from shards.graph.weight_uses import OtherProducts, Use, has_one_activation
from shards.inventory import FloatWeight, Inventory
from shards.observers import Observers
from shards.passes import opsets
from shards.rewriting import Draft
from shards.spec import Shard, SolveLog, Weight
from shards.tensors import Reader
from shards.views import ENCODER
from shards.weights.quantizer import Quantizer


@dataclass(frozen=True, kw_only=True)
class ActivationQuantizer(Quantizer):
    tracks_peaks = False

    config: ActivationConfig

    def at_opset(self, model: ir.Model) -> ir.Model:
        model = opsets.at_least(model, self.config.opset)
        has_blocks = self.config.smooths or self.narrowest < 8 or self.head_bits == 4
        return super().at_opset(model) if has_blocks else model

    @property
    def other_products(self) -> OtherProducts:
        return dict.fromkeys([("", "Conv"), (CONTRIB, "Attention")], self._obstacle)

    def _obstacle(self, node: ir.Node, tensor: ir.TensorProtocol, flipped: bool) -> str | None:
        if self.config.smooths:
            return f"--method smoothquant is for MatMul and Gemm; static quantizes {node.op_type} too"
        if constant_behind(node.inputs[0]) is not None:
            return "it multiplies a constant"
        is_plain = not flipped and tensor.dtype == ir.DataType.FLOAT and self.config.is_bytes
        if node.op_type == "Attention" and not (is_plain and fits_qattention(node)):
            return "QAttention cannot express this Attention or its types"
        return None

    def operator_names(self, node: ir.Node) -> list[str]:
        return names_of(node)

    def fitted(self, weight: Weight, uses: list[Use]) -> Weight | str:
        # Smoothing needs a site, and leaves the head and the token table, which have no group, to blocks.
        cannot_smooth = self.config.smooths and not (weight.group and has_one_activation(uses))
        if weight.grid.bits != 8 or uses[0].node.op_type == "MoE" or cannot_smooth:
            if any(use.node.op_type in ("Conv", "Attention") for use in uses):
                return "the quantized Conv and Attention take only 8 bits"
            return super().fitted(weight, uses)
        if self.config.is_fp8 and any(use.activation is None for use in uses):
            return "Gather takes no FP8 table"
        if len(kernel := weight.tensor.shape) > 2:
            weight = replace(weight, kernel=kernel, tensor=replace(weight.tensor, shape=uses[0].shape[::-1]))
        return replace(weight, linear=self.config.weight_grid(weight.kernel[2:]))

    def has_site(self, weight: Weight, uses: list[Use]) -> bool:
        return self.config.smooths and weight.linear is not None

    def can_cut_at(self, value: ir.Value) -> bool:
        """The input of a Relu that is folded into a range is not in the quantized graph."""
        return not any(has_role(node, "bounds") for node in value.consumers())

    def ranged(self, view: ir.Graph, inventory: Inventory) -> dict[str, ir.Node]:
        if not self.config.is_static:
            return {}
        weights = _linear_weights_of((use for use in inventory.uses if use.activation is not None), inventory)
        selection = Selection(view, self.config, weights, RangeLookup(self.config, self.overrides, weights).obstacle)
        return {name_of(value): node for node, value in reversed(list(selection.ranged()))}

    def observers(self, shard: Shard, tokens: int, device: Device) -> Observers:
        sites = {site.activation: Channels(site.k, device) for site in shard.sites}
        histograms = {name: Histogram() for name in shard.ranged}
        return Observers(tokens, sites, histograms, {weight.ends[0]: Moments() for weight in shard.averaged})

    def solve(
        self, shard: Shard, observers: Observers, reader: Reader, device: Device, solve_log: SolveLog
    ) -> Iterator[tuple[str, np.ndarray]]:
        return linear_weights.solve(shard, self.config, observers, reader, device.threads, solve_log)

    def rewrite(
        self, drafts: Sequence[Draft], inventory: Inventory, shards: Sequence[Shard], calibrated: Calibrated | None
    ) -> ActivationOutcome:
        super().rewrite(drafts, inventory, shards, calibrated)
        config = self.config
        outcome, looked_up = ActivationOutcome(config), set[str]()
        for draft in drafts:
            prefix = "" if draft is drafts[-1] else ENCODER  # keeps an encoder's nodes apart from its decoder's
            uses = [use for group in draft.uses.values() for use in group]
            products = _linear_weights_of((use for use in uses if use.activation is not None), inventory)
            lookups = _linear_weights_of((use for use in uses if use.activation is None), inventory)
            looked_up |= {weight.name for weight in lookups.values()}
            ranges = RangeLookup(config, self.overrides, products, calibrated, prefix)
            selection = Selection(draft.editor.model.graph, config, products, ranges.obstacle)
            outcome.record(selection, products, prefix)
            IntegerRewriter(
                draft.editor, selection, ranges, lookups, inventory.float_type or ir.DataType.FLOAT
            ).rewrite()

        # A smoothed weight stays quantized beside a float activation.
        unused = () if config.smooths else outcome.reasons.keys() - outcome.integer_weights - looked_up
        for name, weight in inventory.weights.items():
            if name in unused:
                shape = weight.kernel or weight.tensor.shape
                outcome.float_weights[name] = FloatWeight(name, shape, weight.tensor.nbytes, outcome.reasons[name])
        if len(unused) == len(inventory.weights) and not (calibrated and calibrated.floats):
            name, reason = next(iter(outcome.reasons.items()))
            raise InputError(
                f"No weight can be quantized ({name!r} stays float: {reason}). Check the settings and data."
            )
        layers = [use for use in inventory.uses if use.activation is not None and use != inventory.head]
        sizes = [(math.prod(use.shape), use.matrix.name in outcome.integer_weights) for use in layers]
        outcome.share = sum(size for size, is_integer in sizes if is_integer) / max(1, sum(size for size, _ in sizes))
        return outcome


def _linear_weights_of(uses: Iterable[Use], inventory: Inventory) -> dict[ir.Node, Weight]:
    found = ((use.node, inventory.weights.get(name_of(use.matrix))) for use in uses)
    return {node: weight for node, weight in found if weight and weight.linear}
