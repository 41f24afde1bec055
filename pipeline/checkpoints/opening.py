"""Open a checkpoint as a source: graphs that are built for the job's target, with no weight read."""

import gc
import json
import logging
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import onnx

from pipeline.checkpoints import scaled_weights
from pipeline.checkpoints.headers import read_tensors
from pipeline.checkpoints.orders import Built, Order
from pipeline.isolation import isolated
from pipeline.job import ACTIVATION_METHODS, Job
from pipeline.models.source import GRAPH_FILE, BuiltParts, Source, open_source, read_companions
from pipeline.progress import Progress
from pipeline.storage.folders import Folder
from pipeline.storage.store import WorkStore, key_of
from pipeline.targets import TARGETS
from shards.errors import InputError
from shards.graph import onnx_graph
from shards.passes.to_fp32 import ALL_16_BIT, widen
from shards.recipes import Recipe, Replayer

BUILDERS = ("mobius", "onnxruntime_genai", "torch", "transformers")
EXPORTED_FROM = (".safetensors", ".json", ".jinja", ".model", ".tiktoken", ".txt")
TOKEN_TABLES = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")  # how their names end
LIMITS = dict.fromkeys(("num_hidden_layers", "n_layer", "depth"), 1024) | {"max_position_embeddings": 2**24}
FLOAT, COMPARED_BYTES = np.dtype(np.float32), 2**24


@dataclass(frozen=True)
class Checkpoint:
    """As the float model's would be, if it is already quantized."""

    folder: Folder
    companions: dict[str, bytes]
    config: dict[str, Any]
    tensors: dict[str, Recipe]
    sizes: dict[str, int]  # that its safetensors files must have


def open_checkpoint(
    folder: Folder, job: Job, store: WorkStore | None, progress: Progress, weights_needed: bool = True
) -> Source:
    label, target = folder.label(), TARGETS[job.target]
    with isolated(_load_builders, f"the graph builder for {label}") as ask:
        checkpoint = _read(folder, weights_needed)
        if not all(map(find_spec, BUILDERS)):
            raise InputError(
                f"{label} is a safetensors checkpoint, and building its graph needs shardquant's `export` extra, on "
                "this machine alone. Install that, or pass an ONNX model."
            )
        order = Order(
            checkpoint.companions,
            checkpoint.tensors,
            target.provider or "cpu",
            is_fp16=target.needs_fp16,
            ends_in_fp16=target.needs_fp16 or job.dtype == "fp16",
            wants_fellows=job.layout == "plain",
        )
        progress.say(f"Building the graph of {label}")
        try:
            (built,) = ask(_fulfil, order)
        except InputError as error:
            raise InputError(f"{label} cannot be read. {error}") from None
    # This comes after the build, since an export may have been made from a checkpoint that lacked tensors.
    if store and job.target == "cpu" and (export := _earlier_export(checkpoint, store)):
        source = open_source(export, [GRAPH_FILE])
        return replace(source, companions=checkpoint.companions | source.companions)
    for note in built.notes:
        progress.say(note)
    return _as_source(checkpoint, built, widens=target.needs_fp16 and job.method not in ACTIVATION_METHODS)


def _read(folder: Folder, weights_needed: bool) -> Checkpoint:
    label = folder.label()
    companions = dict(read_companions(folder, "config.json"))
    saved_config = Source(folder, {}, {}, companions).config("config.json")
    config, quantization = scaled_weights.without_quantization(saved_config, label)
    _check_sizes(config, label)
    tensors, sizes = read_tensors(folder, weights_needed)
    tensors = scaled_weights.as_floats(tensors, quantization, label)
    if weights_needed and config.get("tie_word_embeddings") is not False and _has_own_head(folder, tensors):
        config = config | {"tie_word_embeddings": False}
    if config != saved_config:
        companions["config.json"] = json.dumps(config, indent=2).encode()
    return Checkpoint(folder, companions, config, tensors, sizes)


def _check_sizes(config: dict[str, Any], label: str) -> None:
    """The builders would spend time and memory on these before they met a tensor."""
    for part in (config, *(each for each in config.values() if isinstance(each, dict))):
        for name, limit in LIMITS.items():
            if isinstance(size := part.get(name), int | float) and size > limit:
                raise InputError(f"The config.json of {label} has a {name} of {size:,}. The limit is {limit:,}.")


def _as_source(checkpoint: Checkpoint, built: Built, widens: bool) -> Source:
    (_, decoder), *fellows = built.graphs.items()
    decoder, becomes_fp16 = _in_fp32(decoder) if widens else (decoder, False)
    model = onnx_graph.load(decoder, checkpoint.folder.label())
    float_bytes = sum(tensor.nbytes for tensor in onnx_graph.external_initializers(model))
    parts = BuiltParts(built.made, dict(fellows), float_bytes, becomes_fp16)
    companions = checkpoint.companions | built.files
    return Source(checkpoint.folder, {GRAPH_FILE: decoder}, checkpoint.sizes, companions, {decoder: model}, built=parts)


def _has_own_head(folder: Folder, tensors: dict[str, Recipe]) -> bool:
    """Fine-tuning can part a head from the token table and leave the config saying that they are tied."""
    head = next((tensor for name, tensor in tensors.items() if name.endswith("lm_head.weight")), None)
    table = next((tensor for name, tensor in tensors.items() if name.endswith(TOKEN_TABLES)), None)
    if not head or not table or head.shape != table.shape:
        return False
    replayer, size = Replayer(folder.read_range), FLOAT.itemsize * math.prod(head.shape)
    length = min(size, COMPARED_BYTES)
    return any(
        not np.array_equal(replayer.raw(head, FLOAT, start, length), replayer.raw(table, FLOAT, start, length))
        for start in (0, size - length)  # added tokens come last
    )


def _earlier_export(checkpoint: Checkpoint, store: WorkStore) -> Folder | None:
    """The one that release 0.3.0 kept in the work store, since the shards that were solved then belong to it."""
    folder, config = checkpoint.folder, checkpoint.config
    has_windows = config.get("sliding_window") and config.get("use_sliding_window", True)  # which it left out
    if has_windows or not store.exports.subfolders():
        return None
    names = (name for name in folder.listing() if name.endswith(EXPORTED_FROM) and not name.startswith("."))
    export = store.exports / key_of({name: folder.fingerprint(name) for name in names})
    return export if GRAPH_FILE in export.listing() else None


def _load_builders() -> Callable[[Order], Built]:
    """With torch, in the builders' process alone."""
    os.environ["HF_HUB_OFFLINE"] = "1"  # transformers would fetch kernels, which are code
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # its threads would have nothing to read
    logging.disable(logging.ERROR)
    gc.set_threshold(100_000)  # importing and building make millions of objects that stay
    from pipeline.checkpoints.building import build

    return build


def _fulfil(build: Callable[[Order], Built], order: Order) -> Iterator[Built]:
    yield build(order)


def _in_fp32(content: bytes) -> tuple[bytes, bool]:
    """A checkpoint's values can pass fp16's range. Converting from fp32 keeps those in fp32, but takes no branches."""
    model = onnx.ModelProto.FromString(content)
    if any(attribute.HasField("g") for node in model.graph.node for attribute in node.attribute):
        return content, False
    widen(model.graph, ALL_16_BIT)
    return model.SerializeToString(), True
