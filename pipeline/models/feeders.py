"""How to feed a graph, with what its configs add to what it declares."""

import onnx_ir as ir

from pipeline.models.source import Source
from shards.graph.onnx_graph import stored
from shards.graph.weight_uses import counted_tables
from shards.inputs.caches import Heads
from shards.inputs.detect import read_token_feeder
from shards.inputs.tensor_feeder import TensorFeeder, read_tensor_feeder
from shards.inputs.token_feeder import TokenFeeder

SHORTEST_LIMIT = 8  # a smaller table holds something else, such as the kinds of token


def token_feeder_of(view: ir.Model, source: Source) -> TokenFeeder:
    limit = _length_limit(view, source, "context_length", "max_position_embeddings", "n_positions")
    start = source.setting("decoder_start_token_id")
    return read_token_feeder(view.graph, _heads(source), limit, start, can_embed=source.embedding_graph is not None)


def tensor_feeder_of(view: ir.Model, source: Source) -> TensorFeeder:
    limit = _length_limit(view, source, "max_position_embeddings", "max_target_positions")
    return read_tensor_feeder(view.graph, _heads(source), limit)


def _heads(source: Source) -> Heads:
    count = source.setting("num_key_value_heads", "num_attention_heads", "n_head")
    return Heads(source.setting("head_size", "head_dim"), count)


def _length_limit(view: ir.Model, source: Source, *keys: str) -> int | None:
    """Counted positions start after the padding token's id, so the config's figure is too high for them."""
    pad = source.setting("pad_token_id")
    counted = [stored(table).shape[0] - (1 if pad is None else pad) - 1 for table in counted_tables(view.graph)]
    limits = [source.setting(*keys), *(limit for limit in counted if limit >= SHORTEST_LIMIT)]
    return min(filter(None, limits), default=None)
