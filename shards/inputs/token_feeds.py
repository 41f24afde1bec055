"""How to feed a language model when all one has is token ids."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from shards.errors import RUN_REMEDY

Role = Literal["tokens", "embeddings", "mask", "positions", "zeros", "cache", "cached", "kept", "adapter", "given"]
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
class Input:
    name: str
    role: Role
    dtype: np.dtype
    empty_shape: tuple[int, ...] = ()  # of a cache or an adapter, for one row
    present: str | None = None  # the output that continues a cache
    shape: tuple[int | str, ...] | None = None  # as declared, of an input that samples hold whole
    batch_axis: int | None = None  # of a cache
    axes: tuple[int, ...] | None = None  # where they are not [rows, tokens]: the sizes, with 0 for those two

    def empty(self, rows: int) -> np.ndarray:
        shape = [size * rows if axis == self.batch_axis else size for axis, size in enumerate(self.empty_shape)]
        return np.zeros(shape, self.dtype)

    def arranged(self, values: np.ndarray) -> np.ndarray:
        """`[rows, tokens]` as the input takes them. In text, every axis of a position has the same number."""
        if self.role == "kept":  # how many of the last positions are to be predicted, or which
            length = values.shape[1]
            return (
                np.arange(length, dtype=self.dtype)
                if self.axes == (0,)
                else np.full(self.axes or (), length, self.dtype)
            )
        if self.axes == (0,):
            values = values[0]
        elif self.axes:
            values = np.broadcast_to(values, (*self.axes[:-2], *values.shape))
        return values.astype(self.dtype, order="C")


@dataclass(frozen=True)
class Decoder:
    inputs: tuple[Input, ...]
    output: str
    context_length: int | None
    fixed_length: int | None  # of a graph exported with static shapes
    takes_batches: bool = False
    start_token: int | None = None  # what an encoder-decoder's decoder reads in place of the first token
    selections: tuple[str, ...] = ()  # the values in which the graph keeps only its last positions

    @property
    def caches(self) -> dict[str, str]:
        """Each cache input's matching output; empty unless all have one."""
        caches = [spec for spec in self.inputs if spec.role == "cache"]
        pairs = {spec.name: spec.present for spec in caches if spec.present}
        return pairs if len(pairs) == len(caches) else {}

    def named(self, *roles: Role) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.inputs if spec.role in roles)

    def remedy(self, ids: np.ndarray) -> str:
        """What to try if the runtime refuses these rows."""
        return RUN_REMEDY

    def feeds(
        self,
        ids: np.ndarray,
        wanted: Collection[str] | None = None,
        past: Mapping[str, np.ndarray] | None = None,
        past_length: int = 0,
    ) -> dict[str, np.ndarray]:
        """Graph inputs for one or more unpadded rows of `ids`, which follow `past_length` cached tokens."""
        ids = np.atleast_2d(ids)
        count, total = len(ids), past_length + ids.shape[1]
        rows = {
            "tokens": token_ids(ids),
            "mask": np.ones((count, total)),
            "positions": np.tile(np.arange(past_length, total), (count, 1)),
            "zeros": np.zeros(ids.shape),
            "kept": np.zeros(ids.shape),
            "cached": np.array([past_length > 0]),
        }
        feeds = {}
        for spec in self.inputs:
            if wanted is not None and spec.name not in wanted:
                continue
            if spec.name in (ids.dtype.names or ()):
                feeds[spec.name] = ids[spec.name].astype(spec.dtype)
            elif spec.role in ("cache", "adapter"):
                feeds[spec.name] = past[spec.name] if past and spec.role == "cache" else spec.empty(count)
            else:
                feeds[spec.name] = spec.arranged(rows[spec.role])
        if self.start_token is not None and not past_length and "input_ids" in feeds:
            feeds["input_ids"][:, 0] = self.start_token
        return feeds
