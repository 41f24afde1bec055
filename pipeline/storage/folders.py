"""Folders on a disk or in object storage. A file appears whole or not at all."""

import errno
import os
import shutil
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from pipeline.report import File
from shards.errors import InputError

PARTIAL = ".{}.partial"
PARTIALS = PARTIAL.format("[0-9a-f]" * 32)
HASHED_UP_TO = 2**28
QUICK_DIGEST_SAMPLES = 64
Chunks = Iterable[bytes | memoryview]


def described(content: bytes) -> File:
    return File(bytes=len(content), xxh128=xxhash.xxh3_128_hexdigest(content))


class Folder(ABC):
    reads_ahead = 0
    chunk_bytes = 2**21

    @abstractmethod
    def __truediv__(self, name: str) -> "Folder": ...

    @abstractmethod
    def split(self) -> tuple["Folder", str]:
        """The parent, and this folder's name in it."""

    @abstractmethod
    def label(self, name: str = "") -> str:
        """A location that is safe to print."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def listing(self, deep: bool = False) -> dict[str, int]:
        """Each file's size, by its relative name. A folder that does not exist is empty."""

    @abstractmethod
    def subfolders(self) -> list[str]:
        """The names of those directly inside it, sorted."""

    @abstractmethod
    def stamp(self, name: str) -> str:
        """Something that changes when the file does, and that needs none of it to be read."""

    @abstractmethod
    def fingerprint(self, name: str) -> str:
        """Something that changes when the file does, and is quick to get."""

    @abstractmethod
    def quick_digest(self, name: str) -> str:
        """A weaker fingerprint, which is the same on every machine that has the same file."""

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def read_range(self, name: str, offset: int, length: int) -> np.ndarray: ...

    @abstractmethod
    def open(self, name: str) -> BinaryIO: ...

    @abstractmethod
    def remove(self, names: Iterable[str]) -> None:
        """Files that are already gone are no error."""

    @abstractmethod
    def remove_all(self) -> None: ...

    @abstractmethod
    def on_disk(self, names: Iterable[str]) -> AbstractContextManager[Path]:
        """A local folder that holds these files."""

    @abstractmethod
    def take(self, name: str, source: "Folder") -> None:
        """Bring a file here by the quickest way, which may remove it from `source`."""

    @abstractmethod
    def check_writable(self) -> None:
        """Raise `InputError` unless files can be written here. Leaves nothing behind."""

    @abstractmethod
    def _draft(self) -> AbstractContextManager[Path]:
        """A local path to write to, which is removed afterwards."""

    @abstractmethod
    def _publish(self, draft: Path, name: str) -> None: ...

    def remove_if_empty(self) -> None:  # noqa: B027
        """Object stores have no empty folders."""

    def flush(self, names: Iterable[str]) -> None:  # noqa: B027
        """Make these files, and their names, outlast a power cut. An object store's already do."""

    def pinned(self) -> "Folder":
        """The same folder, at the version that it has now, if it has versions."""
        return self

    def is_blocked(self, name: str) -> bool:
        """Whether a link or a folder has this name, or a file has that of a folder on the way to it."""
        return False

    @property
    def address(self) -> str:
        """Its label, with any links resolved, to tell whether one folder is inside another."""
        return self.label().rstrip("/")

    def contains(self, other: "Folder") -> bool:
        return f"{other.address}/".startswith(f"{self.address}/")

    def write(self, name: str | Callable[[str], str], chunks: Chunks) -> tuple[str, File]:
        """Write a file. A function as `name` names it after its digest."""
        digest = xxhash.xxh3_128()
        with self._draft() as draft:
            with draft.open("wb") as file:
                for chunk in chunks:
                    file.write(chunk)
                    digest.update(chunk)
                size = file.tell()
            final = name if isinstance(name, str) else name(digest.hexdigest())
            self._publish(draft, final)
        return final, File(bytes=size, xxh128=digest.hexdigest())

    def describe(self, name: str) -> File:
        digest, size = xxhash.xxh3_128(), 0
        for chunk in self.chunks(name):
            digest.update(chunk)
            size += len(chunk)
        return File(bytes=size, xxh128=digest.hexdigest())

    def chunks(self, name: str) -> Iterator[memoryview]:
        size, step = self.size(name), self.chunk_bytes
        if size is None:
            raise FileNotFoundError(self.label(name))
        return (self.read_range(name, start, min(step, size - start)).data for start in range(0, size, step))


