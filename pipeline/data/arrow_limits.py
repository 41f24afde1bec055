"""Keep a small Parquet or Arrow file from growing to gigabytes as it is decoded."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from shards.errors import InputError

HARMLESS_BYTES, MOST_GROWTH = 2**28, 1000
BYTES_PER_VALUE = 12  # with its levels of nesting
BATCH_BYTES = 2**26
SCANNED_BYTES = 2**24  # a larger Arrow file is not small
TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
FRAME_STARTS = (0xFD2FB528, 0x184D2204)  # of Zstandard and LZ4


def rows_at_once(chunks: Sequence[pa.parquet.ColumnChunkMetaData], rows: int, most: int, label: str) -> int:
    """For the chosen columns of one row group. No row's length is known before it is decoded, only their sum."""
    decoded = sum(chunk.total_uncompressed_size + BYTES_PER_VALUE * chunk.num_values for chunk in chunks)
    _check_growth(decoded, sum(chunk.total_compressed_size for chunk in chunks), label)
    if any("DELTA_BYTE_ARRAY" in chunk.encodings for chunk in chunks):  # a text may be the one before it, for no bytes
        return 1
    return max(1, min(most, BATCH_BYTES * rows // max(decoded, 1)))


def check_arrow(file: BinaryIO, label: str) -> None:
    """Each compressed buffer starts on a multiple of 8, with its full length and then its frame."""
    content = file.read(SCANNED_BYTES)
    file.seek(0)
    if len(content) < SCANNED_BYTES:
        words = np.frombuffer(content, "<i8", len(content) // 8)
        lengths = words[:-1][np.isin(words[1:] & 0xFFFFFFFF, FRAME_STARTS)]
        _check_growth(int(lengths[(lengths > 0) & (lengths < 2**48)].sum()), len(content), label)


def _check_growth(decoded: int, stored: int, label: str) -> None:
    if decoded > max(HARMLESS_BYTES, MOST_GROWTH * stored):
        raise InputError(
            f"{label} has {stored:,} bytes that would be decoded into {decoded:,} at once. "
            "Save it with shorter rows, or fewer in each group."
        )


def expanded_size(array: pa.Array) -> int:
    """Its characters and numbers, counting a text that is stored once each time that it is used."""
    if isinstance(array, pa.ExtensionArray):
        return expanded_size(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return int(_lengths(array.dictionary).take(array.indices).sum().as_py() or 0)
    if isinstance(array, pa.StructArray):
        return sum(map(expanded_size, array.flatten()))
    if hasattr(array, "flatten") and not isinstance(array, pa.MapArray):
        return expanded_size(array.flatten())
    return int(_lengths(array).sum().as_py() or 0) if array.type in TEXT_TYPES else len(array)


def _lengths(array: pa.Array) -> pa.Array:
    return pa.compute.binary_length(array) if array.type in TEXT_TYPES else pa.repeat(1, len(array))
