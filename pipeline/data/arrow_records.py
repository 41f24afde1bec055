"""Read Parquet and Arrow files."""

from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from pipeline.data.records import Columns, Record, Records
from shards.errors import InputError

ROWS_AT_ONCE, TENSORS_AT_ONCE = 64, 8


def read_parquet(file: BinaryIO, label: str, columns: Columns) -> Records:
    with pa.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
        chosen = columns.choose(table.schema_arrow.names, label)
        at_once = TENSORS_AT_ONCE if columns.tensors else ROWS_AT_ONCE
        read = partial(table.iter_batches, at_once, columns=list(dict.fromkeys(chosen.values())), use_threads=False)
        batches = chain.from_iterable(read([group]) for group in range(table.num_row_groups))
        yield from _from_batches(batches, chosen, label, columns.tensors)


def read_arrow(file: BinaryIO, label: str, columns: Columns) -> Records:
    is_file_format = file.read(6) == b"ARROW1"
    file.seek(0)
    with (pa.ipc.open_file if is_file_format else pa.ipc.open_stream)(file) as reader:
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file_format else reader
        yield from _from_batches(batches, columns.choose(reader.schema.names, label), label, columns.tensors)


def _from_batches(batches: Iterable[pa.RecordBatch], chosen: dict[str, str], label: str, tensors: bool) -> Records:
    def rows_of(part: pa.RecordBatch) -> Iterable[Record]:
        if not tensors:
            return part.select(list(chosen.values())).rename_columns(list(chosen)).to_pylist()
        return (
            {role: _tensor(part[name][at : at + 1], name) for role, name in chosen.items()} for at in range(len(part))
        )

    slices = (batch.slice(start, ROWS_AT_ONCE) for batch in batches for start in range(0, len(batch), ROWS_AT_ONCE))
    return ((f"{label}, row {number},", row) for number, row in enumerate(chain.from_iterable(map(rows_of, slices)), 1))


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
