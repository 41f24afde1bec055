"""Turn records into unpadded rows of token ids."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from pipeline.data.chat import ChatTemplate
from pipeline.data.conversations import Conversation, Message, conversation_in, text_of
from pipeline.data.datafiles import read_records
from pipeline.data.records import CONTENT, MASK, MOST_EMPTY, ROW_LIMIT, Columns, Record
from pipeline.job import Data
from pipeline.models.source import TOKENIZER_FILE, Source
from shards.errors import InputError
from shards.inputs.feeder import Feeder
from shards.inputs.token_feeder import SCORED, TOKENS, as_records, marked, token_ids, unmarked

PIECE_CHARACTERS = 2**19
BY_COLUMN = ("positions", "zeros", "given")


class Tokenization:
    def __init__(
        self, source: Source, feeder: Feeder, vocabulary: int | None, column: str | None, samples: int = 0
    ) -> None:
        self._source = source
        self._vocabulary = vocabulary
        self._columns = Columns(
            named=column,
            samples=samples,
            token_input=next(iter(feeder.named("tokens")), "input_ids"),
            other_inputs=tuple(spec.name for spec in feeder.inputs if spec.role in BY_COLUMN and not spec.axes),
        )
        self._required = feeder.named("given")

    def documents(self, data: Data, marks_answers: bool = False) -> Iterator[np.ndarray]:
        """With `marks_answers`, a conversation says which of its tokens the gate is to score."""
        unusable = 0
        for where, record in read_records(data, self._columns):
            if (unusable := unusable + 1) > MOST_EMPTY:
                raise InputError(f"{where} follows {MOST_EMPTY:,} rows of under two tokens. Pass other data.")
            for row in self._documents_in(record, where):
                unusable = 0 if len(row) > 1 else unusable
                self.check_ids(token_ids(row), where)
                yield row if marks_answers else unmarked(row)

    def _documents_in(self, record: Record, where: str) -> Iterator[np.ndarray]:
        content = record[CONTENT]
        if conversation := conversation_in(record, where):
            content = self._text_of(conversation, where)
            if len(content) <= PIECE_CHARACTERS and not self._required:
                yield self.answers_marked(content, conversation.messages, where)
                return
        if not isinstance(content, str | list | None):
            raise InputError(f"{where} holds a {type(content).__name__}. Save text, token ids or a list of messages.")
        if not content or (isinstance(content, str) and content.isspace()):
            return
        if len(content) > ROW_LIMIT:
            raise InputError(f"{where} is over {ROW_LIMIT:,} long. Split it into shorter rows.")
        if isinstance(content, str):
            for piece in _pieces(content):
                yield self._with_inputs(self.encoded(piece, where).astype(np.int32), record, where)
            return
        ids = _whole_numbers(content, where)
        kept = self._real_tokens(ids, record, where)
        self.check_ids(ids[kept], where)  # before int32 can hide a fault
        yield self._with_inputs(ids.astype(np.int32), record, where)[kept]

    def _text_of(self, conversation: Conversation, where: str) -> str:
        """A prompt that holds special tokens has been through a template already."""
        if (text := conversation.as_text) is None:
            return self.chat.render(conversation, where)
        special = (token.content for token in self.tokenizer.get_added_tokens_decoder().values() if token.special)
        prompt = text_of(conversation.messages[0])
        is_templated = prompt.lstrip().startswith(tuple(special))
        return text if is_templated or not self.chat.exists else self.chat.render(conversation, where)

    def opening_length(self, document: np.ndarray) -> int:
        """How many of its first tokens are those that the model expects every row to start with."""
        ids = token_ids(document)
        with suppress(InputError):  # token ids need no tokenizer
            if len(self.opening) and np.array_equal(ids[: len(self.opening)], self.opening):
                return len(self.opening)
        return int(ids[0] == self._start)

    def check_ids(self, ids: np.ndarray, where: str) -> None:
        wrong = ids[(ids < 0) | (ids >= (self._vocabulary or 2**31))]
        if len(wrong):
            raise InputError(
                f"{where} has the token id {wrong[0]}, outside the model's vocabulary of {self._vocabulary}. "
                "Tokenize it with this model's tokenizer."
            )

    def _real_tokens(self, ids: np.ndarray, record: Record, where: str) -> np.ndarray | slice:
        if record.get(MASK) is None:
            return self._unpadded(ids)
        mask = _whole_numbers(record[MASK], where)
        if len(mask) != len(ids):
            raise InputError(f"{where} has {len(ids)} ids with a mask of {len(mask)}. Make them match.")
        return mask != 0

    def _with_inputs(self, ids: np.ndarray, record: Record, where: str) -> np.ndarray:
        names = [name for name in self._columns.other_inputs if record.get(name) is not None or name in self._required]
        if not names or not len(ids):
            return ids
        fields = {TOKENS: ids}
        for name in names:
            try:
                fields[name] = np.array(record[name], np.float32).reshape(len(ids), *np.shape(record[name])[1:])
            except KeyError, TypeError, ValueError:
                raise InputError(
                    f"{where} needs a column {name!r} with numbers for each of its {len(ids)} tokens, as the model "
                    "takes that input. Add it, or use --method rtn --no-validate."
                ) from None
        return as_records(fields)

    def encoded(self, text: str, where: str) -> np.ndarray:
        encoding, first = self._encoding(text, where)
        return np.array(encoding.ids[first:], np.int64)

    def answers_marked(self, text: str, messages: Sequence[Message], where: str) -> np.ndarray:
        """Of a conversation's `text`, only the answers are scored: chat models predict the rest wildly."""
        encoding, first = self._encoding(text, where)
        # The template ends the conversation, so any end token that the tokenizer adds is left out.
        own = slice(first, len(encoding) - [*reversed(encoding.special_tokens_mask), 0].index(0))
        row, ends = marked(encoding.ids[own], False), np.array([end for _, end in encoding.offsets[own]])
        searched = 0
        for turn in messages:
            content = text_of(turn).strip()
            if (start := text.find(content, searched)) >= 0:
                searched = start + len(content)
                row[SCORED] |= (turn["role"] == "assistant") & (ends > start) & (ends <= searched)
        return row

    def _encoding(self, text: str, where: str) -> tuple[Encoding, int]:
        """With the index of the first token to keep."""
        tokenizer = self.tokenizer
        try:
            encoding = tokenizer.encode(text)
        except TypeError, UnicodeError:
            raise InputError(
                f"{where} has half of a surrogate pair, which is not text. Correct or remove it."
            ) from None
        except Exception as error:  # the library has no class of its own
            raise InputError(
                f"{where} cannot be spelt by the model's tokenizer ({error}). Pass data that can."
            ) from None
        ids = encoding.ids
        # The text may already open with the start token that the tokenizer adds.
        doubled = len(ids) > 1 and encoding.special_tokens_mask[0] and ids[0] == ids[1]
        return encoding, 1 if doubled else 0

    @cached_property
    def opening(self) -> np.ndarray:
        """The special tokens that the tokenizer puts before every text."""
        encoding, _ = self._encoding("a", "A letter")
        return np.array(encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)], np.int32)

    @cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self._source)

    def _unpadded(self, ids: np.ndarray) -> slice:
        real = np.flatnonzero(ids != self.pad)
        if not len(real):
            return slice(0)
        # Where one token both pads and starts a text, the last of the leading run is real.
        start = max(0, real[0] - (self.pad == self._start))
        return slice(start, real[-1] + 1)

    @cached_property
    def pad(self) -> int | None:
        configured = self._source.setting("pad_token_id")
        token = self._source.config("tokenizer_config.json").get("pad_token")
        if configured is not None or not token or TOKENIZER_FILE not in self._source.companions:
            return configured
        return self.tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token)

    @cached_property
    def _start(self) -> int | None:
        return self._source.setting("bos_token_id")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        label = self._source.folder.label(TOKENIZER_FILE)
        if TOKENIZER_FILE not in self._source.companions:
            raise InputError(f"The data is text, but there is no {label}. Add it, or pass token ids.")
        try:
            tokenizer = Tokenizer.from_buffer(self._source.companions[TOKENIZER_FILE])
        except ValueError as error:
            raise InputError(f"{label} cannot be read ({error}). Copy it again, or pass token ids.") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer


def _pieces(text: str) -> Iterator[str]:
    """The tokenizer takes hundreds of bytes for each character, so a very long text is cut, best at a space."""
    start = 0
    while len(text) - start > PIECE_CHARACTERS:
        limit = start + PIECE_CHARACTERS
        space = text.rfind(" ", limit - PIECE_CHARACTERS // 2, limit)
        yield text[start : (start := limit if space < 0 else space)]
    yield text[start:]


def _whole_numbers(values: Any, where: str) -> np.ndarray:
    with suppress(ValueError):
        array = np.array(values)
        # Tokenizers that return tensors wrap each row in a batch of one.
        array = array[0] if array.ndim == 2 and len(array) == 1 else array
        if array.ndim == 1 and array.dtype.kind in "biuf" and (np.abs(array) < 2**62).all() and not (array % 1).any():
            return array.astype(np.int64)
    raise InputError(f"{where} has a list that is not of whole numbers. Save token ids, text or a list of messages.")
