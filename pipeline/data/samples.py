"""Choose the rows for calibration, for tuning, and for the gate."""

import heapq
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from algorithms.metrics.sampling import TUNING_TOKENS
from pipeline.data.builtin import BuiltIn
from pipeline.data.spool import Example, Spool
from pipeline.job import DEFAULT_SAMPLES, DEFAULT_SEQ_LEN, DEFAULT_TOKENS, GATE_SAMPLES, GATE_TOKENS, Data, Job
from pipeline.models.source import Source
from pipeline.redaction import redacted
from pipeline.report import CalibrationData, GateData
from shards.errors import InputError
from shards.inputs.feeder import Feeder
from shards.inputs.tensor_feeder import TensorFeeder
from shards.inputs.token_feeder import SCORED, is_marked, token_ids, unmarked

if TYPE_CHECKING:
    from pipeline.data.tokens import Tokenization

Rows = list[Any]  # of token ids, or each an `Example`
GATE_SHARE = 4  # the gate takes one token in so many of data that is short
# Data is repetitive if it has under this share of the distinct pairs of tokens that as much built-in text has.
LEAST_VARIETY = 1 / 3
FEWEST_SCORED = 64  # tokens of answers; chats with fewer are scored whole
FEWEST_WORDS = 500  # distinct tokens in the gate's rows, for them to count as text
# Tuning takes one row in so many, up to so many tokens.
TUNING, TUNING_FOR_TARGET = (16, TUNING_TOKENS), (4, GATE_TOKENS)
FEWEST_TO_SPLIT = 8  # with fewer rows, all calibrate, and choices are checked on those
SHORTEST_ROW = 2  # one token to read and one to predict
MOST_REPEATS = 1000  # rows in a row
FEWEST_GATE_SAMPLES, MOST_VALIDATION_SAMPLES = 4, 256


@dataclass(frozen=True)
class GateSet:
    """Rows of one kind, which the gate judges apart from the others."""

    data: GateData
    rows: Rows
    is_language: bool = False  # known to be, as the model's own tokenizer spells it


