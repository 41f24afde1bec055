"""What `evaluate` does with one model. Each measurement runs in that model's process, and yields as it goes."""

import re
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from algorithms.metrics.divergence import Divergence, compare
from shards.inference.multiple_choice import Prompt, log_likelihoods
from shards.inference.predictions import decode_divergence
from shards.inference.whole_model import Cache, WholeModel
from shards.inputs.token_feeder import token_ids

PROMPT_TOKENS = 128
DECODE_TOKENS = 32
TIMED_PROMPTS = 3


@dataclass(frozen=True)
class Profile:
    vocabulary: int
    peak_memory: int
    prompt_speed: float
    decode_speed: float | None  # None without a cache
    steps: Divergence


def profile(model: WholeModel, row: np.ndarray) -> Iterator[Profile]:
    """Speeds are medians, in tokens a second. `row` is repeated or cut to the length that is needed."""
    feeder = model.feeder
    ids = np.resize(row, feeder.fixed_length or PROMPT_TOKENS + DECODE_TOKENS)[: feeder.context_length]
    prompt = feeder.fixed_length or len(ids) * PROMPT_TOKENS // (PROMPT_TOKENS + DECODE_TOKENS)

    def seconds(start: int, stop: int, past: Cache) -> float:
        started = time.perf_counter()
        model.logits(ids, start, stop, past)
        return time.perf_counter() - started

    past = Cache()
    vocabulary = model.logits(ids, 0, prompt, past).shape[1]  # also warms the runtime up
    prompt_speed = prompt / statistics.median(seconds(0, prompt, {}) for _ in range(TIMED_PROMPTS))
    steps = [seconds(at, at + 1, past) for at in range(prompt, len(ids)) if model.steps]
    decode_speed = 1 / statistics.median(steps) if steps else None
    yield Profile(vocabulary, _peak_memory(), prompt_speed, decode_speed, decode_divergence(model, ids))


def save_logits(model: WholeModel, rows: Sequence[np.ndarray], folder: Path) -> Iterator[None]:
    for index, ids in enumerate(rows):
        np.save(folder / f"{index}.npy", model.logits(ids))
        yield None


def compare_logits(model: WholeModel, rows: Sequence[np.ndarray], folder: Path, threads: int) -> Iterator[Divergence]:
    """Against what `save_logits` left in `folder`."""
    for index, ids in enumerate(rows):
        yield compare(np.load(folder / f"{index}.npy", mmap_mode="r"), model.logits(ids), token_ids(ids)[1:], threads)


def answer(model: WholeModel, subjects: Sequence[Sequence[Prompt]]) -> Iterator[int | None]:
    """The likeliest choice of each question, or None if the predictions are not numbers."""
    for scores in log_likelihoods(model, subjects):
        yield None if np.isnan(scores).any() else int(np.argmax(scores))


def _peak_memory() -> int:
    """Linux and Windows record a process's peak; elsewhere this is its size now."""
    with suppress(OSError, IndexError):
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    memory = psutil.Process().memory_info()
    return int(getattr(memory, "peak_wset", memory.rss))
