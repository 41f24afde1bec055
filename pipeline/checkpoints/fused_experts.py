"""mobius runs every expert on every token. This layer of ours takes its place, and uses the runtime's MoE operator."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
from mobius.components import MoELayer
from onnxscript import nn

from shards.recipes import Recipe

EXPERT_WEIGHT = re.compile(r"(.*)\.experts\.([0-9]+)\.(gate|up|down)_proj\.weight")
NEVER = -1e4  # a logit that no softmax notices, and that fp16 holds
FORM = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.0, "activation_beta": 0.0}


def with_fused_experts() -> AbstractContextManager[Any]:
    build_each, run_each = MoELayer.__init__, MoELayer.forward

    def build(self: Any, config: Any, gate: Any = None) -> None:
        self.is_fused = config.hidden_act in ("silu", "swish") and not config.mlp_bias
        if not self.is_fused:
            return build_each(self, config, gate)
        experts, inner = config.num_local_experts, config.moe_intermediate_size or config.intermediate_size
        # With no experts and no gate of its own, it would make a gate for none.
        build_each(self, config if gate is None else dataclasses.replace(config, num_local_experts=0), gate)
        self.experts, self.num_experts = nn.ModuleList([]), experts
        self.gate_up_proj = nn.Parameter([experts, 2 * inner, config.hidden_size])
        self.down_proj = nn.Parameter([experts, config.hidden_size, inner])
        return None

    def run(self: Any, op: Any, hidden_states: ir.Value) -> Any:
        return _mix(self, op, hidden_states) if self.is_fused else run_each(self, op, hidden_states)

    return patch.multiple(MoELayer, __init__=build, forward=run)


def _mix(layer: Any, op: Any, hidden_states: ir.Value) -> Any:
    """The operator's softmax of the shares' logarithms is the shares over their sum, so any gate can route it."""
    shares, chosen = layer.gate(op, hidden_states)
    shares, chosen = (op.Reshape(value, [-1, layer.top_k]) for value in (shares, chosen))
    size = op.Concat(op.Shape(shares, end=1), op.Constant(value_ints=[layer.num_experts]), axis=0)
    never = op.CastLike(NEVER, shares)
    logits = op.ScatterElements(
        op.Expand(never, size), chosen, op.Max(op.Log(shares), op.CastLike(NEVER / 2, shares)), axis=1
    )
    mixed = op.MoE(
        hidden_states, op.CastLike(logits, hidden_states), layer.gate_up_proj, None, layer.down_proj,
        k=layer.top_k, normalize_routing_weights=1, **FORM, _domain="com.microsoft",
    )  # fmt: skip
    mixed.type, mixed.shape = hidden_states.type, hidden_states.shape
    by_token = op.Concat(op.Shape(hidden_states, end=-1), op.Constant(value_ints=[1]), axis=0)
    return op.Mul(mixed, op.CastLike(op.Reshape(op.ReduceSum(shares, [1]), by_token), hidden_states))


def stacked_experts(weights: Mapping[str, Recipe]) -> dict[str, Recipe]:
    """The weights of each such layer, from those of its experts. A gate's rows alternate with its up projection's."""
    layers = defaultdict[str, dict[str, dict[int, Recipe]]](lambda: defaultdict(dict))
    for name, recipe in weights.items():
        if found := EXPERT_WEIGHT.fullmatch(name):
            layers[found[1]][found[3]][int(found[2])] = recipe
    stacked = {}
    for layer, parts in layers.items():
        if len(parts) == 3:
            gate, up, down = ([recipe for _, recipe in sorted(parts[kind].items())] for kind in ("gate", "up", "down"))
            inner, hidden = gate[0].shape
            halves = [Recipe.joined([part.reshaped((1, inner, 1, hidden)) for part in half], 0) for half in (gate, up)]
            stacked[f"{layer}.gate_up_proj"] = Recipe.joined(halves, 2).reshaped((len(gate), 2 * inner, hidden))
            stacked[f"{layer}.down_proj"] = Recipe.stacked(down, 0)
    return stacked