@dataclass(frozen=True)
class LocalFolder(Folder):
    path: Path

    def __truediv__(self, name: str) -> Folder:
        return LocalFolder(self.path / name)

    def split(self) -> tuple[Folder, str]:
        return LocalFolder(self.path.parent), self.path.name

    def label(self, name: str = "") -> str:
        return str(self.path / name)

    def size(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            return (self.path / name).stat().st_size if (self.path / name).is_file() else None
        return None

    def listing(self, deep: bool = False) -> dict[str, int]:
        sizes = {}
        with suppress(OSError), os.scandir(self.path) as entries:
            for entry in entries:
                with suppress(OSError):  # it may be gone by now
                    if entry.is_file():
                        sizes[entry.name] = entry.stat().st_size
                    elif deep and entry.is_dir(follow_symlinks=False):
                        inner = (self / entry.name).listing(deep=True)
                        sizes |= {f"{entry.name}/{name}": size for name, size in inner.items()}
        return sizes

    def subfolders(self) -> list[str]:
        return sorted(next(os.walk(self.path), ("", [], []))[1])

    def stamp(self, name: str) -> str:
        status = (self.path / name).stat()
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def fingerprint(self, name: str) -> str:
        status = (self.path / name).stat()
        if status.st_size > HASHED_UP_TO:
            # Copying tools restore the modification time; none can restore the change time.
            return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        return self.describe(name).xxh128

    def quick_digest(self, name: str) -> str:
        digest = xxhash.xxh3_64()
        with self.open(name) as file:
            size = file.seek(0, os.SEEK_END)
            for offset in range(0, size, size // QUICK_DIGEST_SAMPLES + 1):
                file.seek(offset)
                digest.update(file.read(256))
        return f"{size} {digest.hexdigest()}"

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def read_range(self, name: str, offset: int, length: int) -> np.ndarray:
        content = np.empty(length, np.uint8)
        with (self.path / name).open("rb") as file:
            file.seek(offset)
            if file.readinto(content.data) != length:
                raise EOFError(f"{self.label(name)} ends before byte {offset + length}")
        return content

    def open(self, name: str) -> BinaryIO:
        return (self.path / name).open("rb")

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def remove_all(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()

    def on_disk(self, names: Iterable[str]) -> AbstractContextManager[Path]:
        return nullcontext(self.path)

    def take(self, name: str, source: Folder) -> None:
        if isinstance(source, LocalFolder):
            try:
                self._publish(source.path / name, name)
                return
            except OSError as error:
                if error.errno != errno.EXDEV:  # another disk, or another mount of this one
                    raise
        self.write(name, source.chunks(name))

    def flush(self, names: Iterable[str]) -> None:
        paths = {path for name in names for path in (Path(name), *Path(name).parents)}
        for path in sorted(paths, reverse=True):
            descriptor = os.open(self.path / path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some shared disks cannot flush a folder
                    raise
            finally:
                os.close(descriptor)

    def is_blocked(self, name: str) -> bool:
        path, folders = self.path / name, (self.path / folder for folder in Path(name).parents)
        if path.is_symlink() or (path.exists() and not path.is_file()):
            return True
        return any(folder.exists(follow_symlinks=False) and not folder.is_dir() for folder in folders)

    @property
    def address(self) -> str:
        return str(self.path.resolve()).rstrip("/")

    def check_writable(self) -> None:
        try:
            tempfile.TemporaryFile(dir=self.nearest_existing).close()
        except OSError as error:
            raise InputError(f"{self.path} cannot be written ({error.strerror}). Choose another folder.") from None

    @property
    def nearest_existing(self) -> Path:
        return next(path for path in (self.path, *self.path.parents) if path.exists())

    @property
    def device(self) -> int:
        return self.nearest_existing.stat().st_dev

    @contextmanager
    def _draft(self) -> Iterator[Path]:
        self.path.mkdir(parents=True, exist_ok=True)
        draft = self.path / PARTIAL.format(uuid.uuid4().hex)
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)

    def _publish(self, draft: Path, name: str) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        draft.replace(self.path / name)
