"""Which files in OUTPUT may be replaced or deleted: those that shardquant wrote, unchanged, and that no graph needs.

A file is proved to be ours by its digest: in the report, or in the journal of a delivery that has not ended. The two
reports carry their own digests.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from pydantic import ValidationError

from pipeline.models.origin import ORIGIN_FILE, origin_content, recorded_origin
from pipeline.models.source import PROTOBUF_LIMIT
from pipeline.output.page import PAGE_FILE, is_own_page
from pipeline.planning.naming import is_data, is_graph
from pipeline.report import REPORT_FILE, File, Report
from pipeline.storage.folders import Folder, described
from pipeline.storage.store import recall, remember
from shards.errors import InputError
from shards.graph.inline_weights import without_weights

UNFINISHED, JOURNAL_FILE = "shardquant-unfinished", "journal"
GRAPH_START = b"\x08"  # the field of its IR version
LOOKS = 3  # at a file, since another run may change it and its proof between two reads


def sealed(report: Report) -> bytes:
    """The content of report.json. `report` gets its seal."""
    report.seal = None
    report.seal = described(_content(report)).xxh128
    return _content(report)


def _content(report: Report) -> bytes:
    return f"{report.model_dump_json(indent=1)}\n".encode()


def parse_report(content: bytes, folder: Folder) -> Report:
    report = Report.model_validate_json(content)
    if report.format_version > Report.model_fields["format_version"].default:
        raise InputError(f"{folder.label()} was written by shardquant {report.shardquant}. Upgrade.")
    return report


def own_report(folder: Folder) -> Report | None:
    """None if there is none, or it was edited. Those of releases before 0.4.0 have no seal to tell by."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValidationError):
        content = folder.read(REPORT_FILE)
        report = parse_report(content, folder)
        unsealed = content.replace(f'"seal": "{report.seal}"'.encode(), b'"seal": null')
        return report if report.seal in (None, described(unsealed).xxh128) else None
    return None


def unfinished_deliveries(output: Folder) -> list[Folder]:
    runs = (output / UNFINISHED).subfolders()
    return [output / UNFINISHED / run for run in runs if re.fullmatch("[0-9a-f]{32}", run)]


class Ownership:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._written: defaultdict[str, set[str]] = defaultdict(set)  # the digests that each name has had from us
        self._seen: dict[str, tuple[str, File]] = {}  # with each one's stamp, so that no file is read twice

    def found(self, name: str) -> File | None:
        """The file that has this name now."""
        with suppress(FileNotFoundError):
            if self._folder.size(name) is not None:
                stamp = self._folder.stamp(name)
                if name not in self._seen or self._seen[name][0] != stamp:
                    self._seen[name] = stamp, self._folder.describe(name)
                return self._seen[name][1]
        return None

    def placed(self, name: str, file: File) -> None:
        self._seen[name] = self._folder.stamp(name), file

    def write_journal(self, delivery: Folder, coming: Mapping[str, File]) -> None:
        """Keep the proof of the earlier files and of the `coming` ones, for the time in which no report lists them."""
        self._claim(coming)
        remember(delivery, JOURNAL_FILE, {name: sorted(digests) for name, digests in self._written.items()})

    def in_the_way(self, coming: Mapping[str, File | None]) -> list[str]:
        """The files that must go for these to come: the earlier model's, and others of the same names.

        None stands for content that is not known yet. Raises `InputError` if one of them may not go.
        """
        self.read_proofs()
        going = []
        # The report comes first, since no other file can be proved without it.
        for name in dict.fromkeys([REPORT_FILE, PAGE_FILE, ORIGIN_FILE, *coming, *self._written]):
            if self._folder.is_blocked(name):
                raise self._refusal(name, "that is a link or a folder, or a file on the way to it")
            found = self.found(name)
            if found and (found != coming.get(name) or is_graph(name)):
                self.require_ours([name])
                going.append(name)
        needed = self._needed(going, coming)
        if clash := next((name for name in needed if name in coming), None):
            raise self._refusal(clash, f"that would be replaced, and that {needed[clash]} needs")
        return [name for name in going if name not in needed]

    def leftovers(self, current: Collection[str]) -> list[str]:
        """The files of earlier models that may be deleted, now that the `current` ones are whole."""
        self.read_proofs()
        stale = [name for name in sorted(self._written.keys() - {*current}) if self._folder.size(name) is not None]
        ours = [name for name in stale if self.is_ours(name)]
        needed = self._needed(ours, current)
        return [name for name in ours if name not in needed]

    def require_ours(self, names: Iterable[str]) -> None:
        if name := next((name for name in names if not self.is_ours(name)), None):
            raise self._refusal(name, "that shardquant did not write, or that was damaged or edited since")

    def is_ours(self, name: str) -> bool:
        """True too if nothing has this name."""
        if self._folder.is_blocked(name):
            return False
        for _ in range(LOOKS):
            if (found := self.found(name)) is None or found.xxh128 in self._written.get(name, ()):
                return True
            if self._proves_itself(name):
                return True
            self.read_proofs()
        return False

    def read_proofs(self) -> None:
        """Journals come first, since a delivery removes its own only after it has written the report."""
        for delivery in unfinished_deliveries(self._folder):
            for name, digests in (recall(delivery, JOURNAL_FILE) or {}).items():
                if _is_inside(name):
                    self._written[name].update(digests)
        if (report := own_report(self._folder)) is None:
            return
        self._claim({name: file for name, file in report.files.items() if name not in report.found_in_place})
        # A report without a seal is from before the origin was listed in it.
        if report.seal is None and (origin := recorded_origin(self._folder)):
            self._claim({ORIGIN_FILE: described(origin_content(origin))})

    def _claim(self, files: Mapping[str, File]) -> None:
        for name in filter(_is_inside, files):
            self._written[name].add(files[name].xxh128)

    def _proves_itself(self, name: str) -> bool:
        folder, own = posixpath.split(name)
        if own == REPORT_FILE:
            return own_report(self._folder / folder) is not None
        with suppress(FileNotFoundError):
            return own == PAGE_FILE and is_own_page(self._folder.read(name))
        return False

    def _needed(self, going: Collection[str], replaced: Collection[str]) -> dict[str, str]:
        """Those of the files that a remaining graph reads, each with that graph. It may have been given any name."""
        data, needed = [name for name in going if is_data(name)], dict[str, str]()
        for place in sorted({posixpath.dirname(name) for name in data}):
            for own, size in (self._folder / place).listing().items():
                graph = posixpath.join(place, own)
                if size >= PROTOBUF_LIMIT or is_data(own) or graph in going or graph in replaced:
                    continue
                with suppress(FileNotFoundError), self._folder.open(graph) as file:
                    if ".onnx" in own.lower() or file.read(1) == GRAPH_START:
                        content = without_weights(file, own)
                        needed |= {name: graph for name in data if posixpath.basename(name).encode() in content}
        return needed

    def _refusal(self, name: str, cause: str) -> InputError:
        return InputError(f"{self._folder.label()} holds a {name} {cause}. Move it away, or choose another OUTPUT.")


def _is_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")
