"""The kind of method that quantizes weights alone, in blocks. Other kinds extend it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from algorithms.compute.device import Device
from algorithms.methods.registry import METHODS
from algorithms.statistics.hessian import Hessian
from shards import solving
from shards.activations.calibrated import Calibrated
from shards.activations.outcome import ActivationOutcome
from shards.experts.solving import solve_experts
from shards.graph.weight_uses import EXPERT_MATRICES, OtherProducts, Use, has_one_activation
from shards.inventory import Inventory
from shards.observers import Observers
from shards.passes import opsets
from shards.rewriting import Draft, rewrite_weights
from shards.spec import Form, Shard, SolveLog, Weight
from shards.tensors import Reader
from shards.weights import layout
from shards.weights.overrides import Override


@dataclass(frozen=True, kw_only=True)
class Quantizer:
    """A method and its settings. Its functions come in the order in which a job calls them."""

    tracks_peaks = True  # in a 16-bit model, to find what could overflow

    method: str
    bits: int
    head_bits: int | None  # of the output head and the token table; None keeps them float
    widths: tuple[int, ...]  # for mixed precision to choose from
    block_size: int
    symmetric: bool
    positive_scales: bool
    float_zeros: bool
    form: Form
    accuracy_level: int
    overrides: tuple[Override, ...]

    @property
    def narrowest(self) -> int:
        return min([self.bits, *(entry.bits for entry in self.overrides if entry.bits)])

    def at_opset(self, model: ir.Model) -> ir.Model:
        """The model at an opset that has the operators which the rewrite will put in."""
        return opsets.ready_for_qdq(model, self.narrowest) if self.form == "qdq" else model

    @property
    def other_products(self) -> OtherProducts:
        return {}

    def operator_names(self, node: ir.Node) -> list[str]:
        """What an override may call a node by, whether or not it has a weight."""
        return []

    def fitted(self, weight: Weight, uses: list[Use]) -> Weight | str:
        """`weight` as its operator will take it, or the reason why that cannot."""
        k, n = uses[0].shape
        if uses[0].node.op_type == "MoE":
            if not all(_fits_qmoe(use.node, weight.grid.block_size) for use in uses):
                return "QMoE needs constant experts shaped [experts, outputs, inputs], with inputs in whole blocks"
            stacked = replace(weight.tensor, shape=(n, k))
            return replace(weight, tensor=stacked, form="nbits", experts=weight.tensor.shape[0])
        if self.form == "qdq" and weight.grid.bits == 2 and (k % 4 or n % 4):
            return "ONNX Runtime 1.32 misreads 2-bit qdq weights unless both sides are multiples of 4"
        if layout.size(weight) >= weight.tensor.nbytes:
            return "it is so thin that blocks would make it larger"
        return weight

    def has_site(self, weight: Weight, uses: list[Use]) -> bool:
        return METHODS[self.method].calibrated and has_one_activation(uses)

    @property
    def solves_experts(self) -> bool:
        return METHODS[self.method].calibrated and not METHODS[self.method].activations

    def can_cut_at(self, value: ir.Value) -> bool:
        return True

    def ranged(self, view: ir.Graph, inventory: Inventory) -> dict[str, ir.Node]:
        """The values whose histograms are wanted, each with a node of the shard that is to take it."""
        return {}

    def observers(self, shard: Shard, tokens: int, device: Device) -> Observers:
        return Observers(tokens, {site.activation: Hessian(site.k, device) for site in shard.sites})

    def solve(
        self, shard: Shard, observers: Observers, reader: Reader, device: Device, solve_log: SolveLog
    ) -> Iterator[tuple[str, np.ndarray]]:
        yield from solving.solve(shard, observers, reader, device, solve_log)
        for site in shard.experts:
            yield from solve_experts(site, observers, self.method, reader, device, solve_log)

    def rewrite(
        self, drafts: Sequence[Draft], inventory: Inventory, shards: Sequence[Shard], calibrated: Calibrated | None
    ) -> ActivationOutcome | None:
        """Change the drafts in place. Returns what became of the activations, if any are quantized."""
        for draft in drafts:
            rewrite_weights(draft, shards, self.accuracy_level)
        return None


def _fits_qmoe(node: ir.Node, block_size: int) -> bool:
    tensors = [value.const_value for index, value in enumerate(node.inputs) if value and index in EXPERT_MATRICES]
    widths = [tensor.shape.numpy()[-1] for tensor in tensors if tensor is not None]
    # An older convention declares the same bytes with their last two axes swapped.
    hidden = shape[-1] if node.inputs[0] and (shape := node.inputs[0].shape) else None
    swapped = isinstance(hidden, int) and widths[:1] != [hidden]
    return len(widths) == len(tensors) and not swapped and all(width % block_size == 0 for width in widths)
