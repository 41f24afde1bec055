"""Compare predictions: a quantized model with its original, and a cached step with a full pass."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from algorithms.device import Device
from algorithms.divergence import Divergence, compare
from algorithms.tiles import tiles
from shards.decoder import Decoder, token_ids
from shards.errors import InputError
from shards.runtime import Runner
from shards.sessions import explained, open_session
from shards.views import ENCODER, ENCODER_STATES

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
        following = token_ids(ids)[1:][part]
        logits = []
        for runner, values in zip(runners, carried, strict=True):
            feeds = {name: value[:, part] for name, value in values.items()} if divisible else values
            logits.append(_by_token(runner.run(ids[part], feeds, [output])[0][output], len(ids[part])))
        total += compare(logits[0], logits[1], following)
    return total


def decode_divergence(
    graphs: Sequence[Path], decoder: Decoder, ids: np.ndarray, device: Device, qdq_level: int
) -> Divergence:
    """Load the whole model as its users will, and compare one-token steps on a cache with a pass over the row."""
    ids = ids[: decoder.fixed_length or DECODE_PROMPT + DECODE_STEPS + 1]
    with explained():
        *encoders, session = (open_session(graph, device, qdq_level=qdq_level) for graph in graphs)
        encoded, prompt_feeds = {}, decoder.feeds(ids)
        for encoder in encoders:
            states = encoder.run(None, {spec.name: prompt_feeds[ENCODER + spec.name] for spec in encoder.get_inputs()})[
                0
            ]
            encoded = {name: feed for name, feed in prompt_feeds.items() if name.startswith("encoder_")} | {
                ENCODER_STATES: states
            }
        inputs, caches = [spec.name for spec in session.get_inputs()], decoder.caches

        def step(start: int, stop: int, past: dict[str, np.ndarray]) -> np.ndarray:
            feeds = decoder.feeds(ids[start:stop], inputs, past, start) | encoded
            logits, *presents = session.run([decoder.output, *caches.values()], feeds)
            # An encoder's cache is made once; later steps return it empty.
            past.update(
                (name, present) for name, present in zip(caches, presents, strict=True) if present.size or not start
            )
            return _by_token(logits, stop - start)

        whole, total = step(0, len(ids), {}), Divergence()
        if caches and not decoder.fixed_length:
            prompt, past = max(1, len(ids) - 1 - DECODE_STEPS), dict[str, np.ndarray]()
            step(0, prompt, past)
            for at in range(prompt, len(ids) - 1):
                total += compare(whole[at : at + 1], step(at, at + 1, past), token_ids(ids)[at + 1 : at + 2])
    return total


def _by_token(logits: np.ndarray, tokens: int) -> np.ndarray:
    rows = logits.reshape(-1, logits.shape[-1])
    if len(rows) != tokens:
        raise InputError("The model does not predict at every position, so it cannot be validated. Use --no-validate.")
    return rows
