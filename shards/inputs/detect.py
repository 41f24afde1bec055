"""Recognise a graph's inputs and outputs. Their names are an interface that runtimes rely on, unlike node names."""

import onnx_ir as ir

from shards.graph.editor import CONTRIB
from shards.graph.onnx_graph import ADAPTER_NAME, name_of
from shards.inputs.caches import Heads, cache_inputs, cannot_feed, is_carried
from shards.inputs.feeder import Input, Role
from shards.inputs.token_feeder import EMBEDDINGS, TokenFeeder

ROLE_WORDS: dict[str, Role] = {
    "mask": "mask",
    "position": "positions",
    "token_type": "zeros",
    "use_cache": "cached",
    "logits_to_keep": "kept",
    EMBEDDINGS: "embeddings",
}
RANKS: dict[Role, tuple[int | None, ...]] = {"positions": (1, 2, 3, None), "embeddings": (3,), "kept": (0, 1, None)}
ROTARY_TABLE_INPUT = {"GroupQueryAttention": 7, "RotaryEmbedding": 2}


def token_inputs(graph: ir.Graph) -> list[ir.Value]:
    """The decoder's, and then any encoder's."""
    integers = [value for value in free_inputs(graph) if value.dtype and value.dtype.is_integer()]
    unclaimed = [value for value in integers if named_role(value) is None]
    return [value for value in unclaimed if name_of(value).endswith("input_ids")] or unclaimed[:1]


def embeddings_input(graph: ir.Graph) -> ir.Value | None:
    """That of a decoder which takes no token ids."""
    embeddings = (value for value in free_inputs(graph) if value.name == EMBEDDINGS)
    return None if token_inputs(graph) else next(embeddings, None)


def main_output(graph: ir.Graph) -> ir.Value:
    named = [value for value in graph.outputs if value.name == "logits"]
    others = [value for value in graph.outputs if rank(value) != 4 and not name_of(value).startswith("present")]
    return (named or others or graph.outputs)[0]


def read_token_feeder(
    graph: ir.Graph, heads: Heads, context_length: int | None, start_token: int | None, can_embed: bool = False
) -> TokenFeeder:
    """The middle three are from the model's config, where it has them. `start_token` is an encoder-decoder's."""
    tokens = token_inputs(graph)
    lead = tokens[0] if tokens else embeddings_input(graph)
    if lead is None or not (tokens or can_embed):
        raise cannot_feed("The model takes no token ids")
    caches = read_caches(graph, carried_inputs(graph, lead), heads)
    inputs = [caches.get(value) or _read_input(value, tokens) for value in free_inputs(graph)]
    batch, length = (lead.shape or (None, None))[:2]
    if isinstance(batch, int) and batch != 1:
        raise cannot_feed(f"The model only takes batches of exactly {batch} rows")
    return TokenFeeder(
        inputs=tuple(inputs),
        output=name_of(main_output(graph)),
        context_length=min(filter(None, (context_length, *_rotary_lengths(graph))), default=None),
        fixed_length=length if isinstance(length, int) else None,
        takes_batches=isinstance(batch, ir.SymbolicDim),
        start_token=start_token if len(tokens) > 1 else None,
    )


def carried_inputs(graph: ir.Graph, lead: ir.Value) -> list[ir.Value]:
    unclaimed = (value for value in free_inputs(graph) if named_role(value) is None and not _is_adapter(value))
    return [value for value in unclaimed if is_carried(value, graph, lead)]


def read_caches(graph: ir.Graph, caches: list[ir.Value], heads: Heads) -> dict[ir.Value, Input]:
    return cache_inputs(caches, [value for value in graph.outputs if value is not main_output(graph)], heads)


def _read_input(value: ir.Value, tokens: list[ir.Value]) -> Input:
    role = "tokens" if value in tokens else named_role(value)
    if value.dtype is not None:
        name, dtype = name_of(value), value.dtype.numpy()
        if role == "embeddings" and tokens:
            return Input(name, "given", dtype)
        if role == "cached" or (role is not None and rank(value) in RANKS.get(role, (2, None))):
            return Input(name, role, dtype, axes=axes_of(value, role))
        if _is_adapter(value):  # zeros leave the base model as it is
            return Input(name, "adapter", dtype, tuple(size or 1 for size in _sizes(value)))
        if rank(value) in (2, 3):
            return Input(name, "given", dtype)
    raise cannot_feed(f"The model's input {value.name!r} {value.shape} cannot be derived from token ids")


def axes_of(value: ir.Value, role: Role) -> tuple[int, ...] | None:
    if role == "kept":
        return _sizes(value)
    if role != "positions" or rank(value) not in (1, 3):
        return None
    # A multimodal decoder's are time, height and width.
    return (0,) if rank(value) == 1 else (_sizes(value)[0] or 3, 0, 0)


def _sizes(value: ir.Value) -> tuple[int, ...]:
    return tuple(dim if isinstance(dim, int) else 0 for dim in value.shape or ())


def _is_adapter(value: ir.Value) -> bool:
    return ADAPTER_NAME.search(name_of(value)) is not None and rank(value) == 2


def free_inputs(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if not value.is_initializer()]


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def named_role(value: ir.Value) -> Role | None:
    return next((role for word, role in ROLE_WORDS.items() if word in name_of(value).lower()), None)


def _rotary_lengths(graph: ir.Graph) -> list[int]:
    tables = [
        node.inputs[index]
        for node in graph
        if node.domain == CONTRIB and (index := ROTARY_TABLE_INPUT.get(node.op_type)) and index < len(node.inputs)
    ]
    return [table.const_value.shape.numpy()[0] for table in tables if table and table.const_value is not None]
