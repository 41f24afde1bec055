"""How to feed a language model when all one has is token ids."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from shards.inputs.feeder import Feeder, Input

EMBEDDINGS = "inputs_embeds"
TOKENS = "token id"  # the field of a row that also holds other inputs' values
SCORED = "is scored"  # the field of a row that says which of its tokens the gate compares predictions of


def token_ids(row: np.ndarray) -> np.ndarray:
    """A row is token ids or, where the data has columns for other inputs, a record for each token."""
    return row[TOKENS] if row.dtype.names else row


def as_records(fields: Mapping[str, np.ndarray]) -> np.ndarray:
    """A row, from arrays that each have an entry for every token."""
    row = np.empty(len(fields[TOKENS]), [(name, values.dtype, values.shape[1:]) for name, values in fields.items()])
    for name, values in fields.items():
        row[name] = values
    return row


def marked(ids: ArrayLike, is_scored: bool) -> np.ndarray:
    row = np.empty(np.shape(ids), [(TOKENS, np.int32), (SCORED, bool)])
    row[TOKENS], row[SCORED] = ids, is_scored
    return row


def is_marked(row: np.ndarray) -> bool:
    return SCORED in (row.dtype.names or ())


def unmarked(row: np.ndarray) -> np.ndarray:
    return row[TOKENS].copy() if is_marked(row) else row


@dataclass(frozen=True)
class TokenFeeder(Feeder):
    """A sample is an unpadded row of token ids."""

    predicts_tokens = True
    start_token: int | None = None  # what an encoder-decoder's decoder reads in place of the first token

    def _feed(self, spec: Input, samples: np.ndarray, past_length: int) -> np.ndarray:
        rows = np.atleast_2d(samples)
        count, total = len(rows), past_length + rows.shape[1]
        if spec.name in (rows.dtype.names or ()):
            return rows[spec.name].astype(spec.dtype)
        match spec.role:
            case "cache" | "adapter":
                return spec.empty(count)
            case "mask":
                return spec.arranged(np.ones((count, total)))
            case "positions":
                return spec.arranged(np.tile(np.arange(past_length, total), (count, 1)))
            case "zeros" | "kept":
                return spec.arranged(np.zeros(rows.shape))
        assert spec.role == "tokens", spec.name
        ids = spec.arranged(token_ids(rows))
        if self.start_token is not None and not past_length and spec.name == "input_ids":
            ids[:, 0] = self.start_token
        return ids
