"""Experts that are MatMuls of their own. One with few tokens borrows the statistics of its layer's others."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from algorithms.statistics.hessian import Hessian
from shards.graph.onnx_graph import is_standard
from shards.spec import Site

BORROWED_SHARE = 0.5  # a borrowed token's weight, beside one of the expert's own
REARRANGING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def pool_of(activation: ir.Value) -> str | None:
    """The name of the value that it picks some rows from, if it does."""
    picking = _unarranged(activation).producer()
    if picking and is_standard(picking, "Compress", "Gather", "GatherND") and (rows := picking.inputs[0]):
        return None if rows.is_initializer() else _unarranged(rows).name
    return None


def _unarranged(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and is_standard(node, *REARRANGING) and node.inputs[0]:
        value = node.inputs[0]
    return value


def top_up(sites: Sequence[Site], hessians: Mapping[str, Hessian], all_tokens: int) -> None:
    """Each expert with fewer tokens than inputs gets the rest from its pool."""
    for key in dict.fromkeys((site.pool, site.k) for site in sites if site.pool):
        members = [hessians[site.activation] for site in sites if (site.pool, site.k) == key]
        short = [hessian for hessian in members if hessian.tokens < min(len(hessian.energy), all_tokens)]
        if not short or len(members) == 1:
            continue
        pooled = members[0].empty()
        for hessian in members:
            pooled.merge(hessian.bands())
        for hessian in short if pooled.tokens else ():
            hessian.borrow(pooled, len(hessian.energy) - hessian.tokens, BORROWED_SHARE)
