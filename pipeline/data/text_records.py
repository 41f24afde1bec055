"""Read JSON, JSON Lines, CSV and plain text."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, product, tee
from typing import Any, BinaryIO

from pipeline.data.records import ANSWER, CONTENT, MOST_EMPTY, ROW_LIMIT, Columns, Record, Records, plain, record_of
from shards.errors import InputError

DOCUMENT_LIMIT = 256 * 2**20  # bytes in one JSON document, which cannot be streamed
MOST_VALUES, CONTAINER_COST = 32 * 2**20, 4  # in it; a list or an object takes the memory of several
TITLE_LINES = 20
SEPARATORS = ("\x1f", ",", ";", "\t", "|")  # the first is in no text, and so reads a table of one column


def text_lines(file: BinaryIO, label: str, limit: int) -> Iterator[str]:
    return _whole_lines(_line_parts(file, label, limit), label, limit)


def _line_parts(file: BinaryIO, label: str, limit: int) -> Iterator[str]:
    """Lines, with any of over `limit` characters in several parts."""
    text, empty = io.TextIOWrapper(file, encoding="utf-8-sig"), 0
    while line := text.readline(limit):
        if (empty := 0 if line.strip(' \t\n,;|"') else empty + 1) > MOST_EMPTY:
            raise InputError(f"{label} has over {MOST_EMPTY:,} empty lines together. Remove them.")
        yield line


def _whole_lines(parts: Iterable[str], label: str, limit: int) -> Iterator[str]:
    for part in parts:
        if len(part) == limit:
            raise InputError(f"{label} has a line of over {limit:,} characters. Split it into shorter rows.")
        yield part


def parse_json(text: str | bytearray, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{where} is not valid JSON ({cause}). Correct it.") from None


def _from_lines(lines: Iterable[str], label: str, columns: Columns) -> Records:
    for number, line in enumerate(lines, 1):
        if line.strip():
            where = f"{label}, line {number},"
            yield where, record_of(parse_json(line, where), where, columns)


def read_json_lines(file: BinaryIO, label: str, columns: Columns) -> Records:
    return _from_lines(text_lines(file, label, ROW_LIMIT), label, columns)


def read_json(file: BinaryIO, label: str, columns: Columns) -> Records:
    """A list of rows, an object that holds one such list, or JSON Lines, which is often given this suffix."""
    lines, ahead = tee(_line_parts(file, label, ROW_LIMIT))
    opening = list(islice(filter(str.strip, ahead), 2))
    del ahead  # or every later line would be kept for it
    if len(opening) != 1 and all(line.startswith("{") and line.rstrip().endswith("}") for line in opening):
        yield from _from_lines(_whole_lines(lines, label, ROW_LIMIT), label, columns)
        return
    text, values = bytearray(), 0
    for line in lines:
        text += line.encode()
        values += line.count(",") + CONTAINER_COST * (line.count("[") + line.count("{"))
        if len(text) > DOCUMENT_LIMIT or values > MOST_VALUES:
            raise InputError(
                f"{label} is one JSON document of over {DOCUMENT_LIMIT:,} bytes or {MOST_VALUES:,} values. "
                "Use JSON Lines."
            )
    del opening
    rows = parse_json(text, label)
    if isinstance(rows, dict) and not columns.are_among(rows):
        lists = [value for value in rows.values() if isinstance(value, list)]
        rows = lists[0] if len(lists) == 1 else rows
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        where = f"{label}, row {number},"
        yield where, record_of(row, where, columns)


def read_table(file: BinaryIO, label: str, columns: Columns) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    lines = text_lines(file, label, ROW_LIMIT)
    opening = list(islice(lines, TITLE_LINES))
    title_lines, separator, header = find_table(opening, columns.are_among)
    chosen = columns.choose(header, label)
    places, row_length = {role: header.index(name) for role, name in chosen.items()}, 0

    def counted(line: str) -> str:
        """A row can span any number of lines."""
        nonlocal row_length
        if (row_length := row_length + len(line)) > ROW_LIMIT:
            raise InputError(f"{label} has a row of over {ROW_LIMIT:,} characters. Check its quotes, or split it.")
        return line

    reader = csv.reader(map(counted, chain(opening[title_lines + 1 :], lines)), delimiter=separator, strict=True)
    for fields in reader:
        where, row_length = f"{label}, line {title_lines + 1 + reader.line_num},", 0
        if any(field.strip() for field in fields[len(header) :]):
            raise InputError(f"{where} has {len(fields)} fields, and the header {len(header)}. Put the text in quotes.")
        cells: Record = {
            role: fields[place].strip() or None if place < len(fields) else None for role, place in places.items()
        }
        if columns.tensors:
            cells |= {role: _numbers(cell, where) for role, cell in cells.items() if cell and role != CONTENT}
        if cells[CONTENT] or cells.get(ANSWER):
            yield where, columns.with_lists(cells, chosen, where)


def _numbers(cell: str, where: str) -> Any:
    if cell.startswith("["):
        return parse_json(cell, where)
    with suppress(ValueError):
        return float(cell)
    return cell  # its reader refuses it, and names the column


def find_table(opening: list[str], begins_it: Callable[[list[str]], bool]) -> tuple[int, str, list[str]]:
    """The first line whose row begins the table, the separator under which it does, and that row."""
    for index, separator in product(range(min(len(opening), TITLE_LINES)), SEPARATORS):
        with suppress(csv.Error):
            row = next(csv.reader(opening[index:], delimiter=separator, skipinitialspace=True))
            if begins_it(row):
                return index, separator, row
    return 0, ",", next(filter(None, csv.reader(opening)), [])


def read_text(file: BinaryIO, label: str, columns: Columns) -> Records:
    if columns.named and plain(columns.named) != "text" and not columns.tensors:
        raise InputError(f"{label} is plain text, so it has no {columns.named} column. Leave out --column.")
    lines = enumerate(text_lines(file, label, ROW_LIMIT), 1)
    return ((f"{label}, line {number},", {CONTENT: line.strip()}) for number, line in lines)
