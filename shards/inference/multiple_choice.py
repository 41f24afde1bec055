"""Score a question's choices by how likely a model finds each, as lm-evaluation-harness does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from algorithms.metrics.divergence import compare
from shards.errors import RefusedError
from shards.inference.whole_model import Cache, WholeModel

SAME_PREDICTIONS_KL = 0.02  # over what rounding activations to int8 gives
PROBE_TOKENS = 64


@dataclass(frozen=True)
class Prompt:
    """Token ids: of a question after its examples, and of each choice."""

    context: np.ndarray
    choices: tuple[tuple[int, ...], ...]


def log_likelihoods(model: WholeModel, subjects: Sequence[Sequence[Prompt]]) -> Iterator[list[float]]:
    """For each prompt in turn, one for each choice. A subject's examples run once, if the model's cache allows."""
    reuses = _continues_with_many_tokens(model, subjects[0][0].context[:PROBE_TOKENS])
    for prompts in subjects:
        past = Cache()
        shared = _shared_tokens(prompts) if reuses else 0
        if shared:
            model.logits(prompts[0].context, 0, shared, past)
        for prompt in prompts:
            yield _score(model, prompt, shared, past)


def _score(model: WholeModel, prompt: Prompt, shared: int, past: Cache) -> list[float]:
    @cache  # choices of one token each share a pass
    def log_probabilities(opening: tuple[int, ...]) -> np.ndarray:
        ids = np.array([*prompt.context, *opening])
        # What follows a token cannot change the prediction at it.
        padded = np.pad(ids, (0, (model.feeder.fixed_length or len(ids)) - len(ids)))
        logits = model.logits(padded, shared, past=dict(past) if shared else None)
        rows = logits[len(prompt.context) - 1 - shared : len(ids) - shared].astype(np.float64)
        with np.errstate(invalid="ignore"):
            return rows - np.logaddexp.reduce(rows, axis=1, keepdims=True)

    return [float(log_probabilities(choice[:-1])[range(len(choice)), choice].sum()) for choice in prompt.choices]


def _shared_tokens(prompts: Sequence[Prompt]) -> int:
    """How many open every prompt, leaving each a token of its own to predict from."""
    length = min(len(prompt.context) for prompt in prompts) - 1
    openings = np.stack([prompt.context[:length] for prompt in prompts])
    return int((openings == openings[0]).all(axis=0).cumprod().sum())


def _continues_with_many_tokens(model: WholeModel, ids: np.ndarray) -> bool:
    """Some exports take only one token after a cache, or mask several wrongly."""
    half, past = len(ids) // 2, Cache()
    if not model.steps or half < 2:
        return False
    try:
        model.logits(ids, 0, half, past)
        continued = model.logits(ids, half, past=past)
    except RefusedError:
        return False
    return compare(model.logits(ids)[half:], continued, ids[half + 1 :]).mean_kl < SAME_PREDICTIONS_KL
