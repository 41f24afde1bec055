"""Put outputs into one zip."""

import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

from deploy.archive import Member, is_package, ranking_of, write_zip
from pipeline import units
from pipeline.publishing.release import Release
from pipeline.storage.folders import Folder, LocalFolder
from pipeline.storage.locations import locate
from shards.errors import InputError


def package(
    outputs: Iterable[str | os.PathLike[str]], archive: str | os.PathLike[str], *, allow_unvalidated: bool = False
) -> dict[str, Any]:
    """Zip the models in `outputs` into `archive`, and return the content of its ranking.json. Raises as `publish`."""
    folder, name = locate(os.fspath(archive))
    _check_destination(folder, name)
    members: list[Member] = []
    for output in outputs:
        release = Release(os.fspath(output), allow_unvalidated)
        large = {name: release.chunks(name) for name in release.data}
        members.append(Member(_free_name(release.folder, members), release.report.model_dump(), release.small, large))
    if not members:
        raise InputError("A package needs at least one OUTPUT.")
    # On the destination's own disk, where the finished zip needs only a rename.
    home = folder.nearest_existing if isinstance(folder, LocalFolder) else None
    with tempfile.TemporaryDirectory(prefix=".shardquant-", dir=home) as scratch:
        write_zip(Path(scratch, name), members, units.size)
        folder.take(name, LocalFolder(Path(scratch)))
    return ranking_of(members)


def _check_destination(folder: Folder, name: str) -> None:
    if not name.lower().endswith(".zip") or (folder / name).listing():
        raise InputError(f"{folder.label(name)} cannot be the package. Name a .zip file.")
    folder.check_writable()
    if folder.size(name) is not None:
        with folder.open(name) as file:
            if not is_package(file):
                raise InputError(
                    f"{folder.label(name)} is not a shardquant package, or was edited. Move it, or choose another name."
                )


def _free_name(folder: Folder, members: Sequence[Member]) -> str:
    """The output's own name, in a form that every system can unpack. A bucket's name is not for sharing."""
    parent, own = folder.split()
    is_bucket = not isinstance(folder, LocalFolder) and not parent.split()[1]
    stem = re.sub(r"[^\w.-]", "_", "" if is_bucket else own).strip(".") or "model"
    taken = {"readme.md", "ranking.json", *(member.name.lower() for member in members)}
    return next(name for name in chain([stem], (f"{stem}-{n}" for n in count(2))) if name.lower() not in taken)
