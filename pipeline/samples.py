"""Choose the rows for calibration and, apart from them, the rows for the gate."""

import heapq
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import numpy as np

from pipeline.settings import DEFAULT_SAMPLES, DEFAULT_SEQ_LEN, GATE_TOKENS, Job
from pipeline.source import Source
from pipeline.storage import redacted
from shards.decoder import Decoder
from shards.errors import InputError

Rows = list[np.ndarray]
SHORTEST_ROW = 2  # one token to read and one to predict


@dataclass(frozen=True)
class Samples:
    calibration: Rows
    gate: Rows
    gate_data: Literal["held-out calibration rows", "validation data", "seeded random tokens"]


def count_tokens(rows: Rows) -> int:
    return sum(map(len, rows))


def row_length(job: Job, decoder: Decoder) -> int:
    if decoder.fixed_length and job.seq_len not in (None, decoder.fixed_length):
        raise InputError(f"The model only takes rows of {decoder.fixed_length} tokens. Leave out --seq-len.")
    if job.seq_len and decoder.context_length and job.seq_len > decoder.context_length:
        raise InputError(f"--seq-len {job.seq_len} is over the model's limit of {decoder.context_length}. Lower it.")
    return decoder.fixed_length or job.seq_len or min(DEFAULT_SEQ_LEN, decoder.context_length or DEFAULT_SEQ_LEN)


def choose_samples(job: Job, source: Source, decoder: Decoder, vocabulary: int | None) -> Samples:
    length = row_length(job, decoder)
    if not job.calibration and not job.validation:
        shape = (-(-GATE_TOKENS // length), length)
        return Samples(
            [], list(np.random.default_rng(0).integers(0, vocabulary, shape, np.int32)), "seeded random tokens"
        )

    from pipeline.tokens import Tokenization  # Arrow and the tokenizer are slow to import

    tokenization = Tokenization(source, vocabulary)
    wanted = (job.samples or DEFAULT_SAMPLES) if job.calibrated else 0

    def rows_of(url: str) -> Iterator[np.ndarray]:
        rows = _cut(tokenization.documents(url), length, decoder.fixed_length or SHORTEST_ROW, url)
        return rows if job.shuffle is None else _shuffled(rows, job.shuffle, wanted + GATE_TOKENS)

    rows = rows_of(job.calibration) if job.calibration else iter([])
    calibration = list(islice(rows, wanted))
    if not job.validate:
        return Samples(calibration, [], "held-out calibration rows")

    seen = {row.tobytes() for row in calibration}
    gate: Rows = []
    missing = GATE_TOKENS
    for row in rows_of(job.validation) if job.validation else rows:
        if row.tobytes() not in seen:
            gate.append(row)
            if (missing := missing - len(row)) <= 0:
                break
    # With no --samples to honour, calibration gives way to the gate.
    while missing > 0 and len(calibration) > 1 and job.samples is None and not job.validation:
        row = calibration.pop()
        if not any(np.array_equal(row, other) for other in calibration):
            gate.append(row)
            missing -= len(row)
    if missing > 0:
        raise InputError(
            f"Validation needs {GATE_TOKENS:,} tokens that calibration did not use, and only {count_tokens(gate):,} "
            f"are left. Add {missing:,} tokens of data, lower --samples, or pass --validation DATA or --no-validate."
        )
    return Samples(calibration, gate, "validation data" if job.validation else "held-out calibration rows")


def _cut(documents: Iterable[np.ndarray], length: int, shortest: int, url: str) -> Iterator[np.ndarray]:
    empty = True
    for ids in documents:
        for start in range(0, len(ids) - shortest + 1, length):
            empty = False
            yield ids[start : start + length].copy()
    if empty:
        raise InputError(f"{redacted(url)} has no usable rows: none has {shortest} tokens or more. Pass other data.")


def _shuffled(rows: Iterable[np.ndarray], seed: int, count: int) -> Iterator[np.ndarray]:
    """A uniform draw from all the rows, of which only `count` are ever in memory."""
    draw = random.Random(seed)
    return iter(heapq.nsmallest(count, rows, key=lambda _: draw.random()))
