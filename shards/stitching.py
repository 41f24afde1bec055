"""Stream tensors into aligned data files, and write the graph last."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import BinaryIO, Protocol

import onnx_ir as ir
import xxhash

from algorithms.tiles import tiles
from shards.graph import external_tensor, inline_tensor, name_of, stored
from shards.tensors import INLINE_LIMIT, Reader, Stored

GRAPH_FILE = "model.onnx"
DATA_FILES = "model.onnx.*.data"
PAGE = 4096
FILE_CAP = 2_000_000_000  # a larger tensor gets a file to itself
CHUNK = 8 * 2**20


class Destination(Protocol):
    def create(self, name: str) -> AbstractContextManager[BinaryIO]: ...

    def rename(self, name: str, new_name: str) -> None: ...


@dataclass(frozen=True)
class Written:
    bytes: int
    xxh128: str


def stitched_size(model: ir.Model) -> int:
    """The size of the output's tensors, padding included, and about that of its graph."""
    sizes = [tensor.nbytes for tensor in _tensors(model).values()]
    nodes = sum(ir.serde.serialize_node(node).ByteSize() for node in model.graph)
    return sum(size if size <= INLINE_LIMIT else _aligned(size) for size in sizes) + 2 * nodes


def stitch(
    model: ir.Model,
    solved: Mapping[str, Stored],
    source: Reader,
    solutions: Reader,
    destination: Destination,
    file_cap: int = FILE_CAP,
) -> dict[str, Written]:
    """Write the rewritten `model`, taking the initializers named in `solved` from `solutions`.

    Data files are named after their content, so a new model never overwrites the data of the one it replaces.
    """
    large = []
    for value, tensor in _tensors(model).items():
        if (place := solved.get(name_of(value))) is not None:
            origin = Stored(name_of(value), tensor.dtype.numpy(), tuple(tensor.shape.numpy()), tensor.nbytes)
            origin, reader = replace(origin, location=place.location, offset=place.offset), solutions
        else:
            origin, reader = stored(value), source
        if origin.nbytes > INLINE_LIMIT:
            large.append((value, origin, reader))
        else:
            value.const_value = ir.serde.deserialize_tensor(inline_tensor(origin, reader.raw(origin).tobytes()))

    files = {}
    for offsets in _lay_out([origin.nbytes for _, origin, _ in large], file_cap):
        members = [(*large[index], offset) for index, offset in offsets.items()]
        written = _write(destination, "unnamed.data", _chunks(members))
        name = DATA_FILES.replace("*", written.xxh128[:12])
        destination.rename("unnamed.data", name)
        files[name] = written
        for value, origin, _, offset in members:
            value.const_value = external_tensor(origin, name, offset)
    files[GRAPH_FILE] = _write(destination, GRAPH_FILE, [ir.to_proto(model).SerializeToString()])
    return files


def _tensors(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    """Initializers in the order of their first use, so that a runtime reads the files front to back."""
    used = (value for node in model.graph.all_nodes() for value in node.inputs if value and value.is_initializer())
    values = dict.fromkeys([*used, *model.graph.initializers.values()])
    return {v: v.const_value for v in values if v.const_value is not None and not v.const_value.dtype.is_string()}


def _aligned(offset: int) -> int:
    return -(-offset // PAGE) * PAGE


def _lay_out(sizes: list[int], file_cap: int) -> list[dict[int, int]]:
    """For each file, the offset of each tensor in it, by the tensor's index."""
    files: list[dict[int, int]] = []
    end = 0
    for index, size in enumerate(sizes):
        if not files or _aligned(end) + size > file_cap:
            files.append({})
            end = 0
        files[-1][index] = _aligned(end)
        end = _aligned(end) + size
    return files


def _chunks(members: list[tuple[ir.Value, Stored, Reader, int]]) -> Iterator[bytes | memoryview]:
    end = 0
    for _, tensor, reader, offset in members:
        yield bytes(offset - end)
        for part in tiles(tensor.nbytes, CHUNK):
            yield reader.raw(tensor, part.start, part.stop).data
        end = offset + tensor.nbytes


def _write(destination: Destination, name: str, chunks: Iterable[bytes | memoryview]) -> Written:
    digest, size = xxhash.xxh3_128(), 0
    with destination.create(name) as file:
        for chunk in chunks:
            file.write(chunk)
            digest.update(chunk)
            size += len(chunk)
    return Written(size, digest.hexdigest())
