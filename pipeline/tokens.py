"""Turn records into unpadded rows of token ids."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from pipeline.records import IDS, MASK, TEXT, record_batches
from pipeline.source import Source
from shards.errors import InputError

TOKENIZER_FILE = "tokenizer.json"


class Tokenization:
    def __init__(self, source: Source, vocabulary: int | None) -> None:
        self._source = source
        self._vocabulary = vocabulary

    def documents(self, url: str) -> Iterator[np.ndarray]:
        for label, batch in record_batches(url):
            for ids in self._given(batch, label) if IDS in batch.column_names else self._encoded(batch, label):
                wrong = ids[(ids < 0) | (ids >= (self._vocabulary or 2**31))]
                if len(wrong):
                    raise InputError(
                        f"{label} has the token id {wrong[0]}, outside the model's vocabulary of {self._vocabulary}. "
                        "Tokenize it with this model's tokenizer."
                    )
                yield ids.astype(np.int32)

    def _encoded(self, batch: pa.RecordBatch, label: str) -> Iterator[np.ndarray]:
        for text in batch[TEXT].to_pylist():
            if not isinstance(text, str | None):
                raise InputError(f"The {TEXT} column of {label} holds {batch[TEXT].type}. Save it as strings.")
            if text and not text.isspace():
                yield np.array(self._tokenizer.encode(text).ids, np.int64)

    def _given(self, batch: pa.RecordBatch, label: str) -> Iterator[np.ndarray]:
        rows = _integer_rows(batch, IDS, label)
        masks = _integer_rows(batch, MASK, label) if MASK in batch.column_names else [None] * len(rows)
        for ids, mask in zip(rows, masks, strict=True):
            if ids is None:
                continue
            if mask is not None and len(mask) != len(ids):
                raise InputError(f"{label} has a row of {len(ids)} ids with a mask of {len(mask)}. Make them match.")
            yield self._unpadded(ids) if mask is None else ids[mask != 0]

    def _unpadded(self, ids: np.ndarray) -> np.ndarray:
        real = np.flatnonzero(ids != self._pad)
        if not len(real):
            return ids[:0]
        # Where one token both pads and starts a text, the last of the leading run is real.
        start = max(0, real[0] - (self._pad == self._start))
        return ids[start : real[-1] + 1]

    @cached_property
    def _pad(self) -> int | None:
        configured = self._source.setting("pad_token_id")
        token = self._source.config("tokenizer_config.json").get("pad_token")
        if configured is not None or not token or TOKENIZER_FILE not in self._source.companions:
            return configured
        return self._tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token)

    @cached_property
    def _start(self) -> int | None:
        return self._source.setting("bos_token_id")

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        label = self._source.folder.label(TOKENIZER_FILE)
        if TOKENIZER_FILE not in self._source.companions:
            raise InputError(f"The data is text, but there is no {label}. Add it, or pass an {IDS} column.")
        try:
            tokenizer = Tokenizer.from_buffer(self._source.companions[TOKENIZER_FILE])
        except ValueError as error:
            raise InputError(f"{label} cannot be read ({error}). Copy it again, or pass an {IDS} column.") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer


def _integer_rows(batch: pa.RecordBatch, column: str, label: str) -> list[np.ndarray | None]:
    try:
        rows = batch[column].cast(pa.large_list(pa.int64()))
        return [row.values.to_numpy() if row.is_valid else None for row in rows]
    except pa.ArrowException:
        raise InputError(
            f"The {column} column of {label} holds {batch[column].type}, or has gaps. Save lists of whole numbers."
        ) from None
