"""The work store: checkpoints, each under a key made from everything that it depends on."""

import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from pipeline.data.batches import Row, Sample
from pipeline.storage.folders import Folder, open_folder
from shards.errors import DamagedError
from shards.readahead import ahead
from shards.spec import Findings
from shards.tensors import Stored

FORMAT = "shardquant-1"
SEAL_BYTES = 8
HEADER_BYTES = 64


def key_of(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())[:24]


def key_of_rows(rows: Sequence[Sample]) -> str:
    return key_of([xxhash.xxh3_128_hexdigest(row.tobytes()) for row in rows])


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
                header = json.dumps([array.dtype.str, array.shape]).encode().ljust(HEADER_BYTES)
                yield from (header, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            yield b"null".ljust(HEADER_BYTES)

        self.folder.write(key_of(key), content())

    def get(self, key: Any) -> Iterator[np.ndarray]:
        name, offset = key_of(key), HEADER_BYTES
        content = self.folder.read_range(name, 0, HEADER_BYTES)
        while header := json.loads(content[-HEADER_BYTES:].tobytes()):
            dtype, shape = np.dtype(header[0]), header[1]
            content = self.folder.read_range(name, offset, dtype.itemsize * math.prod(shape) + HEADER_BYTES)
            offset += len(content)
            yield content[:-HEADER_BYTES].view(dtype).reshape(shape)


@dataclass(frozen=True)
class Solution:
    tensors: dict[str, Stored]
    findings: Findings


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

    def mark(self, span: range, tensors: dict[str, Any], findings: Findings) -> None:
        self.remember(_marker(span), tensors | {"findings": vars(findings)})

    def remember(self, name: str, content: Any) -> None:
        self.folder.write(name, _sealed(json.dumps(content).encode()))

    def recall(self, name: str) -> Any:
        """None if it is missing or damaged."""
        with suppress(FileNotFoundError):
            content = self.folder.read(name)
            return json.loads(content[:-SEAL_BYTES]) if _is_intact(content) else None
        return None

    def spans(self) -> set[range]:
        names = (name.removesuffix(".done") for name in self.folder.listing() if name.endswith(".done"))
        return {range(*map(int, name.split("-"))) for name in names}

    def get(self, span: range) -> Solution:
        if (marker := self.recall(_marker(span))) is None:
            raise DamagedError(_marker(span))
        tensors = {
            key: Stored(key, np.dtype(np.uint8), (size,), size, marker["file"], offset, digest=digest)
            for key, (offset, size, digest) in marker["tensors"].items()
        }
        return Solution(tensors, Findings(**marker["findings"]))

    def read_range(self, name: str, offset: int, length: int) -> np.ndarray:
        try:
            return self.folder.read_range(name, offset, length)
        except FileNotFoundError, EOFError:
            raise DamagedError(name) from None

    def forget(self, damaged: str) -> None:
        """Have the shard that a damaged file belongs to solved again."""
        self.folder.remove([damaged.partition(".")[0] + ".done"])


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
        parent, name = open_folder(output).split()
        return cls(parent / f"{name}.work")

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

    def clear(self) -> int:
        """Remove every checkpoint, and return their size."""
        size = sum(self.root.listing(deep=True).values())
        self.root.remove_all()
        self.home.remove_if_empty()
        return size
