"""From a path or a URL, as users write it, to a folder."""

import os
from pathlib import Path
from urllib.parse import unquote

from pipeline.storage.folders import Folder, LocalFolder


def open_folder(url: str) -> Folder:
    if "://" in url and not url.startswith("file://"):
        from pipeline.storage.remote import RemoteFolder  # fsspec is slow to import

        return RemoteFolder.at(url)
    path = unquote(url.removeprefix("file://")) if url.startswith("file://") else url
    return LocalFolder(Path(os.path.abspath(os.path.expanduser(path))))  # noqa: PTH100, PTH111


def locate(url: str) -> tuple[Folder, str]:
    """A file's folder and name."""
    return open_folder(url).split()
