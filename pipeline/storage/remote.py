"""A folder behind any fsspec URL, with limited retries."""

import io
import posixpath
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
import numpy as np
import tenacity

from algorithms.compute.tiles import tiles
from pipeline.errors import JobError
from pipeline.redaction import redacted
from pipeline.storage.folders import PARTIAL, Folder, LocalFolder
from shards.errors import InputError

ATTEMPTS = 6
FIRST_PAUSE = 0.25
PART = 16 * 2**20
PARTS_IN_FLIGHT = 4
MOST_PARTS = 10_000  # of an upload to S3
VERSION_KEYS = (
    "ETag",
    "etag",
    "md5Hash",
    "blob_id",
    "mtime",
    "LastModified",
    "last_modified",
    "Last-Modified",
    "created",
)
HUB_REMEDY = "If it is gated or private, get access on its page, and set HF_TOKEN on every machine."
CREDENTIAL_ERRORS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound")


@cache
def _connect(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    if re.match(r"s3a?://[^/]*:.*@", url):
        raise InputError(f"{redacted(url)} has credentials in it. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    try:
        # A cached listing would hide what other workers have written since.
        filesystem, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise InputError(redacted(f"{url} cannot be opened: {error}")) from None
    if "s3" in filesystem.protocol:
        filesystem.retries = 1  # botocore retries below it, and `_call` above it
    return filesystem, path.rstrip("/")


@dataclass(frozen=True)
class RemoteFolder(Folder):
    url: str = field(repr=False)  # as the user gave it; only to connect with
    path: str
    reads_ahead = PARTS_IN_FLIGHT
    chunk_bytes = PART * PARTS_IN_FLIGHT

    @classmethod
    def at(cls, url: str) -> RemoteFolder:
        return cls(url, _connect(url)[1])

    @property
    def _fs(self) -> fsspec.AbstractFileSystem:
        return _connect(self.url)[0]

    def __truediv__(self, name: str) -> Folder:
        return replace(self, path=self._full(name))

    def pinned(self) -> Folder:
        if "hf" not in self._fs.protocol or self.path.startswith("buckets/"):
            return self
        from huggingface_hub import HfApi

        place = self._call("", lambda: self._fs.resolve_path(self.path))
        repository = {"repo_id": place.repo_id, "repo_type": place.repo_type}
        commit = self._call("", lambda: HfApi(self._fs.endpoint).repo_info(**repository, revision=place.revision).sha)
        home = f"{'' if place.repo_type == 'model' else place.repo_type + 's/'}{place.repo_id}@{commit}"
        return HubCommit(self.url, posixpath.join(home, place.path_in_repo).rstrip("/"))

    def split(self) -> tuple[Folder, str]:
        parent, name = posixpath.split(self.path)
        return replace(self, path=parent), name

    def label(self, name: str = "") -> str:
        return redacted(self._fs.unstrip_protocol(self._full(name)))

    def size(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            info = self._call(name, lambda: self._fs.info(self._full(name)))
            return int(info["size"]) if info["type"] == "file" else None
        return None

    def listing(self, deep: bool = False) -> dict[str, int]:
        def entries() -> Iterable[dict[str, Any]]:
            return self._fs.find(self.path, detail=True).values() if deep else self._fs.ls(self.path, detail=True)

        with suppress(FileNotFoundError):
            files = (entry for entry in self._call("", entries) if entry["type"] == "file")
            sizes = {entry["name"].lstrip("/")[len(self.path.lstrip("/")) + 1 :]: entry["size"] or 0 for entry in files}
            return {name: size for name, size in sizes.items() if name and not name.endswith("/")}
        return {}

    def subfolders(self) -> list[str]:
        with suppress(FileNotFoundError):
            entries = self._call("", lambda: self._fs.ls(self.path, detail=True))
            paths = {entry["name"].strip("/") for entry in entries if entry["type"] == "directory"}
            return sorted(map(posixpath.basename, paths - {self.path.strip("/")}))
        return []

    def stamp(self, name: str) -> str:
        return self.fingerprint(name)

    def fingerprint(self, name: str) -> str:
        seen = self.quick_digest(name)
        # With nothing to tell versions apart, nothing in the work store may be reused.
        return f"{seen} {_process_token()}" if seen.endswith(" None") else seen

    def quick_digest(self, name: str) -> str:
        self._fs.invalidate_cache(self._full(name))  # the Hub's client keeps listings even when told not to
        info = self._call(name, lambda: self._fs.info(self._full(name)))
        return f"{info['size']} {next((info[key] for key in VERSION_KEYS if info.get(key)), None)}"

    def read(self, name: str) -> bytes:
        options = {"max_concurrency": 1} if "s3" in self._fs.protocol else {}  # or it first asks for the size
        return self._call(name, lambda: self._fs.cat_file(self._full(name), **options))

    def read_range(self, name: str, offset: int, length: int) -> np.ndarray:
        content = np.empty(length, np.uint8)
        options = {"cache_type": "none"} if "hf" in self._fs.protocol else {}  # or it reads 5 MiB further

        def fetch(part: slice) -> None:
            received = self._fs.cat_file(self._full(name), start=offset + part.start, end=offset + part.stop, **options)
            if len(received) != part.stop - part.start:
                raise EOFError(f"got {len(received)} of {part.stop - part.start} bytes")
            content[part] = np.frombuffer(received, np.uint8)

        with ThreadPoolExecutor(PARTS_IN_FLIGHT) as pool:
            list(pool.map(lambda part: self._call(name, lambda: fetch(part)), tiles(length, PART)))
        return content

    def open(self, name: str) -> BinaryIO:
        return io.BufferedReader(_RangeFile(self, name, self.size(name) or 0), 2**16)

    def remove(self, names: Iterable[str]) -> None:
        def remove_one(name: str) -> None:
            with suppress(FileNotFoundError):
                self._call(name, lambda: self._fs.rm_file(self._full(name)))

        with ThreadPoolExecutor(4 * PARTS_IN_FLIGHT) as pool:
            list(pool.map(remove_one, names))

    def remove_all(self) -> None:
        self.remove(self.listing(deep=True))

    @contextmanager
    def on_disk(self, names: Iterable[str]) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="shardquant-") as directory:
            for name in names:
                LocalFolder(Path(directory)).take(name, self)
            yield Path(directory)

    def take(self, name: str, source: Folder) -> None:
        if isinstance(source, RemoteFolder) and source._fs is self._fs:
            self._call(name, lambda: self._fs.cp_file(source._full(name), self._full(name)))
        else:
            with source.on_disk([name]) as directory:
                self._publish(directory / name, name)

    def check_writable(self) -> None:
        probe = PARTIAL.format(uuid.uuid4().hex)
        try:
            if "s3" in self._fs.protocol:  # some servers would create a misspelt bucket
                bucket, key, _ = self._fs.split_path(self.path)
                # HeadBucket would be refused to those whose rights end at a prefix.
                query = {"Bucket": bucket, "Prefix": f"{key}/".lstrip("/"), "MaxKeys": 1}
                self._call("", lambda: self._fs.call_s3("list_objects_v2", **query))
            self.write(probe, [b"?"])
        except FileNotFoundError:
            raise InputError(f"The bucket of {self.label()} does not exist. Create it, or correct the URL.") from None
        except JobError as error:
            raise InputError(f"{self.label()} cannot be written ({error.__cause__}). Check the endpoint.") from None
        self.remove([probe])

    @contextmanager
    def _draft(self) -> Iterator[Path]:
        # A stream that fails cannot be sent again, and closing it would publish the part already written.
        with tempfile.TemporaryDirectory(prefix="shardquant-") as directory:
            yield Path(directory, "draft")

    def _publish(self, draft: Path, name: str) -> None:
        part = max(PART, -(-draft.stat().st_size // MOST_PARTS))
        options = {"chunksize": part, "max_concurrency": PARTS_IN_FLIGHT} if "s3" in self._fs.protocol else {}
        self._call(name, lambda: self._fs.put_file(str(draft), self._full(name), **options))

    def _full(self, name: str) -> str:
        return posixpath.join(self.path, posixpath.normpath(name)) if name else self.path

    def _call[Result](self, name: str, request: Callable[[], Result]) -> Result:
        pauses = tenacity.wait_exponential(FIRST_PAUSE) + tenacity.wait_random(0, FIRST_PAUSE)
        stop, retry = tenacity.stop_after_attempt(ATTEMPTS), tenacity.retry_if_exception(_may_pass)
        try:
            return tenacity.Retrying(stop=stop, wait=pauses, retry=retry, reraise=True)(request)
        except FileNotFoundError:
            raise
        except Exception as error:  # each store and HTTP client has its own classes
            cause = redacted(f"{type(error).__name__}: {error}").rstrip(".")
            if _is_refusal(error):
                remedy = (
                    HUB_REMEDY if "hf" in self._fs.protocol else "Check this machine's credentials and what they allow."
                )
                raise InputError(f"Access to {self.label(name)} was refused ({cause}). {remedy}") from None
        message = f"{self.label(name)} failed {ATTEMPTS} times ({cause}). Run the same command again to resume."
        raise JobError(message) from OSError(cause)


class HubCommit(RemoteFolder):
    """A folder of one commit on the Hub, which cannot change. A file in this machine's cache is read from there."""

    def quick_digest(self, name: str) -> str:
        return self._full(name)

    def fingerprint(self, name: str) -> str:
        """Of the file, so that a commit that leaves it alone does not undo a job's work."""
        return super().quick_digest(name)

    def read_range(self, name: str, offset: int, length: int) -> np.ndarray:
        from huggingface_hub import try_to_load_from_cache

        repository, _, rest = self._full(name).partition("@")
        commit, _, path = rest.partition("/")
        if repository.count("/") < 2 and isinstance(
            cached := try_to_load_from_cache(repository, path, None, commit), str
        ):
            return LocalFolder(Path(cached).parent).read_range(Path(cached).name, offset, length)
        return super().read_range(name, offset, length)


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, FileNotFoundError) and not _is_refusal(error)


def _is_refusal(error: Exception) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
    return isinstance(error, PermissionError) or status in (401, 403) or type(error).__name__ in CREDENTIAL_ERRORS


@cache
def _process_token() -> int:
    return time.time_ns()


class _RangeFile(io.RawIOBase):
    """A seekable file whose every read is retried. It fetches ahead only as far as it has been read in order."""

    def __init__(self, folder: Folder, name: str, size: int) -> None:
        self._folder, self._name, self._size, self._position = folder, name, size, 0
        self._run_start, self._start, self._fetched = 0, 0, np.zeros(0, np.uint8)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        end = self._start + len(self._fetched)
        if not self._start <= self._position < end:
            self._run_start = self._run_start if self._position == end else self._position
            length = min(max(len(buffer), min(self._position - self._run_start, PART)), self._size - self._position)
            self._start, self._fetched = self._position, self._folder.read_range(self._name, self._position, length)
        piece = self._fetched[self._position - self._start :][: len(buffer)]
        buffer[: len(piece)] = piece.data
        self._position += len(piece)
        return len(piece)
