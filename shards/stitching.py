"""Stream tensors into aligned data files, and point the graph at them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir
import xxhash

from algorithms.tiles import tiles
from shards.errors import DamagedError
from shards.graph import external_tensor, inline_tensor, name_of, stored
from shards.readahead import ahead
from shards.tensors import INLINE_LIMIT, Reader, Stored

PAGE = 4096
FILE_CAP = 2_000_000_000  # a larger tensor gets a file to itself
CHUNK = 8 * 2**20


@dataclass(frozen=True)
class Piece:
    """A tensor and its offset in an output file. It comes from the solutions if it has a digest, else the source."""

    tensor: Stored
    offset: int


@dataclass(frozen=True)
class Origins:
    source: Reader
    solutions: Reader

    def chunks(self, tensor: Stored) -> Iterator[memoryview]:
        reader = self.solutions if tensor.digest else self.source
        parts = tiles(tensor.nbytes, CHUNK)

        def fetch(part: slice) -> memoryview:
            return reader.raw(tensor, part.start, part.stop).data

        digest = xxhash.xxh3_64()
        for chunk in ahead(fetch, parts) if len(parts) > 1 else map(fetch, parts):
            digest.update(chunk)
            yield chunk
        if tensor.digest not in (None, digest.hexdigest()):
            raise DamagedError(tensor.location)


def stitched_size(model: ir.Model) -> int:
    """The size of the output's tensors, padding included, and about that of its graph."""
    sizes = [tensor.nbytes for tensor in _tensors(model).values()]
    nodes = sum(ir.serde.serialize_node(node).ByteSize() for node in model.graph)
    return sum(size if size <= INLINE_LIMIT else _aligned(size) for size in sizes) + 2 * nodes


def lay_out(model: ir.Model, solved: Mapping[str, Stored], origins: Origins) -> list[list[Piece]]:
    """Put the small tensors into `model`, and divide the others among files. `solved` has the new initializers."""
    files: list[list[Piece]] = []
    end = 0
    for value, tensor in _tensors(model).items():
        if (place := solved.get(name_of(value))) is None:
            origin = stored(value)
        else:
            origin = replace(place, name=name_of(value), dtype=tensor.dtype.numpy(), shape=tuple(tensor.shape.numpy()))
        if origin.nbytes <= INLINE_LIMIT:
            value.const_value = ir.serde.deserialize_tensor(inline_tensor(origin, b"".join(origins.chunks(origin))))
            continue
        if not files or _aligned(end) + origin.nbytes > FILE_CAP:
            files.append([])
            end = 0
        files[-1].append(Piece(origin, _aligned(end)))
        end = _aligned(end) + origin.nbytes
    return files


def file_content(pieces: Sequence[Piece], origins: Origins) -> Iterator[bytes | memoryview]:
    end = 0
    for piece in pieces:
        yield bytes(piece.offset - end)
        yield from origins.chunks(piece.tensor)
        end = piece.offset + piece.tensor.nbytes


def graph_content(model: ir.Model, files: Sequence[tuple[str, Sequence[Piece]]]) -> bytes:
    for name, pieces in files:
        for piece in pieces:
            model.graph.initializers[piece.tensor.name].const_value = external_tensor(piece.tensor, name, piece.offset)
    return ir.to_proto(model).SerializeToString()


def _tensors(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    """Initializers in the order of their first use, so that a runtime reads the files front to back."""
    used = (value for node in model.graph.all_nodes() for value in node.inputs if value and value.is_initializer())
    values = dict.fromkeys([*used, *model.graph.initializers.values()])
    return {v: v.const_value for v in values if v.const_value is not None and not v.const_value.dtype.is_string()}


def _aligned(offset: int) -> int:
    return -(-offset // PAGE) * PAGE
