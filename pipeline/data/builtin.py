"""The rows that need no data: the built-in text or, for a model that cannot read it, seeded random tokens."""

import json
import math
import random
from collections import Counter, deque
from contextlib import suppress
from functools import cached_property
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.data.conversations import Conversation
from pipeline.job import DEFAULT_TOKENS, GATE_TOKENS
from pipeline.models.source import TOKENIZER_FILE, Source
from shards.errors import InputError
from shards.inputs.feeder import Feeder
from shards.inputs.token_feeder import TOKENS, marked, unmarked

if TYPE_CHECKING:
    from pipeline.data.tokens import Tokenization

TEXT_FOLDER = files("pipeline.data") / "builtin_text"
LABEL, HELD_BACK = "The built-in text", "held_back.jsonl"
MOST_BYTES_PER_TOKEN = 20  # beyond it, the tokenizer drops what it does not know
SHORTEST_EXCERPT = 96
SHORTEST_REST = 16  # of a passage that a row has cut short; fewer tokens are dropped
COMMONEST_SHARE = 0.5  # of one token in the text, above which the tokenizer does not know its words


class BuiltIn:
    """Its rows all have `length` tokens."""

    def __init__(self, source: Source, feeder: Feeder, vocabulary: int | None, length: int) -> None:
        self._source, self._feeder, self._vocabulary, self._length = source, feeder, vocabulary, length

    @cached_property
    def _held_back(self) -> list[np.ndarray]:
        """Raises `InputError` if the tokenizer is damaged, or is another model's."""
        return self._passages(HELD_BACK) if TOKENIZER_FILE in self._source.companions else []

    @cached_property
    def is_text(self) -> bool:
        """Whether the model has a tokenizer that can spell the text."""
        with suppress(InputError):
            return _is_spelt(self._held_back)
        return False

    @property
    def tokenizer_size(self) -> int:
        return self._tokenization.tokenizer.get_vocab_size()

    @property
    def has_own_tokenizer(self) -> bool:
        """One that reaches only half of the model's tokens was not made for it."""
        return self.is_text and self.tokenizer_size > (self._vocabulary or 0) / 2

    def calibration_rows(self, count: int | None, shuffle: int | None) -> list[np.ndarray]:
        """By default, enough for a default calibration. There are fewer than `count` if the text runs out."""
        count = count or math.ceil(DEFAULT_TOKENS / self._length)
        # A damaged tokenizer is an error here, since random tokens would quietly give a worse model.
        if not _is_spelt(self._held_back):
            return self._random_rows(count, seed=1 + (shuffle or 0))
        passages = self._passages("calibration.jsonl")
        if shuffle is not None:
            random.Random(shuffle).shuffle(passages)
        rows = self._packed(_excerpts(passages, count * (self._length + SHORTEST_REST)))
        return list(map(unmarked, rows[:count]))

    def gate_rows(self) -> list[np.ndarray]:
        count = math.ceil(GATE_TOKENS / self._length)
        return self._packed(self._held_back)[:count] if self.is_text else self._random_rows(count, seed=0)

    def _random_rows(self, count: int, seed: int) -> list[np.ndarray]:
        return list(np.random.default_rng(seed).integers(0, self._vocabulary, (count, self._length), np.int32))

    @cached_property
    def _tokenization(self) -> Tokenization:
        from pipeline.data.tokens import Tokenization  # Arrow and the tokenizer are slow to import

        return Tokenization(self._source, self._feeder, self._vocabulary, None)

    def _passages(self, name: str) -> list[np.ndarray]:
        lines = (TEXT_FOLDER / name).read_bytes().splitlines()
        return [self._tokenized(json.loads(line)) for line in lines]

    def _tokenized(self, passage: dict[str, Any]) -> np.ndarray:
        if messages := passage.get("messages"):
            row = self._tokenization.answers_marked(f"{self._conversation(messages)}\n\n", messages, LABEL)
        else:
            row = marked(self._tokenization.encoded(f"{passage['text']}\n\n", LABEL), is_scored=True)
        ids = row[TOKENS]
        if self._vocabulary and ids.max(initial=0) >= self._vocabulary:
            raise InputError(
                f"{self._source.folder.label(TOKENIZER_FILE)} gives the token id {ids.max()}, outside the model's "
                f"vocabulary of {self._vocabulary}. Replace it with the model's own, or pass --calibration DATA."
            )
        return row

    def _conversation(self, messages: list[dict[str, Any]]) -> str:
        """Some templates take no system message, and a base model has no template."""
        for turns in (messages, [turn for turn in messages if turn["role"] != "system"]):
            with suppress(InputError):
                text = self._tokenization.chat.render(Conversation(turns), LABEL)
                if messages[-1]["content"] in text:
                    return text
        return "\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in messages)

    def _packed(self, passages: list[np.ndarray]) -> list[np.ndarray]:
        """Full rows, of several passages each. Every other row starts where a passage does, and the rest anywhere."""
        length, waiting, rows = self._length, deque(passages), list[np.ndarray]()
        opening = marked(self._tokenization.opening[: length - 1], is_scored=False)
        row = opening[:0]
        while waiting:
            row = np.concatenate([row, waiting.popleft()])
            if len(row) >= length:
                rows.append(row[:length])
                if len(row) >= length + SHORTEST_REST:
                    waiting.insert(len(rows) % 2, np.concatenate([opening, row[length:]]))
                row = row[:0]
        return rows or [np.resize(row, length)]


def _excerpts(passages: list[np.ndarray], tokens: int) -> list[np.ndarray]:
    """An equal share of each passage, to make up `tokens`. The starts of many teach more than the whole of a few."""
    lengths = np.array([len(passage) for passage in passages])
    shares = range(SHORTEST_EXCERPT, lengths.max())
    share = next((share for share in shares if np.minimum(lengths, share).sum() >= tokens), None)
    return [passage[:share] for passage in passages]


def _is_spelt(passages: list[np.ndarray]) -> bool:
    counts = Counter(token for passage in passages for token in passage[TOKENS].tolist())
    keeps_the_text = counts.total() * MOST_BYTES_PER_TOKEN >= len((TEXT_FOLDER / HELD_BACK).read_bytes())
    return keeps_the_text and max(counts.values()) <= COMMONEST_SHARE * counts.total()
