"""Compare predictions: a quantized model with its original, and a cached step with a full pass."""

from collections.abc import Mapping

import numpy as np

from algorithms.divergence import Divergence, compare
from algorithms.tiles import tiles
from shards.decoder import token_ids
from shards.runtime import Runner
from shards.whole import Cache, WholeModel, by_token

TOKENS_AT_ONCE = 128
DECODE_PROMPT = 24
DECODE_STEPS = 4


def compare_heads(
    ids: np.ndarray,
    runners: tuple[Runner, Runner],
    carried: tuple[Mapping[str, np.ndarray], ...],
    output: str,
    threads: int,
) -> Divergence:
    """Run the float and the quantized last shard on one row, each from its own activations."""
    # Logits dwarf everything else, so a head that needs only its hidden states takes a few tokens at a time.
    hidden = list(carried[0].values())
    divisible = [value.shape[:-1] for value in hidden] == [(1, len(ids))] and len(runners[0].inputs) == 1
    total = Divergence()
    for part in tiles(len(ids), TOKENS_AT_ONCE if divisible else len(ids)):
        following = token_ids(ids)[1:][part]
        logits = []
        for runner, values in zip(runners, carried, strict=True):
            feeds = {name: value[:, part] for name, value in values.items()} if divisible else values
            logits.append(by_token(runner.run(ids[part], feeds, [output])[0][output], len(ids[part])))
        total += compare(logits[0], logits[1], following, threads)
    return total.as_one_row()


def decode_divergence(model: WholeModel, ids: np.ndarray) -> Divergence:
    """Compare one-token steps on a cache with a pass over the row. There are no tokens if there is no cache."""
    ids = ids[: model.decoder.fixed_length or DECODE_PROMPT + DECODE_STEPS + 1]
    whole, total = model.logits(ids), Divergence()
    if model.steps:
        prompt, past = max(1, len(ids) - 1 - DECODE_STEPS), Cache()
        model.logits(ids, 0, prompt, past)
        for at in range(prompt, len(ids) - 1):
            total += compare(whole[at : at + 1], model.logits(ids, at, at + 1, past), token_ids(ids)[at + 1 : at + 2])
    return total.as_one_row()
