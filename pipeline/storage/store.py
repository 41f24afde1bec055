"""The work store: checkpoints, each under a key made from everything that it depends on."""

import io
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from pipeline.storage.folders import Folder, LocalFolder
from pipeline.storage.locations import open_folder
from shards.errors import DamagedError
from shards.readahead import ahead
from shards.spec import SolveLog
from shards.tensors import Stored

FORMAT = "shardquant-1"
SEAL_BYTES = 8
HEADER_BYTES = 128
INNER_STORE = ".work"
SHARD_FILE = re.compile(r"([0-9]+)-([0-9]+)\.(done|[0-9a-f]+\.bin)")
Row = dict[str, np.ndarray]  # the values of one run of a model, by name


def key_of(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())[:24]


@dataclass(frozen=True)
class Lane:
    """One set of rows on its way through the shards: a file for each batch at each cut."""

    folder: Folder
    batches: int

    def put(self, cut: int, index: int, rows: Sequence[Row]) -> None:
        content = io.BytesIO()
        content.write(json.dumps([list(row) for row in rows]).encode() + b"\n")
        for row in rows:
            for array in row.values():
                np.save(content, array, allow_pickle=False)
        (self.folder / str(cut)).write(str(index), _sealed(content.getbuffer()))

    def get(self, cut: int, index: int) -> list[Row] | None:
        """None until the batch has been written."""
        try:
            content = (self.folder / str(cut)).read(str(index))
        except FileNotFoundError:
            return None
        if not _is_intact(content):
            (self.folder / str(cut)).remove([str(index)])
            raise DamagedError(self.folder.label(f"{cut}/{index}"))
        file = io.BytesIO(content)
        return [{name: np.load(file) for name in names} for names in json.loads(file.readline())]

    def fill(self, batches: Sequence[Iterable[Row]]) -> None:
        list(
            ahead(lambda numbered: self.put(0, *numbered), enumerate(map(list, batches)), self.folder.reads_ahead or 1)
        )

    def complete_cuts(self) -> set[int]:
        names = self.folder.listing(deep=True)
        cuts = {int(cut) for name in names if (cut := name.partition("/")[0]).isdecimal()}
        return {cut for cut in cuts if all(f"{cut}/{index}" in names for index in range(self.batches))}

    def is_complete(self, cut: int) -> bool:
        return set(map(str, range(self.batches))) <= (self.folder / str(cut)).listing().keys()

    def discard(self, cut: int) -> None:
        (self.folder / str(cut)).remove_all()


@dataclass(frozen=True)
class Arrays:
    """Arrays on their way from one task of a run to another. They are streamed, since they can be very large."""

    folder: Folder

    def put(self, key: Any, arrays: Iterable[np.ndarray]) -> None:
        def content() -> Iterator[bytes | memoryview]:
            for array in arrays:
                raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
                yield from _header([array.dtype.str, array.shape, xxhash.xxh3_64_hexdigest(raw)])
                yield raw
            yield from _header(None)

        self.folder.write(key_of(key), content())

    def get(self, key: Any) -> Iterator[np.ndarray]:
        name, offset = key_of(key), HEADER_BYTES
        _, header = self._read(name, 0, 0)
        while header:
            dtype, shape, digest = header
            raw, header = self._read(name, offset, np.dtype(dtype).itemsize * math.prod(shape))
            if xxhash.xxh3_64_hexdigest(raw.data) != digest:
                raise DamagedError(self.folder.label(name))
            offset += len(raw) + HEADER_BYTES
            yield raw.view(dtype).reshape(shape)

    def _read(self, name: str, offset: int, length: int) -> tuple[np.ndarray, Any]:
        """So many bytes, and the header that follows them."""
        with suppress(EOFError):
            content = self.folder.read_range(name, offset, length + HEADER_BYTES)
            if _is_intact(header := content[length:].tobytes()):
                return content[:length], json.loads(header[:-SEAL_BYTES])
        raise DamagedError(self.folder.label(name))


def _header(fields: Any) -> list[bytes | memoryview]:
    return _sealed(json.dumps(fields).encode().ljust(HEADER_BYTES - SEAL_BYTES))


@dataclass(frozen=True)
class Solution:
    tensors: dict[str, Stored]
    solve_log: SolveLog


