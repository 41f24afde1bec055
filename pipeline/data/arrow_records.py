"""Read Parquet and Arrow files."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from pipeline.data.arrow_limits import check_arrow, expanded_size, rows_at_once
from pipeline.data.records import ROW_LIMIT, Columns, Record, Records
from shards.errors import InputError

ROWS_AT_ONCE, TENSORS_AT_ONCE = 64, 8
SMALL_CHUNK = 2**24


def read_parquet(file: BinaryIO, label: str, columns: Columns) -> Records:
    metadata = pa.parquet.read_metadata(file)
    chosen = columns.choose(metadata.schema.to_arrow_schema().names, label)
    names, most = list(dict.fromkeys(chosen.values())), TENSORS_AT_ONCE if columns.tensors else ROWS_AT_ONCE
    paths = [metadata.schema.column(at).path for at in range(metadata.num_columns)]
    leaves = [at for at, path in enumerate(paths) if any(f"{path}.".startswith(f"{name}.") for name in names)]
    # A text that is stored once stays so, until the size of its row has been checked.
    shared = [paths[at] for at in leaves if _may_repeat(metadata, at)]
    options = {"metadata": metadata, "read_dictionary": shared, "buffer_size": 2**20, "pre_buffer": False}

    def batches(table: pa.parquet.ParquetFile) -> Iterator[pa.RecordBatch]:
        for index, group in enumerate(map(metadata.row_group, range(metadata.num_row_groups))):
            at_once = rows_at_once([*map(group.column, leaves)], group.num_rows, most, label)
            yield from table.iter_batches(at_once, [index], names, use_threads=False)

    with pa.parquet.ParquetFile(file, **options) as table:
        yield from _from_batches(batches(table), chosen, label, columns)


def _may_repeat(metadata: pa.parquet.FileMetaData, leaf: int) -> bool:
    """Whether it is a small column of texts, each of which can stand for any number of copies."""
    chunks = (metadata.row_group(index).column(leaf) for index in range(metadata.num_row_groups))
    is_text = metadata.schema.column(leaf).physical_type == "BYTE_ARRAY"
    return is_text and any(chunk.has_dictionary_page and chunk.total_compressed_size < SMALL_CHUNK for chunk in chunks)


def read_arrow(file: BinaryIO, label: str, columns: Columns) -> Records:
    check_arrow(file, label)
    is_file_format = file.read(6) == b"ARROW1"
    file.seek(0)
    with (pa.ipc.open_file if is_file_format else pa.ipc.open_stream)(file) as reader:
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file_format else reader
        yield from _from_batches(batches, columns.choose(reader.schema.names, label), label, columns)


def _from_batches(batches: Iterable[pa.RecordBatch], chosen: dict[str, str], label: str, columns: Columns) -> Records:
    number = 0
    for batch in batches:
        named = batch.select(list(chosen.values())).rename_columns(list(chosen))
        for start in range(0, len(named), ROWS_AT_ONCE):
            for row in _rows(named.slice(start, ROWS_AT_ONCE), chosen, columns.tensors):
                number += 1
                where = f"{label}, row {number},"
                if row is None:
                    raise InputError(f"{where} is over {ROW_LIMIT:,} long. Split it into shorter rows.")
                yield where, columns.with_lists(row, chosen, where)


def _rows(part: pa.RecordBatch, chosen: dict[str, str], tensors: bool) -> Iterator[Record | None]:
    """None in place of one that is too long. Python's objects are many times the size of Arrow's."""
    if tensors:
        for at in range(len(part)):
            yield {role: _tensor(part[role][at : at + 1], name) for role, name in chosen.items()}
    elif max(map(expanded_size, part.columns)) <= ROW_LIMIT:
        yield from ({role: _without_nulls(value) for role, value in row.items()} for row in part.to_pylist())
    elif len(part) == 1:
        yield None
    else:
        for at in range(len(part)):
            yield from _rows(part.slice(at, 1), chosen, tensors)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys that any has, and a chat template would take those as present."""
    if isinstance(value, dict):
        kept = {"content"} if "role" in value else set()
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key in kept}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return list(map(_without_nulls, value))
    return value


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
