"""Build graphs with mobius: the families that onnxruntime-genai's builder lacks, and vision and embedding graphs."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import mobius
import onnx_ir as ir
from mobius import _builder
from mobius.integrations.ort_genai import write_ort_genai_config
from onnx_ir.passes import common as passes
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from pipeline.checkpoints.fused_experts import stacked_experts, with_fused_experts
from pipeline.checkpoints.graphs import recipe_of, set_recipe
from pipeline.checkpoints.loading import listed
from pipeline.checkpoints.orders import Workshop
from pipeline.checkpoints.tracing import Traced
from pipeline.models.source import GENAI_CONFIG
from shards.graph.onnx_graph import is_standard, name_of
from shards.recipes import Recipe

PROVIDERS = {"NvTensorRtRtx": "trt-rtx"}  # where its name differs
# transformers takes this for granted where a router has such a bias, and so does not save it.
BIASED_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


def build_decoder(shop: Workshop) -> ir.Model | None:
    """None if mobius does not know the family. It would take it for a like one."""
    if shop.model.config.model_type not in mobius.registry:
        return None
    decoder = build_graphs(shop, ["model"], shop.order.is_fp16)["model"]
    config = json.loads((shop.output / GENAI_CONFIG).read_bytes())
    config["model"]["type"] = "decoder"  # the runtime refuses a family's name that it does not know
    (shop.output / GENAI_CONFIG).write_text(json.dumps(config, indent=4))
    return decoder


def build_graphs(shop: Workshop, wanted: Collection[str], is_fp16: bool) -> dict[str, ir.Model]:
    """The `wanted` graphs, by mobius's names for them."""
    model, tensors, folder = shop.model, shop.order.tensors, shop.folder
    provider = PROVIDERS.get(shop.order.provider, shop.order.provider)
    if any(name.endswith("e_score_correction_bias") for name in tensors):
        settings = json.loads((folder / "config.json").read_bytes())
        (folder / "config.json").write_text(json.dumps(BIASED_ROUTING | settings))
    with with_fused_experts(), patch.object(_builder, "build_from_module", wraps=_builder.build_from_module) as built:
        package = mobius.build(
            str(folder), dtype="f16" if is_fp16 else "f32", load_weights=False, execution_provider=provider
        )
    if not package.keys() >= set(wanted):
        raise NotImplementedError(f"it makes the graphs {listed(package)}")
    graphs = {name: package[name] for name in wanted}
    empty = [
        value for graph in graphs.values() for value in graph.graph.initializers.values() if value.const_value is None
    ]
    for weights in _named_weights(built.call_args.args[0], model, tensors):
        for value in empty:
            if (
                (recipe := weights.get(name_of(value)))
                and value.dtype
                and list(recipe.shape) == list(value.shape or ())
            ):
                set_recipe(value, recipe, value.dtype)
        if not (empty := [value for value in empty if value.const_value is None]):
            break
    else:
        raise NotImplementedError(f"no tensor fits its {listed([*map(name_of, empty)])}")
    context = model.config.get_text_config().max_position_embeddings
    write_ort_genai_config(package, str(shop.output), ep=provider, context_length=context)
    for graph in graphs.values():
        _tidy(graph)
    return graphs


def _named_weights(module: Any, model: Any, tensors: Mapping[str, Recipe]) -> Iterator[dict[str, Recipe]]:
    """mobius expects some families' tensors as they are saved, and others as transformers holds them or once did."""
    saved = {name: Traced(tensor) for name, tensor in tensors.items()}
    held = {name: tensor for name, tensor in model.state_dict().items() if isinstance(tensor, Traced)}
    older = {name.replace("vision_tower.", "vision_tower.vision_model."): tensor for name, tensor in saved.items()}
    for given in (saved, held, older):
        with suppress(KeyError):
            renamed = module.preprocess_weights(dict(given))
            weights = {name: tensor.recipe for name, tensor in renamed.items() if isinstance(tensor, Traced)}
            yield weights | stacked_experts(weights)


def _tidy(model: ir.Model) -> None:
    """Store a tied weight once and others as they are multiplied, and leave the runtime's own operators to it."""
    graph, first = model.graph, dict[str, ir.Value]()
    graph.name = "main_graph"  # it was the folder's
    for value in [value for value in graph.initializers.values() if recipe_of(value)]:
        if (same := first.setdefault(str(recipe_of(value)), value)) is not value:
            value.replace_all_uses_with(same)
    for node in [node for node in graph if is_standard(node, "Concat", "Transpose")]:
        parts = [recipe for value in node.inputs if value and len(value.uses()) == 1 and (recipe := recipe_of(value))]
        if len(parts) == len(node.inputs) and (source := node.inputs[0]) and source.dtype:
            if node.op_type == "Concat":
                recipe = Recipe.joined(parts, node.attributes.get_int("axis", 0) % len(parts[0].shape))
            else:
                recipe = parts[0].permuted(node.attributes.get_ints("perm") or range(len(parts[0].shape))[::-1])
            graph.initializers.pop(name_of(source))
            folded = ir.val(name_of(source), source.dtype, recipe.shape)
            set_recipe(folded, recipe, source.dtype)
            graph.register_initializer(folded)
            node.outputs[0].replace_all_uses_with(folded)
            graph.remove(node, safe=True)
    native = {(schema.domain, schema.name) for schema in get_all_operator_schema()}
    for key in [key for key in model.functions if key[:2] in native]:
        del model.functions[key]
    passes.RemoveUnusedNodesPass()(model)
    passes.ClearMetadataAndDocStringPass()(model)
