"""The transformers model of a checkpoint, with traced weights. It knows each tensor's name, shape and place."""

import json
import math
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers

from pipeline.checkpoints.tracing import Traced
from shards.errors import InputError
from shards.recipes import Recipe

NAMES_SHOWN = 3
DECODERS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")  # how their classes' names end
UNKNOWN_REMEDY = "Export it to ONNX, for example with `optimum-cli export onnx`, and pass that folder."


def _refuse_remote_code(config: Mapping[str, Any]) -> None:
    """Many checkpoints still name their own copy of code that transformers has since taken in. That is not needed."""
    for kind, target in (config.get("auto_map") or {}).items():
        module, _, name = str(target).rpartition(".")
        is_own_copy = str(config.get("model_type")).startswith(module.partition("_")[2] or "?")
        if kind in ("AutoConfig", "AutoModel", "AutoModelForCausalLM") and not (
            is_own_copy and hasattr(transformers, name)
        ):
            raise InputError(
                f"Its config asks for remote code ({str(target)[:80]!r}), which is never run.", UNKNOWN_REMEDY
            )


def read_config(folder: Path) -> Any:
    _refuse_remote_code(json.loads((folder / "config.json").read_bytes()))
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each family checks its own settings, with errors of any class
        cause = " ".join(str(error).split()).partition(". ")[0][:200]
        raise InputError(f"transformers does not take its config.json ({cause}).", UNKNOWN_REMEDY) from None


def kind_of(config: Any) -> Any:
    """The class of a decoder with its head."""
    kinds = (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    kind = next((mapping[type(config)] for mapping in kinds if type(config) in mapping), None)
    is_decoder = any(name.endswith(DECODERS) for name in config.architectures or DECODERS)
    if kind is None or config.is_encoder_decoder or not is_decoder:
        name = next(iter(config.architectures or ()), config.model_type)
        raise InputError(f"It holds a {name[:80]}, and only decoders' graphs can be built.", UNKNOWN_REMEDY)
    return kind


def load_model(config: Any, tensors: Mapping[str, Recipe]) -> Any:
    """transformers would fill a tensor that it cannot find with random values, and only log that."""
    kind = kind_of(config)
    traced = {name: Traced(tensor) for name, tensor in tensors.items()}
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True, "use_kernels": False}
    # Nothing is initialized, since a 70B model under unknown names would fill the memory.
    with patch.object(transformers.PreTrainedModel, "_initialize_missing_keys"):
        try:
            model, found = kind.from_pretrained(None, config=config, state_dict=traced, dtype=torch.float32, **options)
        except NotImplementedError as error:
            raise InputError(f"Its family, {config.model_type}, cannot be built ({error}).", UNKNOWN_REMEDY) from None
        except RuntimeError:
            cause = "some of its experts' tensors are missing, or have the wrong shape"
            raise InputError(f"It is not a whole {config.model_type} model: {cause}.", "Download it again.") from None
    missing, unknown = found["missing_keys"], found["unexpected_keys"]
    if not missing:  # another task's head beside the model changes nothing. A tensor inside it would have
        unknown = [name for name in unknown if name.startswith((f"{model.base_model_prefix}.", "lm_head."))]
    faults = {
        "it lacks": missing,
        f"{kind.__name__} has no place for": unknown,
        "config.json gives another shape to": [name for name, *_ in found["mismatched_keys"]],
    }
    if causes := [f"{fault} {listed(names)}" for fault, names in faults.items() if names]:
        raise InputError(f"It is not a whole {config.model_type} model: {'; '.join(causes)}.", "Download it again.")
    return model


def unused_weights(model: Any, recipes: Iterable[Recipe]) -> list[str]:
    """Those of the decoder that no recipe reads. A builder that passes over one has built another model."""
    read = sorted({tuple(leaf.arguments[:2]) for recipe in recipes for leaf in recipe.leaves()})
    decoder = model.get_decoder().state_dict(keep_vars=True) | {"the head": model.get_output_embeddings().weight}
    return [
        name
        for name, weight in decoder.items()
        if isinstance(weight, Traced) and not all(_is_read(leaf, read) for leaf in weight.recipe.leaves())
    ]


def _is_read(leaf: Recipe, read: list[tuple[str, int]]) -> bool:
    """Whether one of the ranges that start at `read` starts inside it."""
    file, start, dtype = leaf.arguments
    at = bisect_left(read, (file, start))
    return at < len(read) and read[at] < (file, start + math.prod(leaf.shape) * np.dtype(dtype).itemsize)


def listed(names: Collection[str]) -> str:
    shown = ", ".join(map(repr, sorted(names)[:NAMES_SHOWN]))
    return f"{shown} and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else shown
