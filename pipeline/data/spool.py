"""Samples wait in a temporary file, since the data may be readable only once and too large for memory."""

import os
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from shards.graph.activation_widths import VALUES_PER_POSITION


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, arrays: Mapping[str, np.ndarray]) -> Example:
        dtype = np.dtype([(name, array.dtype, array.shape) for name, array in arrays.items()])
        offset, digest = self._file.seek(0, os.SEEK_END), xxhash.xxh3_128(str(dtype).encode())
        for array in arrays.values():
            self._file.write(content := array.tobytes())
            digest.update(content)
        return Example(self, offset, dtype, digest.digest(), max(map(_positions, arrays.values())))

    def read(self, offset: int, length: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(length)


@dataclass(frozen=True)
class Example:
    """One sample, which stands in for a row of tokens: it has a length, tells itself from others, and is an array."""

    spool: Spool
    offset: int
    dtype: np.dtype
    digest: bytes
    positions: int

    def __len__(self) -> int:
        """About as many tokens as would cost the same to run."""
        return self.positions

    def tobytes(self) -> bytes:
        return self.digest

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.frombuffer(self.spool.read(self.offset, self.dtype.itemsize), self.dtype).reshape(())


def _positions(array: np.ndarray) -> int:
    are_tokens = array.dtype.kind == "i" and array.ndim <= 2
    return max(1, array.size if are_tokens else array.size // VALUES_PER_POSITION)
