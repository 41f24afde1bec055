"""Compare predictions: a quantized model with its original, and a cached step with a full pass."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from algorithms.device import Device
from algorithms.divergence import Divergence, compare
from algorithms.tiles import tiles
from shards.decoder import Decoder
from shards.errors import InputError
from shards.runtime import Runner
from shards.sessions import explained, open_session

TOKENS_AT_ONCE = 128
DECODE_PROMPT = 24
DECODE_STEPS = 4


def compare_heads(
    ids: np.ndarray, runners: tuple[Runner, Runner], carried: tuple[Mapping[str, np.ndarray], ...], output: str
) -> Divergence:
    """Run the float and the quantized last shard on one row, each from its own activations."""
    # Logits dwarf everything else, so a head that needs only its hidden states takes a few tokens at a time.
    hidden = list(carried[0].values())
    divisible = [value.shape[:-1] for value in hidden] == [(1, len(ids))] and len(runners[0].inputs) == 1
    total = Divergence()
    for part in tiles(len(ids), TOKENS_AT_ONCE if divisible else len(ids)):
        following = ids[1:][part]
        logits = []
        for runner, values in zip(runners, carried, strict=True):
            feeds = {name: value[:, part] for name, value in values.items()} if divisible else values
            logits.append(_by_token(runner.run(ids[part], feeds, [output])[0][output], len(ids[part])))
        total += compare(logits[0], logits[1], following)
    return total


def decode_divergence(graph: Path, decoder: Decoder, ids: np.ndarray, threads: int) -> Divergence:
    """Load the whole model as its users will, and compare one-token steps on a cache with a pass over the row."""
    with explained():
        session = open_session(graph, Device(threads))
        ids = ids[: decoder.fixed_length or DECODE_PROMPT + DECODE_STEPS + 1]
        whole = _by_token(session.run([decoder.output], decoder.feeds(ids))[0], len(ids))
        total, caches = Divergence(), decoder.caches
        if not caches or decoder.fixed_length:
            return total
        prompt = max(1, len(ids) - 1 - DECODE_STEPS)
        presents = session.run(list(caches.values()), decoder.feeds(ids[:prompt]))
        for at in range(prompt, len(ids) - 1):
            feeds = decoder.feeds(ids[at : at + 1], past=dict(zip(caches, presents, strict=True)), past_length=at)
            logits, *presents = session.run([decoder.output, *caches.values()], feeds)
            total += compare(whole[at : at + 1], _by_token(logits, 1), ids[at + 1 : at + 2])
    return total


def _by_token(logits: np.ndarray, tokens: int) -> np.ndarray:
    rows = logits.reshape(-1, logits.shape[-1])
    if len(rows) != tokens:
        raise InputError("The model does not predict at every position, so it cannot be validated. Use --no-validate.")
    return rows
