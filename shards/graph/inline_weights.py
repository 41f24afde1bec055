"""Read a graph file, and step over the weights inside it.

Protobuf can only parse a whole message, which would take twice the model's size in memory.
"""

import io
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import BytesValue

from shards.tensors import INLINE_LIMIT

# A field begins with its number and its wire type. Only a delimited one has a length.
VARINT, DELIMITED, FIXED_BYTES = 0, 2, {1: 8, 5: 4}
GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
LONGEST_VARINT = 10
Span = tuple[int, int]


def without_weights(file: BinaryIO, file_name: str) -> bytes:
    """The graph with its inline weights turned into byte ranges of its own file, which workers can then fetch."""
    whole, has_weights = (0, file.seek(0, io.SEEK_END)), False
    try:
        rest, graphs = _apart(file, whole, GRAPH)
        model = onnx.ModelProto.FromString(rest)
        for graph in graphs:
            rest, initializers = _apart(file, graph, INITIALIZER)
            model.graph.MergeFromString(rest)
            for initializer in initializers:
                rest, contents = _apart(file, initializer, RAW_DATA)
                tensor = model.graph.initializer.add()
                tensor.MergeFromString(rest)
                for start, stop in contents[-1:]:
                    if stop - start > INLINE_LIMIT:
                        _point_at(tensor, file_name, start, stop - start)
                        has_weights = True
                    else:
                        tensor.raw_data = _read(file, (start, stop))
    except DecodeError:
        has_weights = False  # `graph.load` explains it
    return bytes(model.SerializeToString()) if has_weights else _read(file, whole)


def without_fields(content: bytes, outer: int, inner: Iterable[int]) -> bytes:
    """Any protobuf message, without the texts in some `inner` fields of its field `outer`. Raises `DecodeError`."""
    file, kept, end = io.BytesIO(content), [], 0
    for first, span in list(_fields(file, (0, len(content)), outer)):
        part = _read(file, span)
        for number in inner:
            part, _ = _apart(io.BytesIO(part), (0, len(part)), number)
        # This message's only field is number 1, and its first byte says so.
        length_and_part = BytesValue(value=part).SerializeToString()[1:] or b"\0"
        kept += [content[end : first + 1], length_and_part]
        end = span[1]
    return b"".join([*kept, content[end:]])


def _point_at(tensor: onnx.TensorProto, file_name: str, offset: int, length: int) -> None:
    tensor.raw_data = b""  # the helper insists on one
    onnx.external_data_helper.set_external_data(tensor, file_name, offset, length)
    tensor.ClearField("raw_data")


def _apart(file: BinaryIO, message: Span, number: int) -> tuple[bytes, list[Span]]:
    """A message without the fields of one number, and where those fields' contents are."""
    kept, found, start = [], [], message[0]
    for first, content in _fields(file, message, number):
        kept.append((start, first))
        found.append(content)
        start = content[1]
    return b"".join(_read(file, span) for span in [*kept, (start, message[1])]), found


def _fields(file: BinaryIO, message: Span, number: int) -> Iterator[tuple[int, Span]]:
    """Where each delimited field of that number begins, and its content."""
    at, end = message
    while at < end:
        file.seek(at)
        field, kind = divmod(_varint(file), 8)
        if kind not in (VARINT, DELIMITED, *FIXED_BYTES) or not field:
            raise DecodeError
        value = FIXED_BYTES.get(kind) or _varint(file)
        start = file.tell()
        first, at = at, start + value * (kind != VARINT)
        if at > end:
            raise DecodeError
        if (field, kind) == (number, DELIMITED):
            yield first, (start, at)


def _varint(file: BinaryIO) -> int:
    value = 0
    for place in range(LONGEST_VARINT):
        for byte in file.read(1):
            value |= (byte & 127) << 7 * place
            if byte < 128:
                return value
    raise DecodeError


def _read(file: BinaryIO, span: Span) -> bytes:
    file.seek(span[0])
    return file.read(span[1] - span[0])