@dataclass(frozen=True)
class Samples:
    calibration: Rows = field(default_factory=list)
    gate_sets: tuple[GateSet, ...] = ()  # the user's come first
    stackable: bool = False
    held: tuple[int, ...] = ()  # the calibration rows that are kept for tuning
    sources: dict[CalibrationData, int] = field(default_factory=dict)  # of the calibration tokens

    @property
    def gate(self) -> Rows:
        return [row for gate_set in self.gate_sets for row in gate_set.rows]

    @property
    def tuning(self) -> Rows:
        return [self.calibration[number] for number in self.held]

    def tried_on(self, job: Job) -> Rows:
        """The rows that trials are compared on. Accuracy needs all that there are, and no solve sees their labels."""
        if job.labels:
            return self.calibration
        return (self.tuning or self.calibration) if job.target_kl or job.metric else []

    def with_tuning(self, job: Job) -> Samples:
        """Hold some calibration rows back. They are drawn by content, so their order in the data changes nothing."""
        rows = self.calibration
        one_in, most_tokens = TUNING_FOR_TARGET if job.target_kl else TUNING
        if job.target_kl and len(rows) < 2:
            raise InputError("--target-kl needs two rows or more, as it keeps some to tune on. Add data or --samples.")
        count = max(1, len(rows) // one_in) if job.target_kl or len(rows) >= FEWEST_TO_SPLIT else 0
        drawn = sorted(range(len(rows)), key=lambda number: xxhash.xxh3_64_intdigest(rows[number].tobytes()))[:count]
        taken = take_tokens((rows[number] for number in drawn), most_tokens)
        return replace(self, held=tuple(drawn[: len(taken)]))


def count_tokens(rows: Rows) -> int:
    return sum(map(len, rows))


def reads_like_text(gate_set: GateSet) -> bool:
    """Token ids may be made up. Those of a language are many, and a few of them are far commoner than the rest."""
    if gate_set.data == "held-back built-in text":
        return gate_set.is_language
    counts = np.unique_counts(np.concatenate([token_ids(row) for row in gate_set.rows])).counts
    commonest = np.sort(counts)[-(len(counts) // 10 + 1) :]
    return len(counts) >= FEWEST_WORDS and bool(commonest.sum() > counts.sum() / 2)


def are_tensors(rows: Rows) -> bool:
    return bool(rows) and isinstance(rows[0], Example)


def row_length(job: Job, feeder: Feeder) -> int:
    if feeder.fixed_length and job.seq_len not in (None, feeder.fixed_length):
        raise InputError(f"The model only takes rows of {feeder.fixed_length} tokens. Leave out --seq-len.")
    if job.seq_len and feeder.context_length and job.seq_len > feeder.context_length:
        raise InputError(f"--seq-len {job.seq_len} is over the model's limit of {feeder.context_length}. Lower it.")
    return feeder.fixed_length or job.seq_len or min(DEFAULT_SEQ_LEN, feeder.context_length or DEFAULT_SEQ_LEN)


def choose_samples(job: Job, source: Source, feeder: Feeder, vocabulary: int | None, calibrates: bool) -> Samples:
    own_data: GateData = "validation data" if job.validation else "held-out calibration rows"
    if isinstance(feeder, TensorFeeder):
        _require_data(job, calibrates, "The model's inputs")
        calibration, gate = _choose_examples(job, source, feeder, vocabulary, calibrates)
        return Samples(calibration, (GateSet(own_data, gate),), feeder.takes_batches)

    if given := feeder.named("given"):
        _require_data(job, calibrates, f"The model's input {given[0]!r}")
    calibration, gate = [], []
    if job.calibration or job.validation:
        calibration, gate = _choose_rows(job, source, feeder, vocabulary, calibrates)
    own = Samples(calibration, (GateSet(own_data, gate),) if gate else (), feeder.takes_batches)
    if not given:
        return _with_built_in(job, own, BuiltIn(source, feeder, vocabulary, row_length(job, feeder)), calibrates)
    if job.validate and not gate:
        raise InputError("Validation needs a row that calibration did not use. Add data, or pass --no-validate.")
    return own


def _with_built_in(job: Job, own: Samples, built_in: BuiltIn, calibrates: bool) -> Samples:
    kept, added, gate_sets = own.calibration, [], own.gate_sets
    if calibrates and not job.calibration:
        added = built_in.calibration_rows(job.samples, job.shuffle)
    elif calibrates and not job.samples and built_in.is_text and _share_a_tokenizer(kept, built_in):
        kept, added = _topped_up(kept, built_in.calibration_rows(None, job.shuffle))
    if job.validate:
        data: GateData = "held-back built-in text" if built_in.is_text else "seeded random tokens"
        gate_sets += (GateSet(data, built_in.gate_rows(), built_in.has_own_tokenizer),)
    sources: dict[CalibrationData, int] = {"the user's data": count_tokens(kept)} if kept else {}
    if added:
        sources["built-in text" if built_in.is_text else "seeded random tokens"] = count_tokens(added)
    return replace(own, calibration=kept + added, gate_sets=gate_sets, sources=sources)


def _share_a_tokenizer(rows: Rows, built_in: BuiltIn) -> bool:
    """If the user's ids are beyond the tokenizer's, its ids mean something else to the model."""
    return built_in.has_own_tokenizer or all(token_ids(row).max() < built_in.tokenizer_size for row in rows)


def _require_data(job: Job, calibrates: bool, inputs: str) -> None:
    """For a model whose `inputs` cannot be made from text."""
    if calibrates and not job.calibration:
        need = f"--method {job.method} needs data" if job.calibrated else "Mixed precision and --dtype fp16 need data"
        raise InputError(f"{need}. {inputs} cannot come from the built-in text, so pass --calibration DATA.")
    if not job.calibration and not job.validation:
        raise InputError(f"{inputs} must come from data. Pass --validation DATA or --no-validate.")


def _topped_up(rows: Rows, text: Rows) -> tuple[Rows, Rows]:
    """The user's `rows`, and the `text` that brings them up to a default calibration. Repetitive ones get half."""
    as_much_text = take_tokens(iter(text), count_tokens(rows))
    if _distinct_pairs(rows) < LEAST_VARIETY * _distinct_pairs(as_much_text):
        rows = take_tokens(iter(rows), DEFAULT_TOKENS // 2)
    return rows, take_tokens(iter(text), DEFAULT_TOKENS - count_tokens(rows))


def _distinct_pairs(rows: Rows) -> int:
    return len({pair for row in rows for pair in pairwise(token_ids(row).tolist())})


def _choose_rows(
    job: Job, source: Source, feeder: Feeder, vocabulary: int | None, calibrates: bool
) -> tuple[Rows, Rows]:
    """The user's own: those for calibration, and those for the gate."""
    from pipeline.data.tokens import Tokenization  # Arrow and the tokenizer are slow to import

    length, tokenization = (
        row_length(job, feeder),
        Tokenization(source, feeder, vocabulary, job.column, job.samples or 0),
    )

    def rows_of(data: Data) -> Iterator[np.ndarray]:
        rows = cut_into_rows(tokenization, data, feeder, length, marks_answers=job.validate)
        most_needed = (job.samples or DEFAULT_TOKENS // SHORTEST_ROW) + GATE_TOKENS
        return rows if job.shuffle is None else _shuffled(rows, job.shuffle, most_needed, np.asarray)

    rows = rows_of(job.calibration) if job.calibration else iter([])
    calibration: Rows = []
    if calibrates:
        calibration = list(islice(rows, job.samples)) if job.samples else take_tokens(rows, DEFAULT_TOKENS)
    if not job.validate:
        return calibration, []

    rows = rows_of(job.validation) if job.validation else rows
    gate = take_tokens(_unseen(rows, calibration), GATE_TOKENS)
    if job.validation or (job.samples and calibration):
        _require_enough_for_gate(job, gate, calibration)
    else:
        calibration, gate = _shared_with_gate(calibration, gate)
    if sum(row[SCORED][1:].sum() if is_marked(row) else len(row) for row in gate) < FEWEST_SCORED:
        gate = list(map(unmarked, gate))
    return list(map(unmarked, calibration)), gate


def _shared_with_gate(calibration: Rows, gate: Rows) -> tuple[Rows, Rows]:
    """Short data gives the gate its last rows. One that also stands earlier stays, since calibration would see it."""
    missing = min(GATE_TOKENS, count_tokens(calibration + gate) // GATE_SHARE) - count_tokens(gate)
    copies = Counter(row.tobytes() for row in calibration)
    moved = take_tokens((row for row in calibration[:0:-1] if copies[row.tobytes()] == 1), missing)
    contents = {row.tobytes() for row in moved}
    return [row for row in calibration if row.tobytes() not in contents], gate + moved


def _require_enough_for_gate(job: Job, gate: Rows, calibration: Rows) -> None:
    missing = GATE_TOKENS - count_tokens(gate)
    if missing > 0:
        fewer = "lower --samples, " if job.samples and count_tokens(calibration) > missing else ""
        raise InputError(
            f"Validation needs {GATE_TOKENS:,} tokens that calibration did not use, and only {count_tokens(gate):,} "
            f"are left. Add {missing:,} tokens of data, {fewer}or pass --validation DATA or --no-validate."
        )


def _choose_examples(
    job: Job, source: Source, feeder: TensorFeeder, vocabulary: int | None, calibrates: bool
) -> tuple[Rows, Rows]:
    """As `_choose_rows`, for a model that is not a language model."""
    from pipeline.data.tensor_samples import SampleReader  # Arrow and the tokenizer are slow to import

    reader, spool, wanted = SampleReader(job, source, feeder, vocabulary), Spool(), job.samples or DEFAULT_SAMPLES

    def examples_of(data: Data) -> Iterator[Example]:
        feeds = reader.samples(data)
        if (first := next(feeds, None)) is None:
            raise InputError(f"{_label(data)} has no usable samples. Pass other data, or a reader that is not used up.")
        if job.shuffle is None:
            return map(spool.add, chain([first], feeds))
        return _shuffled(chain([first], feeds), job.shuffle, wanted + MOST_VALIDATION_SAMPLES, spool.add)

    examples = examples_of(job.calibration) if job.calibration and (calibrates or not job.validation) else iter([])
    calibration = list(islice(examples, wanted)) if calibrates else []
    if not job.validate:
        return calibration, []

    if job.validation:
        gate, fewest = list(islice(examples_of(job.validation), MOST_VALIDATION_SAMPLES)), 1
    else:
        gate, fewest = list(islice(examples, GATE_SAMPLES)), FEWEST_GATE_SAMPLES
        # With no --samples to honour, calibration gives way to the gate.
        share = min(GATE_SAMPLES, max(fewest, (len(calibration) + len(gate)) // 4))
        while not job.samples and len(gate) < min(share, len(calibration)):
            gate.append(calibration.pop())
    seen = {example.digest for example in calibration}
    gate = [example for example in gate if example.digest not in seen]
    if len(gate) < fewest:
        fewer = "lower --samples, " if job.samples else ""
        raise InputError(
            f"Validation needs {fewest} or more samples that calibration did not use, and {len(gate)} are left. "
            f"Add data, {fewer}or pass other --validation DATA or --no-validate."
        )
    return calibration, gate


def _label(data: Data) -> str:
    return redacted(data) if isinstance(data, str) else "The data"


def take_tokens(rows: Iterator[np.ndarray], tokens: int) -> Rows:
    taken = []
    while tokens > 0 and (row := next(rows, None)) is not None:
        taken.append(row)
        tokens -= len(row)
    return taken


def cut_into_rows(
    tokenization: Tokenization, data: Data, feeder: Feeder, length: int, marks_answers: bool = False
) -> Iterator[np.ndarray]:
    """Every row of a long document starts as the document does, if that is with the model's start token."""
    shortest, empty = feeder.fixed_length or SHORTEST_ROW, True
    for document in tokenization.documents(data, marks_answers):
        opening = min(tokenization.opening_length(document), length - 1) if len(document) > length else 0
        for start in range(opening, len(document), length - opening):
            row = np.concatenate([document[:opening], document[start : start + length - opening]])
            if len(row) >= shortest:
                empty = False
                yield row
    if empty:
        raise InputError(f"{_label(data)} has no usable rows: none has {shortest} tokens or more. Pass other data.")


def _unseen(rows: Iterable[np.ndarray], calibration: Rows) -> Iterator[np.ndarray]:
    """Those that calibration did not use, until the data only repeats itself, as a loader that cycles does."""
    seen, repeats = {unmarked(row).tobytes() for row in calibration}, 0
    for row in rows:
        if unmarked(row).tobytes() not in seen:
            repeats = 0
            yield row
        elif (repeats := repeats + 1) > len(calibration) + MOST_REPEATS:
            return


def _shuffled[Item, Kept](items: Iterable[Item], seed: int, count: int, keep: Callable[[Item], Kept]) -> Iterator[Kept]:
    """A uniform draw from all the items. Only those that are among the `count` first so far are kept."""
    draw, drawn = random.Random(seed), list[tuple[float, int, Kept]]()
    for number, item in enumerate(items):
        turn = draw.random()
        if len(drawn) < count:
            heapq.heappush_max(drawn, (turn, number, keep(item)))
        elif turn < drawn[0][0]:
            heapq.heapreplace_max(drawn, (turn, number, keep(item)))
    return (kept for *_, kept in sorted(drawn))
