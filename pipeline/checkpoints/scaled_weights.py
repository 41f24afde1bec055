"""Read a checkpoint that is already FP8 or MXFP4 through its scales."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

from shards.errors import InputError
from shards.recipes import Recipe

FP8_METHODS = ("fp8", "fbgemm_fp8")
COMPRESSED_FORMATS = ("float-quantized", "naive-quantized", "mxfp4-pack-quantized", "dense")
SCALE_ENDINGS = ("_scale_inv", "_scale")
MXFP4_ENDINGS = {"_blocks": "_scales", "_packed": "_scale"}  # of gpt-oss, and of compressed-tensors
ACTIVATION_SCALES = ("input_scale", "input_scale_ub", "activation_scale", "k_scale", "v_scale", "kv_scale")
MXFP4_BLOCK = 32
REMEDY = "Only FP8 and MXFP4 checkpoints can be read. Pass the float model that it was made from."


def without_quantization(config: Mapping[str, Any], label: str) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """The float model's config, and the `quantization_config` that was taken out of it."""
    plain = copy.deepcopy(dict(config))
    parts = [part for part in (plain, plain.get("text_config")) if isinstance(part, dict)]
    settings: Any = next(filter(None, [part.pop("quantization_config", None) for part in parts]), {})
    if not isinstance(settings, dict):
        raise InputError(f"The quantization_config in the config.json of {label} is not an object.")
    _check_form(settings, label)
    return plain, settings


def _check_form(settings: Mapping[str, Any], label: str) -> None:
    method = str(settings.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in settings else "")).lower()
    form = str(settings.get("format") or settings.get("quant_algo") or "")
    is_readable = {
        "compressed-tensors": form in COMPRESSED_FORMATS and not settings.get("transform_config"),
        "modelopt": form.upper().startswith("FP8"),
    }.get(method, method in (*FP8_METHODS, "mxfp4"))
    if settings and not is_readable:
        name = " ".join(filter(None, (method, form)))[:60] or "a method that it does not name"
        raise InputError(f"{label} is already quantized, with {name}. {REMEDY}")


def as_floats(tensors: Mapping[str, Recipe], settings: Mapping[str, Any], label: str) -> dict[str, Recipe]:
    """The tensors that the float model would have."""
    floats = {name: tensor for name, tensor in tensors.items() if not name.endswith(ACTIVATION_SCALES)}
    for name, tensor in tensors.items():
        dtype = tensor.arguments[2]
        if dtype in ("float8_e4m3fn", "float8_e5m2") and not name.endswith(SCALE_ENDINGS):
            scales = next((floats.pop(name + end) for end in SCALE_ENDINGS if name + end in floats), None)
            if scales is None and settings:
                raise InputError(f"{label} has no scale for the FP8 tensor {name!r}. Download it again.")
            floats[name] = _scaled(tensor, scales, settings, f"{label}'s {name!r}") if scales else tensor
        elif dtype == "uint8":
            floats |= _unpacked(name, floats, label)
        elif name.endswith(("weight", "weight_packed")) and "int" in dtype:
            raise InputError(f"{label} is already quantized: {name!r} is {dtype}. {REMEDY}")
    return floats


def _scaled(values: Recipe, scales: Recipe, settings: Mapping[str, Any], label: str) -> Recipe:
    """There is one scale for the tensor, for each row, or for each block."""
    shape = (*scales.shape, *[1] * len(values.shape))[: len(values.shape)]
    declared = [1] * len(shape) + list(_block_size(settings))
    counts = []
    for size, count, block in zip(values.shape, shape, declared[-len(shape) :], strict=True):
        counts.append(block if -(-size // block) == count else size // max(count, 1))
        if not counts[-1] or -(-size // counts[-1]) != count or math.prod(shape) != math.prod(scales.shape):
            raise InputError(
                f"{label} has the shape {list(values.shape)}, which scales of {list(scales.shape)} do not fit."
            )
    return Recipe(
        "mul", values.shape, (), (values, Recipe("repeated", values.shape, counts, (scales.reshaped(shape),)))
    )


def _block_size(settings: Mapping[str, Any]) -> list[int]:
    structures = (
        group.get("weights", {}).get("block_structure") for group in settings.get("config_groups", {}).values()
    )
    return settings.get("weight_block_size") or next(filter(None, structures), [128, 128])


def _unpacked(name: str, floats: dict[str, Recipe], label: str) -> Iterator[tuple[str, Recipe]]:
    """If `name` holds MXFP4 values, take them and their scales out of `floats`, and give the weight."""
    for ending, scale_ending in MXFP4_ENDINGS.items():
        if not name.endswith(ending):
            continue
        stem = name.removesuffix(ending)
        blocks, exponents = floats.pop(name), floats.pop(stem + scale_ending, None)
        if exponents is None or 2 * math.prod(blocks.shape) != MXFP4_BLOCK * math.prod(exponents.shape):
            raise InputError(f"{label} has no MXFP4 scales that fit {name!r}. {REMEDY}")
        shape = (*exponents.shape[:-1], MXFP4_BLOCK * exponents.shape[-1])
        weight = Recipe("mxfp4", shape, (), (blocks, exponents))
        # gpt-oss packs each expert by its outputs, and transformers holds it by its inputs.
        yield stem, weight.permuted((0, 2, 1)) if ending == "_blocks" and len(shape) == 3 else weight
