"""References to tensors, and reading them by byte range."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import xxhash

from shards.errors import DamagedError
from shards.readahead import ahead
from shards.recipes import Replayer, recipe_at

# Shape inference cannot see into external data, so tensors up to this size are kept in the graph.
INLINE_LIMIT = 1024
SMALL_BYTES = 16 * 2**20


class Files(Protocol):
    @property
    def reads_ahead(self) -> int:
        """How many more reads than threads to keep going, so that a remote store's delay overlaps computing."""

    def read_range(self, name: str, offset: int, length: int) -> np.ndarray:
        """Exactly `length` bytes of a file, as uint8."""


@dataclass(frozen=True)
class TensorRef:
    """Where a tensor's bytes are: in a data file, behind a recipe, or (from a model with inline weights) right here."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    nbytes: int
    location: str = ""
    offset: int = 0
    inline: bytes | None = field(default=None, repr=False)
    digest: str | None = None  # of a solved tensor
    row_bytes: int | None = None  # from one row to the next, if it is only some columns of what is stored


class Reader:
    """Reads tensors, and fetches none twice that it was asked to hold."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.reads_ahead = files.reads_ahead
        self._held: dict[str, np.ndarray] = {}
        self._replayer = Replayer(files.read_range)

    def hold(self, tensors: Iterable[TensorRef]) -> None:
        """A remote store fetches a large tensor in parts side by side. Small ones go side by side here."""
        wanted = {tensor.name: tensor for tensor in tensors}
        small = [tensor for tensor in wanted.values() if self.reads_ahead and tensor.nbytes <= SMALL_BYTES]
        self._held |= zip((tensor.name for tensor in small), ahead(self.raw, small, self.reads_ahead or 1), strict=True)
        self._held |= {name: self.raw(tensor) for name, tensor in wanted.items()}

    def raw(self, tensor: TensorRef, start: int = 0, stop: int | None = None) -> np.ndarray:
        stop = tensor.nbytes if stop is None else stop
        if tensor.name in self._held:
            return self._held[tensor.name][start:stop]
        if tensor.inline is not None or start == stop:
            return np.frombuffer(tensor.inline or b"", np.uint8)[start:stop]
        if tensor.row_bytes is None:
            return self._read(tensor, start, stop - start)
        width, stride = tensor.nbytes // tensor.shape[0], tensor.row_bytes
        first, last = start // width, (stop - 1) // width
        content = self._read(tensor, first * stride, (last - first) * stride + width)
        rows = np.lib.stride_tricks.sliding_window_view(content, width)[::stride]
        return rows.flatten()[start - first * width : stop - first * width]

    def _read(self, tensor: TensorRef, start: int, length: int) -> np.ndarray:
        if recipe := recipe_at(tensor.location):
            return self._replayer.raw(recipe, tensor.dtype, tensor.offset + start, length)
        return self._files.read_range(tensor.location, tensor.offset + start, length)

    def checked(self, solved: TensorRef) -> np.ndarray:
        """All of a solved tensor's bytes."""
        content = self.raw(solved)
        if xxhash.xxh3_64_hexdigest(content.data) != solved.digest:
            raise DamagedError(solved.location)
        return content

    def array(self, tensor: TensorRef) -> np.ndarray:
        return self.raw(tensor).view(tensor.dtype).reshape(tensor.shape)

    def rows(self, matrix: TensorRef, rows: slice) -> np.ndarray:
        stride = matrix.nbytes // matrix.shape[0]
        return self.raw(matrix, rows.start * stride, rows.stop * stride).view(matrix.dtype).reshape(-1, matrix.shape[1])
