"""Where each of a checkpoint's tensors is, from its index and the headers of its files."""

import json
import math
from collections.abc import Collection
from pathlib import PureWindowsPath
from typing import Any

import ml_dtypes  # noqa: F401  (it teaches NumPy the names below)
import numpy as np

from pipeline.models.source import links_out
from pipeline.storage.folders import Folder
from shards.errors import InputError
from shards.readahead import ahead
from shards.recipes import Recipe

INDEX_FILE, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
HEADER_LIMIT = 100_000_000  # the format's own
FILES_AT_ONCE = 16
DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu", "I64": "int64", "I32": "int32", "I16": "int16",
    "I8": "int8", "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8", "BOOL": "bool",
}  # fmt: skip
AGAIN = "Download it again."


def read_tensors(folder: Folder, weights_needed: bool) -> tuple[dict[str, Recipe], dict[str, int]]:
    """Each tensor by its name, and the size that each file must have. A file may end after its header if no weights
    are needed.
    """
    listing = folder.listing()
    homes = _read_index(folder) if INDEX_FILE in listing and SINGLE_FILE not in listing else {}
    names = sorted(set(homes.values())) or [_single_file(folder, listing)]
    tensors: dict[str, Recipe] = {}
    sizes = {}
    headers = ahead(lambda name: _read_header(folder, name, weights_needed), names, FILES_AT_ONCE)
    for name, (own, sizes[name]) in zip(names, headers, strict=True):
        tensors |= {key: tensor for key, tensor in own.items() if homes.get(key, name) == name}
    if absent := next((key for key in homes if key not in tensors), None):
        raise InputError(
            f"{folder.label(homes[absent])} lacks the tensor {absent!r}, which the index puts there. {AGAIN}"
        )
    return tensors, sizes


def _single_file(folder: Folder, listing: Collection[str]) -> str:
    names = sorted(name for name in listing if name.endswith(".safetensors") and not name.startswith("."))
    if SINGLE_FILE not in names and len(names) > 1:
        raise InputError(f"{folder.label()} holds {len(names)} safetensors files, and no {INDEX_FILE}. {AGAIN}")
    return SINGLE_FILE if SINGLE_FILE in names else names[0]


def _read_index(folder: Folder) -> dict[str, str]:
    label = folder.label(INDEX_FILE)
    try:
        if (folder.size(INDEX_FILE) or 0) > HEADER_LIMIT:
            raise ValueError(f"it is over {HEADER_LIMIT:,} bytes")
        homes: dict[str, str] = json.loads(folder.read(INDEX_FILE))["weight_map"]
        paths = {name: PureWindowsPath(name) for name in set(homes.values())}  # it splits at both kinds of slash
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{label} is damaged ({type(error).__name__}: {error}). {AGAIN}") from None
    for name, path in paths.items():
        if path.anchor or ".." in path.parts:
            raise InputError(f"{label} names {name!r}, which is outside its folder. {AGAIN}")
    return homes


def _read_header(folder: Folder, name: str, weights_needed: bool) -> tuple[dict[str, Recipe], int]:
    label, size = folder.label(name), folder.size(name)
    if links_out(folder, name, folder, "config.json"):
        raise InputError(f"{label} links to a file outside its folder. Replace it with a copy.")
    if size is None:
        raise InputError(f"The checkpoint's file {label} is missing. {AGAIN}")
    opening = folder.read_range(name, 0, min(size, 8)).tobytes()
    length = int.from_bytes(opening, "little")
    try:
        if opening == b"version ":
            raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
        if length > min(HEADER_LIMIT, size - 8):
            raise ValueError(f"it would take {length:,} bytes, in a file of {size:,}")
        header = json.loads(folder.read_range(name, 8, length).tobytes())
        header.pop("__metadata__", None)
        tensors = {key: _tensor(key, entry, name, 8 + length) for key, entry in header.items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{label} has a short or damaged header ({error}). {AGAIN}") from None
    needed = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
    if weights_needed and size < needed:
        raise InputError(f"{label} has {size:,} bytes, but its header needs {needed:,}. {AGAIN}")
    return tensors, needed


def _tensor(key: str, entry: dict[str, Any], file: str, data_start: int) -> Recipe:
    (start, stop), shape = entry["data_offsets"], entry["shape"]
    if entry["dtype"] not in DTYPES:
        raise ValueError(f"{key!r} has the unknown type {entry['dtype']!r}")
    dtype = DTYPES[entry["dtype"]]
    is_counted = all(isinstance(number, int) and number >= 0 for number in (start, stop, *shape))
    if not is_counted or stop - start != math.prod(shape) * np.dtype(dtype).itemsize:
        raise ValueError(f"{key!r} has the shape {shape}, which does not fit its bytes")
    return Recipe.stored(file, data_start + start, dtype, shape)
