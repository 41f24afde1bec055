"""Turn records into a graph's inputs, and refuse those that do not fit it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from pipeline.data.datafiles import read_records
from pipeline.data.records import CONTENT, Columns, Record, as_array, listed, plain
from pipeline.data.tokens import PIECE_CHARACTERS, Tokenization
from pipeline.job import DEFAULT_SEQ_LEN, Data, Job
from pipeline.models.source import Source
from shards.errors import InputError
from shards.inputs.feeder import Input
from shards.inputs.tensor_feeder import LABEL, TensorFeeder, shown
from shards.views import ENCODER

Feed = dict[str, np.ndarray]
DERIVED = ("mask", "positions", "zeros")


@dataclass(frozen=True, kw_only=True)
class InputColumns(Columns):
    """The content is the first input's column, or text for it. Other roles are the inputs' names."""

    inputs: tuple[Input, ...] = ()
    labels: str | None = None

    @property
    def wanted(self) -> tuple[str, ...]:
        first = self.inputs[0]
        usual = (*self._spellings(first), "text", "sentence") if first.role == "tokens" else self._spellings(first)
        return tuple(map(plain, [self.named] if self.named else usual))

    def _spellings(self, spec: Input) -> tuple[str, ...]:
        is_decoder = spec.name == "input_ids" and any(other.name.startswith("encoder") for other in self.inputs)
        return ("decoder_input_ids", spec.name) if is_decoder else (spec.name.removeprefix(ENCODER),)

    def choose(self, names: Iterable[str], where: str) -> dict[str, str]:
        names, chosen = list(names), dict[str, str]()
        needs = {CONTENT: self.wanted} | {spec.name: self._spellings(spec) for spec in self.inputs[1:]}
        for (role, spellings), spec in zip(needs.items(), self.inputs, strict=True):
            for spelling in reversed(spellings):
                chosen |= self.among(names, {role: spelling}, where)
            if role not in chosen and spec.role not in DERIVED:
                raise InputError(
                    f"{where} has no {' or '.join(spellings)} column for the model's input of shape {shown(spec)}, "
                    f"only {listed(names)}. Name the columns after the model's inputs."
                )
        if self.labels:
            chosen |= self.among(names, {LABEL: self.labels}, where)
            if LABEL not in chosen:
                raise InputError(f"{where} has no {self.labels} column, only {listed(names)}. Check --labels.")
        return chosen


class SampleReader:
    def __init__(self, job: Job, source: Source, feeder: TensorFeeder, vocabulary: int | None) -> None:
        self._feeder, self._vocabulary = feeder, vocabulary
        self._inputs = sorted(
            feeder.fed, key=lambda spec: (spec.role not in ("tokens", "embeddings"), spec.role in DERIVED)
        )
        if not self._inputs:
            raise InputError("The model has no inputs to feed. Use --method rtn --no-validate.")
        self._first = self._inputs[0]
        self._columns = InputColumns(
            named=job.column,
            samples=job.samples or 0,
            token_input=self._first.name,
            tensors=True,
            inputs=tuple(self._inputs),
            labels=job.labels,
        )
        self._text = Tokenization(source, feeder, vocabulary, None) if self._first.role == "tokens" else None
        self._longest = min(job.seq_len or DEFAULT_SEQ_LEN, feeder.context_length or 2**31)

    def samples(self, data: Data) -> Iterator[Feed]:
        """One row each or, where the graph's batch is fixed or is not named as one, one run's worth."""
        feeds = (feed for where, record in read_records(data, self._columns) if (feed := self._feed(record, where)))
        batch = (self._first.shape or (1,))[0]
        for feed in feeds:
            if self._feeder.takes_batches:
                for row in range(len(feed[self._first.name])):
                    yield self._unpadded({name: values[row : row + 1] for name, values in feed.items()})
            elif isinstance(batch, int) and batch > 1 and len(feed[self._first.name]) == 1:
                group = [feed, *islice(feeds, batch - 1)]
                if len({tuple(values.shape for values in member.values()) for member in group}) > 1:
                    raise InputError(f"The model takes batches of {batch}, and the rows differ in shape. Pad them.")
                if len(group) == batch:
                    yield {name: np.concatenate([member[name] for member in group]) for name in feed}
            else:
                yield self._unpadded(feed)

    def _feed(self, record: Record, where: str) -> Feed | None:
        record = dict(record, **{self._first.name: record[CONTENT]})
        real = None
        if self._text and isinstance(text := record[CONTENT], str | None):
            if not text or text.isspace():
                return None
            record[self._first.name], real = self._tokenized(self._text, text, where)
        feed: Feed = {}
        for spec in self._inputs:
            if spec.role in DERIVED and (real is not None or record.get(spec.name) is None):
                feed[spec.name] = _derived(spec, feed[self._first.name], real)
            else:
                feed[spec.name] = _fitted(record.get(spec.name), spec, where)
        self._check(feed, where)
        if self._columns.labels:
            feed[LABEL] = _labels(record.get(LABEL), self._columns.labels, feed[self._first.name], where)
        return feed

    def _tokenized(self, tokenization: Tokenization, text: str, where: str) -> tuple[np.ndarray, int]:
        """The ids, padded if the graph's length is fixed, and how many of them are the text's."""
        length = (self._first.shape or ("?",))[-1]
        tokenization.tokenizer.enable_truncation(length if isinstance(length, int) else self._longest)
        ids = tokenization.encoded(text[:PIECE_CHARACTERS], where)
        padding = length - len(ids) if isinstance(length, int) else 0
        return np.pad(ids, (0, padding), constant_values=tokenization.pad or 0), len(ids)

    def _check(self, feed: Feed, where: str) -> None:
        first = feed[self._first.name]
        for spec in self._inputs[1:]:
            shape, is_own = feed[spec.name].shape, spec.name.startswith(ENCODER) == self._first.name.startswith(ENCODER)
            if spec.role in DERIVED and is_own and spec.shape == self._first.shape:
                expected = first.shape
            else:
                expected = first.shape[:1] + shape[1:] if self._feeder.takes_batches else shape
            if shape != expected:
                raise InputError(
                    f"{where} has {spec.name!r} of shape {list(shape)}, and its {self._first.name!r} calls for "
                    f"{list(expected)}. Make them match."
                )
        if self._text and self._first.name.endswith("input_ids"):
            self._text.check_ids(first, where)

    def _unpadded(self, feed: Feed) -> Feed:
        """Padding must not count in statistics, so it is cut off wherever the graph allows a shorter row."""
        for mask in (spec for spec in self._inputs if spec.role == "mask" and spec.shape):
            axis, real = (mask.shape or ())[-1], np.flatnonzero(feed[mask.name].any(axis=0))
            if isinstance(axis, str) and axis != "?" and len(real):
                cut = [spec.name for spec in self._inputs if spec.shape and spec.shape[1:2] == (axis,)]
                if LABEL in feed and feed[LABEL].shape == feed[mask.name].shape:
                    cut.append(LABEL)
                feed = feed | {name: feed[name][:, : real[-1] + 1] for name in cut}
        return feed


def _derived(spec: Input, ids: np.ndarray, real: int | None) -> np.ndarray:
    """`ids` may be embeddings."""
    rows, length = ids.shape[:2]
    positions = np.broadcast_to(np.arange(length), (rows, length))
    values = {"mask": positions < (real or length), "positions": positions, "zeros": 0 * positions}
    return spec.arranged(values[spec.role])


def _fitted(given: Any, spec: Input, where: str) -> np.ndarray:
    """`given` in the input's type and rank. A row may leave out the batch axis, or be flat if its shape is fixed."""
    name = spec.name.removeprefix(ENCODER)
    values = as_array(given)
    if values is None or not values.size:
        raise InputError(f"{where} has no regular array of numbers in {name!r}. The model takes shape {shown(spec)}.")
    found = values.shape
    if spec.shape is not None:
        fixed = [size for size in spec.shape[1:] if isinstance(size, int)]
        if values.ndim <= 1 and 0 < len(fixed) == len(spec.shape) - 1 and values.size == math.prod(fixed):
            values = values.reshape(fixed)
        if values.ndim == len(spec.shape) - 1:
            values = values[None]
        sizes = list(zip(spec.shape, values.shape, strict=False))[values.ndim > len(found) :]
        if values.ndim != len(spec.shape) or any(isinstance(want, int) and want != have for want, have in sizes):
            raise InputError(
                f"{where} has {name!r} of shape {list(found)}, and the model takes {shown(spec)}. "
                "Save it in that shape, with or without the first axis."
            )
    with np.errstate(invalid="ignore", over="ignore"):
        # NumPy's files cannot hold bf16.
        cast = values.astype(np.float32 if spec.dtype.kind == "V" else spec.dtype, copy=False)
    if not (np.isfinite(cast).all() if cast.dtype.kind == "f" else (cast == values).all()):
        raise InputError(f"{where} has a value in {name!r} that is not a finite {spec.dtype}. Correct or remove it.")
    return cast


def _labels(given: Any, column: str, first: np.ndarray, where: str) -> np.ndarray:
    labels = as_array(given)
    if labels is None or not labels.size or (labels % 1).any():
        raise InputError(f"{where} has no class number in {column!r}. Save each label as the index of its output.")
    return labels.astype(np.int64).reshape(len(first) if labels.size % len(first) == 0 else 1, -1)