@dataclass(frozen=True)
class Solutions:
    """For each shard, a file of tensors and, written after it, a marker that says where each tensor is."""

    folder: Folder

    @property
    def reads_ahead(self) -> int:
        return self.folder.reads_ahead

    def put_tensors(self, span: range, tensors: Iterable[tuple[str, np.ndarray]]) -> dict[str, Any]:
        places = {}

        def content() -> Iterator[memoryview]:
            offset = 0
            for key, array in tensors:
                raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
                places[key] = (offset, len(raw), xxhash.xxh3_64_hexdigest(raw))
                offset += len(raw)
                yield raw

        # Named by content, so a run on other hardware cannot change it under one that is reading it.
        name, _ = self.folder.write(lambda digest: f"{span.start}-{span.stop}.{digest[:12]}.bin", content())
        return {"file": name, "tensors": places}

    def mark(self, span: range, tensors: dict[str, Any], solve_log: SolveLog) -> None:
        self.remember(_marker(span), tensors | {"findings": vars(solve_log)})

    def remember(self, name: str, content: Any) -> None:
        remember(self.folder, name, content)

    def recall(self, name: str) -> Any:
        return recall(self.folder, name)

    def spans(self) -> set[range]:
        markers = (SHARD_FILE.fullmatch(name) for name in self.folder.listing() if name.endswith(".done"))
        return {range(int(marker[1]), int(marker[2])) for marker in markers if marker}

    def get(self, span: range) -> Solution:
        if (marker := self.recall(_marker(span))) is None:
            raise DamagedError(_marker(span))
        tensors = {
            key: Stored(key, np.dtype(np.uint8), (size,), size, marker["file"], offset, digest=digest)
            for key, (offset, size, digest) in marker["tensors"].items()
        }
        return Solution(tensors, SolveLog(**marker["findings"]))

    def read_range(self, name: str, offset: int, length: int) -> np.ndarray:
        try:
            return self.folder.read_range(name, offset, length)
        except FileNotFoundError, EOFError:
            raise DamagedError(name) from None

    def forget(self, damaged: str) -> None:
        """If a damaged file is a shard's, have that shard solved again."""
        if shard := SHARD_FILE.fullmatch(damaged):
            self.folder.remove([_marker(range(int(shard[1]), int(shard[2])))])


def remember(folder: Folder, name: str, content: Any) -> None:
    """Store it as sealed JSON."""
    folder.write(name, _sealed(json.dumps(content).encode()))


def recall(folder: Folder, name: str) -> Any:
    """None if it is missing or damaged."""
    with suppress(FileNotFoundError):
        content = folder.read(name)
        return json.loads(content[:-SEAL_BYTES]) if _is_intact(content) else None
    return None


def _sealed(content: bytes | memoryview) -> list[bytes | memoryview]:
    """Checkpoints are not flushed to disk, so a power cut can leave one damaged."""
    return [content, xxhash.xxh3_64_digest(content)]


def _is_intact(sealed: bytes) -> bool:
    return xxhash.xxh3_64_digest(memoryview(sealed)[:-SEAL_BYTES]) == sealed[-SEAL_BYTES:]


def _marker(span: range) -> str:
    return f"{span.start}-{span.stop}.done"


@dataclass(frozen=True)
class WorkStore:
    """Everything is kept under one folder of ours, so a store may share its location with other files."""

    home: Folder

    @classmethod
    def of(cls, output: str, work: str | None) -> WorkStore:
        if work:
            return cls(open_folder(work))
        folder = open_folder(output)
        parent, name = folder.split()
        beside = parent / f"{name}.work"
        return cls(beside if _has_room_beside(folder, beside) else folder / INNER_STORE)

    @property
    def root(self) -> Folder:
        return self.home / FORMAT

    def export(self, key: str) -> Folder:
        return self.root / "exports" / key

    def solutions(self, key: str) -> Solutions:
        return Solutions(self.root / "solutions" / key)

    def lane(self, key: str, batches: int) -> Lane:
        return Lane(self.root / "activations" / key, batches)

    def staging(self, key: str) -> Folder:
        """Holds a folder for each run of one job."""
        return self.root / "staging" / key

    def forget_rows(self) -> None:
        """Those of every job, with all that was computed from them but the solved shards."""
        for name in ("activations", "staging"):
            (self.root / name).remove_all()

    def clear(self) -> int:
        """Remove every checkpoint, and return their size."""
        size = sum(self.root.listing(deep=True).values())
        self.root.remove_all()
        self.home.remove_if_empty()
        return size


def _has_room_beside(output: Folder, beside: Folder) -> bool:
    """Beside a bucket is someone else's bucket. Beside a volume, or the current folder, is not the user's choice."""
    if not isinstance(output, LocalFolder):
        parent, _ = output.split()
        return bool(parent.split()[1])
    if FORMAT in beside.subfolders():
        return True
    path = output.path
    is_own_place = path.is_mount() or path == Path.cwd() or (path.is_dir() and not os.access(path.parent, os.W_OK))
    return not is_own_place and FORMAT not in (output / INNER_STORE).subfolders()
