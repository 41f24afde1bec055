"""The work store: solved shards and lanes, each under a key that is made from everything that it depends on."""

import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from pipeline.storage.folders import Folder, LocalFolder
from pipeline.storage.locations import open_folder
from pipeline.storage.marker import Marker, StoredLog
from shards.errors import DamagedError
from shards.inputs.feeder import Batch, Microbatch
from shards.readahead import ahead
from shards.spec import SolveLog
from shards.tensors import Reader, TensorRef

FORMAT = "shardquant-1"
SEAL_BYTES = 8
INNER_STORE = ".work"
SHARD_FILE = re.compile(r"([0-9]+)-([0-9]+)\.(done|[0-9a-f]+\.bin)")
SAMPLES, NUMBERS = "\0ids", "\0numbers"  # their names in a stored batch, which no graph's value has


def key_of(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())[:24]


@dataclass(frozen=True)
class Lane:
    """One set of rows on its way through the shards: a file for each batch at each cut."""

    folder: Folder
    batches: int

    def put(self, cut: int, index: int, batch: Batch) -> None:
        named = [{SAMPLES: samples, NUMBERS: numbers, **values} for values, samples, numbers in batch]
        content = io.BytesIO()
        content.write(json.dumps([list(arrays) for arrays in named]).encode() + b"\n")
        for arrays in named:
            for array in arrays.values():
                np.save(content, array, allow_pickle=False)
        (self.folder / str(cut)).write(str(index), _sealed(content.getbuffer()))

    def get(self, cut: int, index: int) -> Batch | None:
        """None until the batch has been written."""
        try:
            content = (self.folder / str(cut)).read(str(index))
        except FileNotFoundError:
            return None
        if not _is_intact(content):
            (self.folder / str(cut)).remove([str(index)])
            raise DamagedError(self.folder.label(f"{cut}/{index}"))
        file = io.BytesIO(content)
        named = [{name: np.load(file) for name in names} for names in json.loads(file.readline())]
        return [Microbatch(arrays, arrays.pop(SAMPLES), arrays.pop(NUMBERS)) for arrays in named]

    def fill(self, batches: Sequence[Iterable[Microbatch]]) -> None:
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
class TensorFiles:
    """Files of tensors, end to end. They are streamed, since they can be very large."""

    folder: Folder

    @property
    def reads_ahead(self) -> int:
        return self.folder.reads_ahead

    def write(self, stem: str, arrays: Iterable[tuple[str, np.ndarray]]) -> list[TensorRef]:
        tensors = []

        def content() -> Iterator[memoryview]:
            offset = 0
            for name, array in arrays:
                raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
                digest = xxhash.xxh3_64_hexdigest(raw)
                tensors.append(TensorRef(name, array.dtype, array.shape, len(raw), offset=offset, digest=digest))
                offset += len(raw)
                yield raw

        # Named by content, so a run on other hardware cannot change it under one that is reading it.
        file, _ = self.folder.write(lambda digest: f"{stem}.{digest[:12]}.bin", content())
        return [replace(tensor, location=file) for tensor in tensors]

    def read_range(self, name: str, offset: int, length: int) -> np.ndarray:
        try:
            return self.folder.read_range(name, offset, length)
        except FileNotFoundError, EOFError:
            raise DamagedError(name) from None


class Scratch(TensorFiles):
    """Arrays on their way from one task of a run to another."""

    def put(self, key: Any, arrays: Iterable[np.ndarray]) -> None:
        tensors = self.write(key_of(key), (("", array) for array in arrays))
        remember(self.folder, key_of(key), [vars(tensor) | {"dtype": tensor.dtype.str} for tensor in tensors])

    def get(self, key: Any) -> Iterator[np.ndarray]:
        if (index := recall(self.folder, key_of(key))) is None:
            raise DamagedError(self.folder.label(key_of(key)))
        for tensor in (TensorRef(**entry) for entry in index):
            yield Reader(self).checked(tensor).view(tensor.dtype).reshape(tensor.shape)


@dataclass(frozen=True)
class Solution:
    tensors: dict[str, TensorRef]
    solve_log: SolveLog


class Solutions(TensorFiles):
    """For each shard, a file of tensors and, written after it, a marker that says where each tensor is."""

    def put_tensors(self, span: range, arrays: Iterable[tuple[str, np.ndarray]]) -> list[TensorRef]:
        return self.write(f"{span.start}-{span.stop}", arrays)

    def mark(self, span: range, tensors: Sequence[TensorRef], solve_log: SolveLog) -> None:
        marker = Marker(
            file=tensors[0].location if tensors else "",
            tensors={tensor.name: (tensor.offset, tensor.nbytes, tensor.digest or "") for tensor in tensors},
            findings=StoredLog.model_validate(solve_log, from_attributes=True),
        )
        remember(self.folder, _marker(span), marker.model_dump())

    def spans(self) -> set[range]:
        markers = (SHARD_FILE.fullmatch(name) for name in self.folder.listing() if name.endswith(".done"))
        return {range(int(marker[1]), int(marker[2])) for marker in markers if marker}

    def get(self, span: range) -> Solution:
        if (content := recall(self.folder, _marker(span))) is None:
            raise DamagedError(_marker(span))
        marker = Marker.model_validate(content)
        tensors = {
            key: TensorRef(key, np.dtype(np.uint8), (size,), size, marker.file, offset, digest=digest)
            for key, (offset, size, digest) in marker.tensors.items()
        }
        return Solution(tensors, SolveLog(**dict(marker.findings)))

    def forget(self, damaged: str) -> None:
        """If a damaged file is a shard's, have that shard solved again."""
        if shard := SHARD_FILE.fullmatch(damaged):
            self.folder.remove([_marker(range(int(shard[1]), int(shard[2])))])


@dataclass(frozen=True)
class SolvedModel:
    """A model's solved shards, and where they are stored."""

    solutions: Solutions
    shards: dict[range, Solution]

    @cached_property
    def log(self) -> SolveLog:
        log = SolveLog()
        for solution in self.shards.values():
            log.update(solution.solve_log)
        return log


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
    """Stored files are not flushed to disk, so a power cut can leave one damaged."""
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

    @property
    def exports(self) -> Folder:
        """Release 0.3.0 kept a float copy of each checkpoint here."""
        return self.root / "exports"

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
        """Remove all that is stored, and return its size."""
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
