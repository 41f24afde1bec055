"""One reader for each format. Each yields records that hold only the columns in use, with where they are."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice, takewhile
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from shards.errors import InputError

CONTENT, MASK = "content", "attention_mask"
USUAL_COLUMNS = ("input_ids", "text", "messages")
ROW_LIMIT = 16 * 2**20  # characters or ids
DOCUMENT_LIMIT = 256 * 2**20  # characters in one JSON document, which cannot be streamed
ROWS_AT_ONCE, TENSORS_AT_ONCE = 64, 8
TITLE_LINES = 20
SEPARATORS = (",", ";", "\t", "|")
NO_SEPARATOR = "\x1f"
Record = dict[str, Any]
Records = Iterator[tuple[str, Record]]


@dataclass(frozen=True)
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
            shown = [name[:40] for name in names[:20]]
            raise InputError(f"{where} has no {' or '.join(self.wanted)} column, only {shown}. Name one with --column.")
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


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{where} is not valid JSON ({cause}). Correct it.") from None


def plain(column: str) -> str:
    return column.strip().lower()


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
    items = takewhile(bool, (feeds.get_next() for _ in count())) if hasattr(feeds, "get_next") else feeds
    for number, item in enumerate(items, 1):
        where = f"The data's item {number}"
        if not isinstance(item, Mapping | str):
            raise InputError(f"{where} is a {type(item).__name__}. Yield dictionaries from input names to arrays.")
        record = _from_json(item, where, columns)[1]
        arrays = {role: array for role, value in record.items() if (array := as_array(value)) is not None}
        texts = record[CONTENT] if isinstance(record[CONTENT], list | tuple) else ()
        if texts and all(isinstance(text, str) for text in texts):
            rows = zip(texts, *arrays.values(), strict=False)
            yield from ((where, dict(zip([CONTENT, *arrays], row, strict=True))) for row in rows)
        elif columns.tensors or CONTENT not in arrays:
            yield where, record
        else:
            batch = [array if arrays[CONTENT].ndim > 1 else array[None] for array in arrays.values()]
            for row in zip(*(np.atleast_1d(array).tolist() for array in batch), strict=False):
                yield where, dict(zip(arrays, row, strict=True))


def _tensor(cell: pa.Array, name: str) -> Any:
    """A column's one row: as an array if it is one, since Python's lists of a picture are slow and large."""
    if isinstance(cell.type, pa.FixedShapeTensorType) and not cell.null_count:
        stored = cell.storage.flatten().to_numpy(zero_copy_only=False).reshape(cell.type.shape)
        order = cell.type.permutation or list(range(stored.ndim))
        # pyarrow writes the inverse of the permutation that Arrow's specification means, so it may be either.
        if order != np.argsort(order).tolist():
            raise InputError(
                f"The column {name!r} has tensors with the permutation {order}, which writers disagree on. "
                "Save it from np.ascontiguousarray(...)."
            )
        return stored.transpose(order)
    values, shape = cell.storage if isinstance(cell, pa.ExtensionArray) else cell, []
    while hasattr(values, "value_lengths") or isinstance(values, pa.FixedSizeListArray):
        lengths = pa.compute.list_value_length(values).unique()
        if len(lengths) != 1 or values.null_count:
            return None
        shape.append(lengths[0].as_py())
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(shape) if shape else cell[0].as_py()


def _from_batches(batches: Iterable[pa.RecordBatch], chosen: dict[str, str], label: str, tensors: bool) -> Records:
    def rows_of(part: pa.RecordBatch) -> Iterable[Record]:
        if not tensors:
            return part.select(list(chosen.values())).rename_columns(list(chosen)).to_pylist()
        return (
            {role: _tensor(part[name][at : at + 1], name) for role, name in chosen.items()} for at in range(len(part))
        )

    slices = (batch.slice(start, ROWS_AT_ONCE) for batch in batches for start in range(0, len(batch), ROWS_AT_ONCE))
    return ((f"{label}, row {number},", row) for number, row in enumerate(chain.from_iterable(map(rows_of, slices)), 1))


def _parquet(file: BinaryIO, label: str, columns: Columns) -> Records:
    with pa.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
        chosen = columns.choose(table.schema_arrow.names, label)
        at_once = TENSORS_AT_ONCE if columns.tensors else ROWS_AT_ONCE
        read = partial(table.iter_batches, at_once, columns=list(dict.fromkeys(chosen.values())), use_threads=False)
        batches = chain.from_iterable(read([group]) for group in range(table.num_row_groups))
        yield from _from_batches(batches, chosen, label, columns.tensors)


def _arrow(file: BinaryIO, label: str, columns: Columns) -> Records:
    is_file_format = file.read(6) == b"ARROW1"
    file.seek(0)
    with (pa.ipc.open_file if is_file_format else pa.ipc.open_stream)(file) as reader:
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file_format else reader
        yield from _from_batches(batches, columns.choose(reader.schema.names, label), label, columns.tensors)


def text_lines(file: BinaryIO, label: str, limit: int) -> Iterator[str]:
    text = io.TextIOWrapper(file, encoding="utf-8-sig")
    while line := text.readline(limit):
        if len(line) == limit:
            raise InputError(f"{label} has a line of over {limit:,} characters. Split it into shorter rows.")
        yield line


def _from_json(row: Any, where: str, columns: Columns) -> tuple[str, Record]:
    if not isinstance(row, Mapping):
        return where, {CONTENT: row}
    return where, {role: row[name] for role, name in columns.choose(row, where).items()}


def _from_lines(lines: Iterable[str], label: str, columns: Columns) -> Records:
    for number, line in enumerate(lines, 1):
        if line.strip():
            where = f"{label}, line {number},"
            yield _from_json(parse_json(line, where), where, columns)


def _json_lines(file: BinaryIO, label: str, columns: Columns) -> Records:
    return _from_lines(text_lines(file, label, ROW_LIMIT), label, columns)


def _json(file: BinaryIO, label: str, columns: Columns) -> Records:
    """A list of rows, an object that holds one such list, or JSON Lines, which is often given this suffix."""
    lines = text_lines(file, label, DOCUMENT_LIMIT)
    opening = list(islice(filter(str.strip, lines), 2))
    if len(opening) != 1 and all(line.startswith("{") and line.rstrip().endswith("}") for line in opening):
        yield from _from_lines(chain(opening, lines), label, columns)
        return
    text = io.StringIO()
    for line in chain(opening, lines):
        if text.tell() + text.write(line) > DOCUMENT_LIMIT:
            raise InputError(f"{label} is one JSON document of over {DOCUMENT_LIMIT:,} characters. Use JSON Lines.")
    rows = parse_json(text.getvalue(), label)
    if isinstance(rows, dict) and not set(map(plain, rows)) & set(columns.wanted):
        lists = [value for value in rows.values() if isinstance(value, list)]
        rows = lists[0] if len(lists) == 1 else rows
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield _from_json(row, f"{label}, row {number},", columns)


def _table(file: BinaryIO, label: str, columns: Columns) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    lines = text_lines(file, label, ROW_LIMIT)
    opening = list(islice(lines, TITLE_LINES))
    title_lines, separator, header = _find_header(opening, columns)
    places = {role: header.index(name) for role, name in columns.choose(header, label).items()}
    reader = csv.reader(chain(opening[title_lines + 1 :], lines), delimiter=separator, strict=True)
    for fields in reader:
        where = f"{label}, line {title_lines + 1 + reader.line_num},"
        if any(field.strip() for field in fields[len(header) :]):
            raise InputError(f"{where} has {len(fields)} fields, and the header {len(header)}. Put the text in quotes.")
        cells = {
            role: fields[place].strip()
            for role, place in places.items()
            if place < len(fields) and fields[place].strip()
        }
        is_list = plain(header[places[CONTENT]]) in (plain(columns.token_input), "input_ids", "messages")
        if CONTENT in cells:
            yield (
                where,
                {
                    role: _cell(cell, where, columns.tensors and role != CONTENT, is_list)
                    for role, cell in cells.items()
                },
            )


def _cell(text: str, where: str, is_number: bool, is_list: bool) -> Any:
    if is_number and not text.startswith("["):
        with suppress(ValueError):
            return float(text)
        return text  # its reader refuses it, and names the column
    return parse_json(text, where) if is_list or is_number else text


def _find_header(opening: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The first line that names a wanted column, under the separator that makes it do so."""
    for index, line in enumerate(opening):
        for separator in (NO_SEPARATOR, *SEPARATORS):
            with suppress(csv.Error):
                header = next(csv.reader([line], delimiter=separator))
                if set(map(plain, header)) & set(columns.wanted):
                    return index, separator, header
    return 0, ",", next(filter(None, csv.reader(opening)), [])


def _text(file: BinaryIO, label: str, columns: Columns) -> Records:
    lines = enumerate(text_lines(file, label, ROW_LIMIT), 1)
    return ((f"{label}, line {number},", {CONTENT: line.strip()}) for number, line in lines)


READERS: dict[str, Reader] = {
    ".parquet": _parquet,
    ".arrow": _arrow,
    ".arrows": _arrow,
    ".feather": _arrow,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".txt": _text,
}
