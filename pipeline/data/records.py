"""What every reader of data yields: records that hold only the columns in use, each with where it is."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, BinaryIO

import numpy as np

from shards.errors import InputError

CONTENT, MASK = "content", "attention_mask"
USUAL_COLUMNS = ("input_ids", "text", "messages")
ROW_LIMIT = 16 * 2**20  # characters or ids
Record = dict[str, Any]
Records = Iterator[tuple[str, Record]]


@dataclass(frozen=True, kw_only=True)
class Columns:
    named: str | None = None
    token_input: str = "input_ids"
    other_inputs: tuple[str, ...] = ()
    tensors: bool = False  # whether numbers are wanted as arrays, not as lists

    @property
    def wanted(self) -> tuple[str, ...]:
        return (plain(self.named),) if self.named else tuple(dict.fromkeys((plain(self.token_input), *USUAL_COLUMNS)))

    def choose(self, names: Iterable[str], where: str) -> dict[str, str]:
        """The name of the content's column and those of any that hold a mask or another input."""
        names = list(names)
        content = next((name for name in self.wanted if name in map(plain, names)), None)
        if content is None:
            raise InputError(
                f"{where} has no {' or '.join(self.wanted)} column, only {listed(names)}. Name one with --column."
            )
        return self.among(names, {CONTENT: content, MASK: MASK} | {name: name for name in self.other_inputs}, where)

    @staticmethod
    def among(names: list[str], roles: dict[str, str], where: str) -> dict[str, str]:
        """Each role's column as `names` spells it, if it is there."""
        chosen = {}
        for role, column in roles.items():
            found = [name for name in names if plain(name) == plain(column)]
            if len(found) > 1:
                raise InputError(f"{where} has the columns {found}, which differ only in spelling. Keep one.")
            if found:
                chosen[role] = found[0]
        return chosen


Reader = Callable[[BinaryIO, str, Columns], Records]


def plain(column: str) -> str:
    return column.strip().lower()


def listed(columns: list[str]) -> list[str]:
    """As many, and as much of each, as a message has room for."""
    return [name[:40] for name in columns[:20]]


def as_array(given: Any) -> np.ndarray | None:
    """None unless it is a regular array of numbers."""
    if hasattr(given, "detach"):  # a torch tensor may need gradients, lie on a GPU, or be bf16
        given = given.detach().cpu()
        given = given.float() if given.is_floating_point() else given
    with suppress(ValueError, TypeError):
        array = np.asarray(given)
        return array if array.dtype.kind in "biuf" else None
    return None


def from_python(feeds: Any, columns: Columns) -> Records:
    """From an iterable of feed dictionaries, or a reader with onnxruntime's `get_next()`."""
    items = takewhile(bool, iter(feeds.get_next, None)) if hasattr(feeds, "get_next") else feeds
    for number, item in enumerate(items, 1):
        where = f"The data's item {number}"
        if not isinstance(item, Mapping | str):
            raise InputError(f"{where} is a {type(item).__name__}. Yield dictionaries from input names to arrays.")
        yield from ((where, row) for row in _unbatched(record_of(item, where, columns), where, columns))


def _unbatched(record: Record, where: str, columns: Columns) -> list[Record]:
    """The rows of a batch of texts or of token ids. A batch of tensors is split later, as its graph allows."""
    content = record[CONTENT]
    arrays = {role: array for role, value in record.items() if (array := as_array(value)) is not None}
    batch: dict[str, Any]
    if isinstance(content, list | tuple) and content and all(isinstance(text, str) for text in content):
        batch = {CONTENT: content} | {role: np.atleast_1d(array) for role, array in arrays.items()}
    elif columns.tensors or CONTENT not in arrays:
        return [record]
    elif arrays[CONTENT].ndim > 1:
        batch = {role: np.atleast_1d(array).tolist() for role, array in arrays.items()}
    else:
        return [{role: array.tolist() for role, array in arrays.items()}]
    size = len(batch[CONTENT])
    for role, rows in batch.items():
        if len(rows) != size:
            raise InputError(f"{where} is a batch of {size} rows, and its {role!r} has {len(rows)}. Make them match.")
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def record_of(row: Any, where: str, columns: Columns) -> Record:
    """A row is a mapping from columns, or is the content itself."""
    if not isinstance(row, Mapping):
        return {CONTENT: row}
    return {role: row[name] for role, name in columns.choose(row, where).items()}
