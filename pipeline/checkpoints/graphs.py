"""What both builders' graphs need: recipes as their weights, and attention as transformers and the runtime have it."""

import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.models.source import MADE_FILE
from shards.graph.editor import Editor
from shards.graph.onnx_graph import is_standard
from shards.recipes import Recipe, recipe_at
from shards.tensors import INLINE_LIMIT


def set_recipe(value: ir.Value, recipe: Recipe, dtype: ir.DataType) -> None:
    size = int(dtype.itemsize * math.prod(recipe.shape))
    location = recipe.reshaped(recipe.shape or (1,)).location
    value.const_value = ir.ExternalTensor(location, 0, size, dtype, shape=ir.Shape(recipe.shape), name=value.name or "")


def recipe_of(value: ir.Value | None) -> Recipe | None:
    tensor = value.const_value if value else None
    return recipe_at(str(tensor.location)) if isinstance(tensor, ir.ExternalTensor) else None


def recipes_in(model: ir.Model) -> Iterator[Recipe]:
    return filter(None, (recipe_of(value) for value in model.graph.initializers.values() if value.uses()))


def set_windows(model: ir.Model, text_config: Any) -> None:
    """Each builder gives some families' sliding layers the whole context, which is wrong past the window."""
    window = getattr(text_config, "sliding_window", None)
    kinds = getattr(text_config, "layer_types", None) or ["sliding_attention"] * text_config.num_hidden_layers
    kinds = [kind for kind in kinds if kind in ("sliding_attention", "full_attention")]
    nodes = [node for node in model.graph if node.op_type == "GroupQueryAttention"]
    if window and len(nodes) == len(kinds):
        for node, kind in zip(nodes, kinds, strict=True):
            size = window if kind == "sliding_attention" else -1
            node.attributes["local_window_size"] = ir.AttrInt64("local_window_size", size)


def set_attention_scales(model: ir.Model, decoder: Any) -> None:
    """mobius leaves out the factor that a stretched context puts on some families' scores."""
    scales = [module.scaling for module in decoder.modules() if isinstance(getattr(module, "scaling", None), float)]
    nodes = [node for node in model.graph if is_standard(node, "Attention")]
    for node, scale in zip(nodes, scales, strict=True) if len(nodes) == len(scales) else ():
        node.attributes["scale"] = ir.AttrFloat32("scale", scale)


def pad_value_heads(model: ir.Model) -> None:
    """onnxruntime-genai's caches have one head size, and latent attention's values are narrower than its keys."""
    editor = Editor(model)

    def resized(before: ir.Node, values: ir.Value | None, size: int, added: int) -> ir.Value:
        numbers = ([0, 0, -1, size], [0] * 7 + [added], [0, 0, -1])
        by_head, pads, flat = (editor.constant("heads", np.array(each, np.int64)) for each in numbers)
        for operator, argument in (("Reshape", by_head), ("Pad", pads), ("Reshape", flat)):
            values = editor.insert(before, operator, [values, argument], f"{before.name}.heads")
        assert values is not None
        return values

    for node in [node for node in model.graph if is_standard(node, "Attention") and len(node.outputs) == 3]:
        keys, values = (cache.shape if cache else None for cache in node.inputs[4:6])
        if (
            keys
            and values
            and isinstance(wide := keys[3], int)
            and isinstance(narrow := values[3], int)
            and narrow < wide
        ):
            node.replace_input_with(2, resized(node, node.inputs[2], narrow, wide - narrow))
            for cache in (node.inputs[5], node.outputs[2]):
                if cache and cache.shape:
                    cache.shape = ir.Shape([*cache.shape[:3], wide])
            (reader, index), node.outputs[0].shape = *node.outputs[0].uses(), None
            reader.replace_input_with(index, resized(reader, node.outputs[0], wide, narrow - wide))


def serialized(model: ir.Model, made: io.BytesIO) -> bytes:
    """The tensors that the builder made itself, such as rotary tables, go to `made`."""
    model.graph.sort()
    for graph in (model.graph, *model.graph.subgraphs()):
        for value in graph.initializers.values():
            tensor = value.const_value
            if tensor is not None and not isinstance(tensor, ir.ExternalTensor) and tensor.nbytes > INLINE_LIMIT:
                recipe = Recipe.stored(MADE_FILE, made.tell(), tensor.dtype.numpy().name, tensor.shape.numpy())
                made.write(tensor.tobytes())
                set_recipe(value, recipe, tensor.dtype)
    return ir.to_proto(model).SerializeToString()
