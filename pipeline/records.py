"""Stream Arrow record batches from users' data files."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import BinaryIO

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet
from fsspec.compression import compr
from fsspec.utils import glob_translate, infer_compression

from pipeline.storage import Folder, open_folder, redacted
from shards.errors import InputError

IDS, MASK, TEXT = "input_ids", "attention_mask", "text"
JSON_TYPES = {IDS: pa.list_(pa.int64()), TEXT: pa.string()}
ROW_LIMIT = 16 * 2**20  # bytes in a line of JSON
ROWS_AT_ONCE = 64


def record_batches(url: str) -> Iterator[tuple[str, pa.RecordBatch]]:
    """Batches of `input_ids` (with any `attention_mask`) or of `text`, each with its file's label."""
    folder, names = _files(url)
    for name in names:
        label = folder.label(name)
        try:
            with (
                folder.open(name) as stored,
                compr[infer_compression(redacted(name).lower())](stored, mode="rb") as file,
            ):
                for batch in READERS[_suffix(name)](file, label):
                    yield label, batch.rename_columns([_plain(column) for column in batch.column_names])
        except (pa.ArrowException, OSError, EOFError, ValueError, RecursionError) as error:
            cause = " ".join(str(error).split())[:200]
            kind = "JSON Lines, one object a line" if READERS[_suffix(name)] is _json_lines else _suffix(name)[1:]
            raise InputError(f"{label} cannot be read as {kind} ({cause}). Save it again, in UTF-8.") from None


def _files(url: str) -> tuple[Folder, list[str]]:
    folder = open_folder(url)
    parent, name = folder.split()
    if parent.size(name) is not None:
        if _suffix(name) not in READERS:
            raise InputError(f"{folder.label()} is not a kind of data that can be read. Use {', '.join(READERS)}.")
        return parent, [name]
    names, pattern = folder.listing(deep=True), ""
    while not names and re.search(r"[*?[]", folder.label()):
        folder, part = folder.split()
        pattern = f"{part}/{pattern}" if pattern else part
    if pattern:
        matches = re.compile(glob_translate(pattern)).match
        names = {name: size for name, size in folder.listing(deep="/" in pattern).items() if matches(name)}
    # Hidden files, markers such as _SUCCESS and a dataset's JSON descriptions hold no rows.
    usable = [name for name in names if _suffix(name) in READERS and not re.search(r"(^|/)[._]", name)]
    usable = [name for name in usable if _suffix(name) != ".json"] or usable
    if not usable:
        raise InputError(f"There is no data at {redacted(url)}. Pass a {', '.join(READERS)} file, folder or glob.")
    return folder, sorted(usable)


def _suffix(name: str) -> str:
    path = PurePosixPath(redacted(name).lower())  # a signed link has a query after its name
    return (path.with_suffix("") if infer_compression(path.name) else path).suffix


def _plain(column: str) -> str:
    return column.strip().lower()


def _needed(columns: Iterable[str], label: str) -> list[str]:
    columns = list(columns)
    for wanted in ((IDS, MASK), (TEXT,)):
        found = [column for column in columns if _plain(column) in wanted]
        plain = [_plain(column) for column in found]
        if len(set(plain)) < len(plain):
            raise InputError(f"{label} has the columns {found}, which differ only in spelling. Keep one.")
        if wanted[0] in plain:
            return found
    raise InputError(f"{label} has no {IDS} or {TEXT} column, only {columns[:20]}. Rename the one to use.")


def _parquet(file: BinaryIO, label: str) -> Iterator[pa.RecordBatch]:
    with pa.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
        columns = _needed(table.schema_arrow.names, label)
        for group in range(table.num_row_groups):
            yield from table.iter_batches(ROWS_AT_ONCE, [group], columns, use_threads=False)


def _arrow(file: BinaryIO, label: str) -> Iterator[pa.RecordBatch]:
    is_file_format = file.read(6) == b"ARROW1"
    file.seek(0)
    with (pa.ipc.open_file if is_file_format else pa.ipc.open_stream)(file) as reader:
        columns = _needed(reader.schema.names, label)
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file_format else reader:
            for start in range(0, len(batch), ROWS_AT_ONCE):
                yield batch.select(columns).slice(start, ROWS_AT_ONCE)


def _json_lines(file: BinaryIO, label: str) -> Iterator[pa.RecordBatch]:
    lines = _lines(file, label)
    options = None
    while group := [line for _, line in zip(range(ROWS_AT_ONCE), lines, strict=False)]:
        if options is None:
            first = json.loads(group[0])
            if not isinstance(first, dict):
                raise ValueError("its first line is not an object")
            # Naming the columns keeps the types of all the others from mattering.
            types = pa.RecordBatch.from_pylist([{name: first[name] for name in _needed(first, label)}]).schema
            schema = pa.schema([(field.name, JSON_TYPES.get(_plain(field.name), field.type)) for field in types])
            options = pa.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
        content = "".join(group).encode()
        reading = pa.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
        yield from pa.json.read_json(io.BytesIO(content), reading, options).to_batches()


def _lines(file: BinaryIO, label: str) -> Iterator[str]:
    text = io.TextIOWrapper(file, encoding="utf-8-sig")
    while line := text.readline(ROW_LIMIT):
        if len(line) == ROW_LIMIT:
            raise InputError(f"{label} has a line of over {ROW_LIMIT >> 20} MiB. Split it into shorter rows.")
        if line.strip():
            yield line


READERS = {
    ".parquet": _parquet,
    ".arrow": _arrow,
    ".arrows": _arrow,
    ".feather": _arrow,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_lines,
}
