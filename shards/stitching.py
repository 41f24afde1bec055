"""Stream tensors into aligned data files, and point the graph at them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import onnx_ir as ir
import xxhash

from algorithms.compute.tiles import tiles
from shards.errors import DamagedError, InputError
from shards.graph.onnx_graph import external_tensor, inline_tensor, name_of, stored
from shards.readahead import ahead
from shards.tensors import INLINE_LIMIT, Reader, TensorRef

PAGE = 4096
CHUNK = 8 * 2**20


@dataclass(frozen=True)
class Piece:
    """A tensor and its offset in an output file. It comes from the solutions if it has a digest, else the source."""

    tensor: TensorRef
    offset: int
    narrowed: bool  # from fp32 to fp16, on its way

    @property
    def written(self) -> TensorRef:
        tensor = self.tensor
        return replace(tensor, dtype=np.dtype(np.float16), nbytes=tensor.nbytes // 2) if self.narrowed else tensor


@dataclass(frozen=True)
class Origins:
    source: Reader
    solutions: Reader

    def contents(self, pieces: Sequence[Piece]) -> Iterator[Iterator[memoryview]]:
        """Each piece's chunks, to be taken in order. Reads run ahead across pieces, since most tensors are small."""

        def fetch(wanted: tuple[TensorRef, slice]) -> memoryview:
            tensor, part = wanted
            return (self.solutions if tensor.digest else self.source).raw(tensor, part.start, part.stop).data

        parts = ((piece.tensor, part) for piece in pieces for part in tiles(piece.tensor.nbytes, CHUNK))
        with closing(ahead(fetch, parts, max(1, self.source.reads_ahead, self.solutions.reads_ahead))) as chunks:
            for piece in pieces:
                yield _checked(piece, islice(chunks, -(-piece.tensor.nbytes // CHUNK)))


def _checked(piece: Piece, chunks: Iterator[memoryview]) -> Iterator[memoryview]:
    tensor, digest = piece.tensor, xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
        yield _narrowed(chunk, tensor.name) if piece.narrowed else chunk
    if tensor.digest not in (None, digest.hexdigest()):
        raise DamagedError(tensor.location)


def stitched_size(model: ir.Model, in_fp16: bool) -> int:
    """The size of the output's tensors, padding included, and about that of its graph."""
    sizes = [t.nbytes // 2 if in_fp16 and t.dtype == ir.DataType.FLOAT else t.nbytes for t in _tensors(model).values()]
    nodes = sum(ir.serde.serialize_node(node).ByteSize() for node in model.graph)
    return sum(size if size <= INLINE_LIMIT else _aligned(size) for size in sizes) + 2 * nodes


def lay_out(
    model: ir.Model, solved: Mapping[str, TensorRef], narrowed: Collection[str], origins: Origins, file_cap: int
) -> list[list[Piece]]:
    """Put the small tensors into `model`, and divide the others among files. One over the cap gets its own."""
    files: list[list[Piece]] = []
    small: dict[ir.Value, Piece] = {}
    end = 0
    for value, tensor in _tensors(model).items():
        if (place := solved.get(name_of(value))) is None:
            origin = stored(value)
        else:
            origin = replace(place, name=name_of(value), dtype=tensor.dtype.numpy(), shape=tuple(tensor.shape.numpy()))
        piece = Piece(origin, _aligned(end), value.name in narrowed)
        value.dtype = ir.DataType.from_numpy(piece.written.dtype)
        if piece.written.nbytes <= INLINE_LIMIT:
            if origin.inline is None or piece.narrowed:
                small[value] = piece
            continue
        if not files or piece.offset + piece.written.nbytes > file_cap:
            files.append([])
            piece = replace(piece, offset=0)
        files[-1].append(piece)
        end = piece.offset + piece.written.nbytes
    for (value, piece), chunks in zip(small.items(), origins.contents([*small.values()]), strict=True):
        value.const_value = ir.serde.deserialize_tensor(inline_tensor(piece.written, b"".join(chunks)))
    return files


def file_content(pieces: Sequence[Piece], origins: Origins) -> Iterator[bytes | memoryview]:
    end = 0
    for piece, chunks in zip(pieces, origins.contents(pieces), strict=True):
        yield bytes(piece.offset - end)
        yield from chunks
        end = piece.offset + piece.written.nbytes


def graph_content(model: ir.Model, files: Sequence[tuple[str, Sequence[Piece]]]) -> bytes:
    for name, pieces in files:
        for piece in pieces:
            model.graph.initializers[piece.tensor.name].const_value = external_tensor(piece.written, name, piece.offset)
    return ir.to_proto(model).SerializeToString()


def _narrowed(chunk: memoryview, name: str) -> memoryview:
    try:
        with np.errstate(over="raise"):
            return np.frombuffer(chunk, np.float32).astype(np.float16).view(np.uint8).data
    except FloatingPointError:
        raise InputError(f"The tensor {name!r} is too large for fp16. Leave out --dtype.") from None


def _tensors(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    """Initializers in the order of their first use, so that a runtime reads the files front to back."""
    used = (value for node in model.graph.all_nodes() for value in node.inputs if value and value.is_initializer())
    values = dict.fromkeys([*used, *model.graph.initializers.values()])
    return {v: v.const_value for v in values if v.const_value is not None and not v.const_value.dtype.is_string()}


def _aligned(offset: int) -> int:
    return -(-offset // PAGE) * PAGE
