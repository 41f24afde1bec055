"""What every reader of data yields: records that hold only the columns in use, each with where it is."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from pipeline.data.cells import OBJECTS, looks_like_ids, parsed, turns_in
from pipeline.streams import Stream
from shards.errors import InputError

CONTENT, MASK = "content", "attention_mask"
ANSWER, CONTEXT, SYSTEM, TOOLS = "the answer", "the context", "the system prompt", "the tools"
HISTORY = "the history"
USUAL_COLUMNS = ("input_ids", "text", "messages")
TURN_COLUMNS = ("conversations", "conversation")
# Where there is none of those, a prompt and its answer.
PROMPT_COLUMNS = ("instruction", "prompt", "question", "query", "input")
ANSWER_COLUMNS = ("output", "completion", "response", "answer", "chosen")
CONTEXT_COLUMNS = ("input", "context")
ROW_LIMIT = 16 * 2**20  # characters or ids
MOST_EMPTY = 1_000_000  # lines or rows, one after another
MOST_STREAMED = 100_000  # rows from a Python iterator, beyond those that --samples asks for
Record = dict[str, Any]
Records = Iterator[tuple[str, Record]]


@dataclass(frozen=True, kw_only=True)
class Columns:
    named: str | None = None
    token_input: str = "input_ids"
    other_inputs: tuple[str, ...] = ()
    tensors: bool = False  # whether numbers are wanted as arrays, not as lists
    samples: int = 0  # that the job asks for
    _id_columns: dict[str, bool] = field(default_factory=dict, compare=False)

    @property
    def wanted(self) -> tuple[str, ...]:
        """Those that can be the content."""
        usual = dict.fromkeys((plain(self.token_input), *USUAL_COLUMNS, *TURN_COLUMNS, *PROMPT_COLUMNS))
        return (plain(self.named),) if self.named else tuple(usual)

    def are_among(self, names: Iterable[str]) -> bool:
        """A prompt's column counts only beside an answer's."""
        found = set(map(plain, names))
        is_alone = not self.named and found.isdisjoint(ANSWER_COLUMNS) and not self.tensors
        return bool(found & set(self.wanted) - set(PROMPT_COLUMNS if is_alone else ()))

    def choose(self, names: Iterable[str], where: str) -> dict[str, str]:
        """The name of the content's column, and those of any that hold a mask, another input or more of a chat."""
        names = list(names)

        def first_of(spellings: Iterable[str]) -> str | None:
            return next((name for name in spellings if name in map(plain, names)), None)

        content = first_of(self.wanted)
        roles = {CONTENT: content, MASK: MASK, SYSTEM: first_of(("system", "system_prompt")), TOOLS: "tools"}
        if content in PROMPT_COLUMNS and not self.named:
            context = first_of(name for name in CONTEXT_COLUMNS if name != content)
            roles |= {ANSWER: first_of(ANSWER_COLUMNS), CONTEXT: context, HISTORY: "history"}
        elif content in ("messages", *TURN_COLUMNS) and (answer := first_of(ANSWER_COLUMNS)):
            roles[ANSWER] = answer
        if content is None or roles.get(ANSWER, "") is None:
            usual = self.wanted if self.named else dict.fromkeys((plain(self.token_input), *USUAL_COLUMNS))
            raise InputError(
                f"{where} has no {' or '.join(usual)} column, only {listed(names)}. Name one with --column."
            )
        named = {role: column for role, column in roles.items() if column}
        return self.among(names, named | {name: name for name in self.other_inputs}, where)

    def with_lists(self, record: Record, chosen: Mapping[str, str], where: str) -> Record:
        """`record`, with the lists that were saved as text read back. `chosen` has the columns' names."""
        for role, cell in record.items():
            if not isinstance(cell, str) or not cell.strip() or role in (CONTEXT, SYSTEM, TOOLS, HISTORY):
                continue
            column = plain(chosen[role])
            if role not in (CONTENT, ANSWER):
                if not (self.tensors or isinstance(record[CONTENT], str)):
                    record[role] = parsed(cell, where)
            elif role == CONTENT and ANSWER not in chosen and self._holds_ids(column, cell):
                record[role] = ids if isinstance(ids := parsed(cell, where), list) or self.tensors else [ids]
            elif column in ("messages", *TURN_COLUMNS) and OBJECTS.match(cell):
                record[role] = parsed(cell, where)
            elif column != "text":
                record[role] = turns_in(cell) or cell
        return record

    def _holds_ids(self, column: str, cell: str) -> bool:
        """A column's first cell decides for all, so that a row of numbers among texts stays text."""
        if column not in self._id_columns:
            is_certain = column in (plain(self.token_input), "input_ids")
            self._id_columns[column] = is_certain or (column != "text" and looks_like_ids(cell, column))
        return self._id_columns[column]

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


RecordReader = Callable[[BinaryIO, str, Columns], Records]


def plain(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().lower())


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
    rows, may_be_endless = 0, isinstance(feeds, Stream) and feeds.may_be_endless
    for number, item in enumerate(feeds, 1):
        where = f"The data's item {number}"
        if not isinstance(item, Mapping | str):
            raise InputError(f"{where} is a {type(item).__name__}. Yield dictionaries from input names to arrays.")
        batch = _unbatched(record_of(item, where, columns), where, columns)
        if (rows := rows + max(1, len(batch))) > MOST_STREAMED + columns.samples and may_be_endless:
            raise InputError(
                f"The data has given {rows:,} rows, and may never end. Too few were usable, or --shuffle is reading "
                "them all. Pass a list, or an iterator that ends."
            )
        yield from ((where, row) for row in batch)


def _unbatched(record: Record, where: str, columns: Columns) -> list[Record]:
    """The rows of a batch of texts or of token ids. A batch of tensors is split later, as its graph allows."""
    content = record[CONTENT]
    arrays = {role: array for role, value in record.items() if (array := as_array(value)) is not None}
    batch: dict[str, Any]
    if isinstance(content, list | tuple) and content and all(isinstance(text, str) for text in content):
        texts = {role: value for role, value in record.items() if isinstance(value, list | tuple) and role != TOOLS}
        batch = texts | {role: np.atleast_1d(array) for role, array in arrays.items()}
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
    chosen = columns.choose(row, where)
    return columns.with_lists({role: row[name] for role, name in chosen.items()}, chosen, where)
