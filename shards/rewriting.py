"""Rewrite a float graph into the quantized one. It depends on the plan alone, so it is known before any solve."""

import math
from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from shards.graph import scale_folding
from shards.graph.editor import Editor
from shards.graph.weight_uses import Use, by_activation
from shards.spec import Shard, Site, Weight
from shards.weights import quantized_nodes
from shards.weights.layout import layout

SIGNATURE = "shardquant, shard by shard"


def rewrite(
    model: ir.Model,
    uses: Mapping[str, list[Use]],
    shards: Sequence[Shard],
    accuracy_level: int,
    then: Callable[[Editor], None] | None = None,
) -> dict[str, str]:
    """Change `model` in place. Returns the result key that will fill each new initializer, by its name.

    `then` rewrites the nodes that meet quantized activations.
    """
    editor, own = Editor(model), set(model.graph.initializers)
    for site in (site for shard in shards for site in shard.sites):
        _equalize(editor, site, [use for weight in site.weights if weight.name in own for use in uses[weight.name]])
    weights = [weight for shard in shards for weight in shard.weights if weight.name in own and not weight.linear]
    parts = {weight.name: _declare(editor, weight, uses[weight.name]) for weight in weights}
    for weight in weights:
        for use in uses[weight.name]:
            if use.activation is None:
                rows = quantized_nodes.look_up(editor, weight, use.node, parts[weight.name])
                if use.dtype.numpy() != weight.float_type:  # a tied table that only the head casts
                    rows = editor.insert(use.node, "Cast", [rows], f"{weight.name}.cast", {"to": int(use.dtype)})
                editor.replace(use.node, rows)
            elif not weight.experts:
                editor.replace(
                    use.node, quantized_nodes.multiply(editor, weight, use.node, parts[weight.name], accuracy_level)
                )
            elif use.node.graph is not None:  # its first weight replaces the node
                editor.replace(use.node, quantized_nodes.mix_experts(editor, weight, use.node, parts))
    if then:
        then(editor)
    model.metadata_props["quantized_by"] = SIGNATURE
    return editor.result_keys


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
