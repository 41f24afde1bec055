"""Find users' data files, and stream their records."""

import bz2
import csv
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Mapping
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
from fsspec.utils import glob_translate

from pipeline.data.arrow_records import read_arrow, read_parquet
from pipeline.data.records import Columns, RecordReader, Records, from_python
from pipeline.data.text_records import read_json, read_json_lines, read_table, read_text
from pipeline.job import Data
from pipeline.redaction import redacted
from pipeline.storage.folders import Folder
from pipeline.storage.locations import open_folder
from shards.errors import InputError

READERS: dict[str, RecordReader] = {
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".arrows": read_arrow,
    ".feather": read_arrow,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".txt": read_text,
}
DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pa.CompressedInputStream(file, "zstd"),
}
# Hidden files, markers, and what the `datasets` library and people keep beside the rows.
LITTER = re.compile(r"(^|/)([._]|cache-[^/]*\.arrow$|(dataset_\w+|state)\.json$|(readme|license)[^/]*$)", re.IGNORECASE)
UNREADABLE = (pa.ArrowException, OSError, EOFError, csv.Error, lzma.LZMAError, zlib.error)


def read_records(data: Data, columns: Columns) -> Records:
    """Each record, with where it is."""
    if not isinstance(data, str):
        yield from from_python(data, columns)
        return
    folder, names = find_files(data, READERS)
    for name in names:
        yield from read_file(folder, name, columns, READERS)


def read_file(folder: Folder, name: str, columns: Columns, readers: Mapping[str, RecordReader]) -> Records:
    label, (kind, compression) = folder.label(name), suffixes(name)
    try:
        with folder.open(name) as stored:
            file = DECOMPRESSORS[compression](stored) if compression else stored
            yield from readers[kind](file, label, columns)
    except UnicodeDecodeError:
        raise InputError(f"{label} is not UTF-8 text. Save it again as UTF-8.") from None
    except UNREADABLE as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{label} cannot be read as {kind[1:]} ({cause}). Copy or save it again.") from None


def find_files(url: str, formats: Collection[str]) -> tuple[Folder, list[str]]:
    folder = open_folder(url)
    parent, name = folder.split()
    if parent.size(name) is not None:
        if suffixes(name)[0] not in formats:
            raise InputError(f"{folder.label()} is not a kind of data that can be read. Use {', '.join(formats)}.")
        return parent, [name]
    names, pattern = folder.listing(deep=True), ""
    while not names and re.search(r"[*?[]", folder.label()):
        folder, part = folder.split()
        pattern = f"{part}/{pattern}" if pattern else part
    if pattern:
        matches = re.compile(glob_translate(pattern)).match
        names = {name: size for name, size in folder.listing(deep="/" in pattern).items() if matches(name)}
    usable = [name for name in names if suffixes(name)[0] in formats and not LITTER.search(name)]
    if not usable:
        raise InputError(f"There is no data at {redacted(url)}. Pass a {', '.join(formats)} file, folder or glob.")
    kinds = sorted({suffixes(name)[0] for name in usable})
    if len(kinds) > 1 and not pattern:
        raise InputError(
            f"{folder.label()} holds {' and '.join(kinds)} files. Choose with a glob, such as *{kinds[0]}."
        )
    # A data set's test split sorts before its training split, and is the last that should be calibrated on.
    return folder, sorted(usable, key=lambda name: (not re.search(r"(^|/)train\b", name), name))


def would_read(url: str, file: Folder) -> bool:
    """Whether a file at that place would be taken for more of the data at `url`, which is a folder or a glob."""
    data = open_folder(url)
    if not re.search(r"[*?[]", data.label()) or data.listing():
        return data.contains(file) and not LITTER.search(file.address.removeprefix(f"{data.address}/"))
    return re.match(glob_translate(data.address), file.address) is not None


def suffixes(name: str) -> tuple[str, str]:
    """The format's, and the compression's if there is one."""
    path = PurePosixPath(redacted(name).lower())  # a signed link has a query after its name
    return (path.with_suffix("").suffix, path.suffix) if path.suffix in DECOMPRESSORS else (path.suffix, "")
