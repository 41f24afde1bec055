"""Build a decoder with onnxruntime-genai's builder, whose steps that load, record and save weights are replaced."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx_ir as ir
from onnxruntime_genai.models import builder

from pipeline.checkpoints.graphs import set_recipe
from pipeline.checkpoints.orders import Workshop
from pipeline.checkpoints.tracing import Traced

# A cache that is only as long as the sliding window would run in onnxruntime-genai alone.
OPTIONS = ["hf_token=false", "hf_remote=false", "exclude_mtp=true", "windowed_kv_cache=false"]


def build_decoder(shop: Workshop, takes_embeddings: bool = False) -> ir.Model | None:
    """None if the builder does not know the family."""
    name, precision = type(shop.model).__name__, "fp16" if shop.order.is_fp16 else "fp32"
    arguments = (None, str(shop.folder), str(shop.output), precision, shop.order.provider, str(shop.output / "cache"))
    flags = [*OPTIONS, f"exclude_embeds={takes_embeddings}"]
    flags += ["use_webgpu_fp32=true"] if shop.order.provider == "webgpu" else []
    # It knows some families only by their multimodal class, whose decoder is the same.
    for architecture in dict.fromkeys([name, name.replace("ForCausalLM", "ForConditionalGeneration")]):
        try:
            return _build(shop.model, architecture, arguments, flags)
        except NotImplementedError as error:
            if "model is not currently supported" not in str(error):
                raise
    return None


def _build(model: Any, architecture: str, arguments: tuple[Any, ...], flags: list[str]) -> ir.Model:
    built: list[ir.Model] = []
    make_initializer = builder.Model.make_initializer

    def record(self: Any, tensor: Any, /, name: str, **options: Any) -> None:
        if not isinstance(tensor, Traced):
            return make_initializer(self, tensor, name, **options)
        dtype = options.get("to") or ir.DataType.FLOAT
        value = self.make_value(name, dtype, ir.Shape(tensor.shape))
        set_recipe(value, tensor.recipe, dtype)
        return self.model.graph.register_initializer(value)

    options = builder.parse_extra_options(*arguments, flags)
    config = options["hf_details"]["hf_config"]
    config.architectures = [architecture]
    text_config, head = config.get_text_config(), model.get_output_embeddings()
    _fill_in_defaults(text_config, model)
    local_theta = _flatten_rotary_settings(text_config)
    find_special_tokens = builder.Model.resolve_special_token_ids

    def special_tokens(self: Any, config: Any, options: Any) -> Any:
        try:
            return find_special_tokens(self, config, options)
        except ValueError:  # nothing names an end token, and the runtime insists on one
            config.eos_token_id = self.vocab_size - 1
            return find_special_tokens(self, config, options)

    with ExitStack() as patches:
        replaced: dict[str, Any] = {
            "make_initializer": record,
            "save_model": lambda self, _: built.append(self.model),
            "has_lm_head": lambda self, module: module is head,  # it takes any layer as wide as the vocabulary for one
            "resolve_special_token_ids": special_tokens,
        }
        patches.enter_context(patch.multiple(builder.Model, **replaced))
        for kind in _with_subclasses(builder.Model):
            patches.enter_context(patch.object(kind, "load_weights", lambda self, _: model))
        builder.create_model(*arguments, **options)
    if local_theta:
        _set_local_tables(built[0], local_theta)
    return built[0]


def _with_subclasses(kind: Any) -> Iterator[Any]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


def _fill_in_defaults(config: Any, model: Any) -> None:
    """transformers has a default split of a head among the three axes of positions, and the builder has none."""
    sections = (module.mrope_section for module in model.get_decoder().modules() if hasattr(module, "mrope_section"))
    if section := next(sections, None):
        config.rope_parameters = {"mrope_section": list(section)} | config.rope_parameters


def _flatten_rotary_settings(config: Any) -> float | None:
    """transformers keeps them by the kind of layer, and the builder does not. Returns the local layers' base."""
    by_kind = getattr(config, "rope_parameters", None) or {}
    if "sliding_attention" not in by_kind or "partial_rotary_factor" in by_kind["full_attention"]:
        return None
    config.rope_parameters = copy.deepcopy(by_kind["full_attention"])
    config.rope_local_base_freq = by_kind["sliding_attention"]["rope_theta"]
    return float(config.rope_local_base_freq)


def _set_local_tables(model: ir.Model, theta: float) -> None:
    """The builder stretches the local layers' positions as it does the global ones'."""
    for name, function in (("cos_cache_local", np.cos), ("sin_cache_local", np.sin)):
        if (value := model.graph.initializers.get(name)) and (table := value.const_value) is not None:
            positions, pairs = table.shape.numpy()
            angles = np.outer(np.arange(positions), theta ** -(np.arange(pairs) / pairs))
            value.const_value = ir.tensor(function(angles).astype(table.dtype.numpy()), name=name)
