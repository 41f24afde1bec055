"""Recognise a graph's inputs and outputs. Their names are an interface that runtimes rely on, unlike node names."""

import onnx_ir as ir

from shards.decoder import Decoder, Input, Role
from shards.editing import CONTRIB
from shards.errors import InputError
from shards.graph import name_of

ROLE_WORDS: dict[str, Role] = {"mask": "mask", "position": "positions", "token_type": "zeros", "use_cache": "cached"}
ROTARY_TABLE_INPUT = {"GroupQueryAttention": 7, "RotaryEmbedding": 2}


def token_inputs(graph: ir.Graph) -> list[ir.Value]:
    """The decoder's, and then any encoder's."""
    integers = [value for value in free_inputs(graph) if value.dtype and value.dtype.is_integer()]
    unclaimed = [value for value in integers if named_role(value) is None]
    return [value for value in unclaimed if name_of(value).endswith("input_ids")] or unclaimed[:1]


def main_output(graph: ir.Graph) -> ir.Value:
    named = [value for value in graph.outputs if value.name == "logits"]
    return (named or [value for value in graph.outputs if rank(value) != 4] or graph.outputs)[0]


def read_decoder(
    graph: ir.Graph, head_size: int | None, context_length: int | None, start_token: int | None
) -> Decoder:
    """The last three are from the model's config, where it has them. `start_token` is an encoder-decoder's."""
    tokens = token_inputs(graph)
    if not tokens:
        raise _cannot_feed("The model takes no token ids")
    caches = [value for value in free_inputs(graph) if rank(value) == 4 and named_role(value) is None]
    continued = presents(graph, caches)
    inputs = []
    for value in free_inputs(graph):
        role = "tokens" if value in tokens else named_role(value)
        if value.dtype is not None and value in caches:
            shape = empty_cache_shape(value, head_size)
            inputs.append(Input(name_of(value), "cache", value.dtype.numpy(), shape, continued.get(value)))
        elif value.dtype is not None and role is not None and (rank(value) in (2, None) or role == "cached"):
            inputs.append(Input(name_of(value), role, value.dtype.numpy()))
        elif value.dtype is not None and rank(value) in (2, 3):
            inputs.append(Input(name_of(value), "given", value.dtype.numpy()))
        else:
            raise _cannot_feed(f"The model's input {value.name!r} {value.shape} cannot be derived from token ids")
    batch, length = tokens[0].shape or (None, None)
    if isinstance(batch, int) and batch != 1:
        raise _cannot_feed(f"The model only takes batches of exactly {batch} rows")
    return Decoder(
        inputs=tuple(inputs),
        output=name_of(main_output(graph)),
        context_length=min(filter(None, (context_length, *_rotary_lengths(graph))), default=None),
        fixed_length=length if isinstance(length, int) else None,
        takes_batches=isinstance(batch, ir.SymbolicDim),
        start_token=start_token if len(tokens) > 1 else None,
    )


def _cannot_feed(cause: str) -> InputError:
    return InputError(f"{cause}, so it cannot be calibrated or validated. Use --method rtn --no-validate.")


def free_inputs(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if not value.is_initializer()]


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def named_role(value: ir.Value) -> Role | None:
    return next((role for word, role in ROLE_WORDS.items() if word in name_of(value).lower()), None)


def presents(graph: ir.Graph, caches: list[ir.Value]) -> dict[ir.Value, str]:
    """Pair caches with outputs by the usual names or, failing that, by order."""
    outputs = [name_of(value) for value in graph.outputs if value is not main_output(graph)]
    usual = [name_of(value).replace("past_key_values", "present").replace("past", "present") for value in caches]
    names = usual if set(usual) <= set(outputs) else outputs
    return dict(zip(caches, names, strict=True)) if len(names) == len(caches) else {}


def empty_cache_shape(cache: ir.Value, head_size: int | None) -> tuple[int, ...]:
    assert cache.shape is not None
    _, heads, length, size = cache.shape
    known_size = size if isinstance(size, int) else _attention_head_size(cache) or head_size
    if not isinstance(heads, int) or not known_size or (isinstance(length, int) and length):
        raise _cannot_feed(f"No empty cache fits the model's input {cache.name!r} {cache.shape}")
    # A windowed cache is a ring of fixed size, and is never empty.
    rings = (node for node in cache.consumers() if node.attributes.get_int("sliding_window_cache"))
    return (1, heads, max((node.attributes.get_int("local_window_size") or 0 for node in rings), default=0), known_size)


def _attention_head_size(cache: ir.Value) -> int | None:
    for node in cache.consumers():
        heads, shape = node.attributes.get_int("num_heads"), node.outputs[0].shape
        if heads and shape and isinstance(width := shape[-1], int):
            return width // heads
    return None


def _rotary_lengths(graph: ir.Graph) -> list[int]:
    tables = [
        node.inputs[index]
        for node in graph
        if node.domain == CONTRIB and (index := ROTARY_TABLE_INPUT.get(node.op_type)) and index < len(node.inputs)
    ]
    return [table.const_value.shape.numpy()[0] for table in tables if table and table.const_value is not None]
