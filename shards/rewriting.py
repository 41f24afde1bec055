"""Rewrite a float graph into the quantized one. It depends on the plan alone, so it is known before any solve."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from shards.graph import scale_folding
from shards.graph.editor import Editor
from shards.graph.onnx_graph import copy_of
from shards.graph.weight_uses import OtherProducts, Use, by_activation, read_constants, uses_in
from shards.spec import Shard, Site, Weight
from shards.weights import quantized_nodes
from shards.weights.layout import layout

SIGNATURE = "shardquant, shard by shard"


@dataclass(frozen=True)
class Draft:
    """A copy of one of a model's graphs, on its way to being quantized."""

    editor: Editor
    uses: dict[str, list[Use]]  # of each of this graph's weights, as the float graph has them

    @classmethod
    def of(cls, model: ir.Model, weights: Collection[str], others: OtherProducts) -> Draft:
        copy = copy_of(model)
        readings = read_constants(copy.graph, in_branches=True, others=others)
        return cls(Editor(copy), {name: uses_in(readings[name]) for name in weights if name in readings})


def rewrite_weights(draft: Draft, shards: Sequence[Shard], accuracy_level: int) -> None:
    """Equalize each site, and replace the nodes whose weights are in blocks."""
    editor, uses = draft.editor, draft.uses
    for site in (site for shard in shards for site in (*shard.sites, *shard.experts)):
        _equalize(editor, site, [use for weight in site.weights for use in uses.get(weight.name, ())])
    weights = [weight for shard in shards for weight in shard.weights if weight.name in uses and not weight.linear]
    parts = {weight.name: _declare(editor, weight, uses[weight.name]) for weight in weights}
    for weight in weights:
        for use in uses[weight.name]:
            if use.activation is None:
                result = quantized_nodes.look_up(editor, weight, use.node, parts[weight.name])
                if use.dtype.numpy() != weight.float_type:  # a tied table that only the head casts
                    result = editor.insert(use.node, "Cast", [result], f"{weight.name}.cast", {"to": int(use.dtype)})
            elif not weight.experts:
                result = quantized_nodes.multiply(editor, weight, use.node, parts[weight.name], accuracy_level)
            elif use.node.graph is not None:
                result = quantized_nodes.mix_experts(editor, weight, use.node, parts, accuracy_level)
            else:  # the node's first weight has replaced it
                continue
            editor.replace(use.node, result)
    editor.model.metadata_props["quantized_by"] = SIGNATURE


def _equalize(editor: Editor, site: Site, uses: list[Use]) -> None:
    if uses and site.needs_mul:
        stem = f"{site.weights[0].name}.equalizer"
        inverse = editor.solved(stem, "vector0", site.activation, site.weights[0].float_type, (site.k,))
        # Each branch of a merged decoder has an activation of its own.
        for activation, group in by_activation(sorted(uses, key=lambda use: use.position)).items():
            scaled = editor.insert(group[0].node, "Mul", [activation, inverse], f"{stem}.output")
            for use in group:
                use.node.replace_input_with(0, scaled)
    elif uses and site.vectors:
        activation = uses[0].activation
        assert activation is not None
        producer = activation.producer()
        assert producer is not None
        positions = scale_folding.vector_inputs(activation, site.k)
        for index, (position, vector) in enumerate(zip(positions, site.vectors, strict=True)):
            # A new initializer, since other nodes may share the old one.
            new = editor.solved(
                f"{vector.name}.equalized", f"vector{index}", site.activation, vector.dtype, vector.shape
            )
            old = producer.inputs[position]
            producer.replace_input_with(position, new)
            editor.drop_if_unread(old)


def _declare(editor: Editor, weight: Weight, uses: list[Use]) -> list[ir.Value]:
    parts = []
    for part, (dtype, shape) in layout(weight).items():
        if weight.experts:
            shape = (weight.experts, shape[0] // weight.experts, math.prod(shape[1:]))
        elif all(use.activation is None for use in uses):
            shape = (shape[0], math.prod(shape[1:]))
        parts.append(editor.solved(f"{weight.name}.{part}", part, weight.label, dtype, shape))
    return parts
