"""What a decoder carries from one run to the next: attention's caches, and recurrent or convolution states."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from shards.errors import FEED_REMEDY, InputError
from shards.graph.onnx_graph import name_of
from shards.inputs.feeder import Input

STATE_NAME = re.compile(r"past|cache|(?<!hidden_)state|recurrent|conv|ssm", re.IGNORECASE)
ATTENTION_NAME = re.compile(r"key|value|kv", re.IGNORECASE)
LENGTH_NAME = re.compile(r"past|seq|len|total", re.IGNORECASE)
RENAMINGS = (("past_key_values", "present"), ("past", "present"), ("_in", "_out"), ("input", "output"))


@dataclass(frozen=True)
class Heads:
    """From the model's config, for the sizes that a graph leaves open."""

    size: int | None = None
    count: int | None = None


def is_carried(value: ir.Value, graph: ir.Graph, lead: ir.Value) -> bool:
    """For a decoder's input that has no other role. `lead` is the input of tokens or of embeddings."""
    if value.shape is None or value.dtype is None or not value.dtype.is_floating_point():
        return False
    if len(value.shape) >= 4 or STATE_NAME.search(name_of(value)):
        return True
    has_tokens = lead.shape is not None and lead.shape[1] in value.shape.dims
    return not has_tokens and any(output.shape == value.shape for output in graph.outputs)


def cache_inputs(caches: Sequence[ir.Value], outputs: Sequence[ir.Value], heads: Heads) -> dict[ir.Value, Input]:
    """`outputs` are those that may continue them."""
    presents, inputs = _presents(caches, outputs), {}
    for cache in caches:
        assert cache.dtype is not None
        shape, batch_axis = _empty_shape(cache, heads)
        inputs[cache] = Input(
            name_of(cache), "cache", cache.dtype.numpy(), shape, presents.get(cache), batch_axis=batch_axis
        )
    return inputs


def cannot_feed(cause: str) -> InputError:
    return InputError(f"{cause}.", FEED_REMEDY)


def _presents(caches: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> dict[ir.Value, str]:
    """Pair caches with outputs by the usual names or, failing that, by order."""
    names = set(map(name_of, outputs))
    paired = {}
    for cache in caches:
        usual = (name_of(cache).replace(old, new) for old, new in RENAMINGS)
        if present := next((name for name in usual if name in names), None):
            paired[cache] = present
    unpaired = [cache for cache in caches if cache not in paired]
    others = [name_of(output) for output in outputs if output.name not in paired.values()]
    return paired | dict(zip(unpaired, others, strict=True)) if len(others) == len(unpaired) else paired


def _empty_shape(cache: ir.Value, heads: Heads) -> tuple[tuple[int, ...], int | None]:
    """For one row, with the axis along which rows are stacked. A cache starts with no tokens, and a state as zeros."""
    assert cache.shape is not None
    symbols = {axis: dim.value or "" for axis, dim in enumerate(cache.shape) if not isinstance(dim, int)}
    rank, sizes = len(cache.shape), [dim if isinstance(dim, int) else None for dim in cache.shape]
    usual = max(0, rank - 4)  # keys and values, or whole layers, may be stacked before it
    batch = next((axis for axis in symbols if "batch" in symbols[axis].lower()), usual if usual in symbols else None)
    grows = False
    for axis, symbol in symbols.items():
        if axis == batch:
            sizes[axis] = heads.count if "head" in symbol.lower() else 1
        elif rank >= 4 and axis == rank - 1 and not LENGTH_NAME.search(symbol):
            sizes[axis] = _attention_head_size(cache) or heads.size
        elif "head" in symbol.lower():
            sizes[axis] = heads.count
        elif not grows:
            sizes[axis], grows = _ring_length(cache), True
    is_attention = ATTENTION_NAME.search(name_of(cache).replace("past_key_values", ""))
    if None in sizes or (is_attention and not grows and 0 not in sizes):
        raise cannot_feed(f"No empty cache fits the model's input {cache.name!r} {cache.shape}")
    return tuple(size or 0 for size in sizes), batch


def _ring_length(cache: ir.Value) -> int:
    """A windowed cache is a ring of fixed size, and is never empty."""
    rings = (node for node in cache.consumers() if node.attributes.get_int("sliding_window_cache"))
    return max((node.attributes.get_int("local_window_size") or 0 for node in rings), default=0)


def _attention_head_size(cache: ir.Value) -> int | None:
    for node in cache.consumers():
        heads, shape = node.attributes.get_int("num_heads"), node.outputs[0].shape
        if heads and shape and isinstance(width := shape[-1], int):
            return width // heads
    return None
