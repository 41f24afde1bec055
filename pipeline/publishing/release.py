"""An output that is fit to leave: its gate passed, its files are those that passed, and they name no machine."""

import json
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NoReturn

import onnx
import xxhash
from pydantic import ValidationError

from pipeline.errors import GateError
from pipeline.models.origin import ORIGIN_FILE
from pipeline.output.ownership import parse_report, sealed, unfinished_deliveries
from pipeline.output.page import PAGE_FILE, report_page
from pipeline.planning.naming import is_graph
from pipeline.publishing.scrubbing import Scrubber, parts_of
from pipeline.report import REPORT_FILE, Report
from pipeline.storage.folders import Folder, LocalFolder, described
from pipeline.storage.locations import open_folder
from shards.errors import InputError

SMALL_BYTES = 2**26  # larger files are streamed, and are not notes or configs to scrub
RUN_AGAIN = "A delivery was stopped; run `shardquant quantize` again."


class Release:
    """Reads and checks all but the data files, which are checked as they are read."""

    def __init__(self, output: str, allow_unvalidated: bool) -> None:
        self.folder = open_folder(output)
        stored, self.report = _read_report(self.folder)
        self._check_verdict(allow_unvalidated)
        for name in self.report.files:
            if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
                raise InputError(f"{self.folder.label(REPORT_FILE)} lists {name!r}, which is outside its folder.")
        self.graphs = list(filter(is_graph, self.report.files))
        if not self.graphs:
            raise InputError(f"{self.folder.label(REPORT_FILE)} lists no graph. Quantize the model again.")
        self.originals = {name: self._read(name) for name in self.graphs}
        models = {name: onnx.ModelProto.FromString(content) for name, content in self.originals.items()}
        large = [name for graph, model in models.items() for name in _data_files(graph, model)]
        large += [name for name, file in self.report.files.items() if file.bytes > SMALL_BYTES and name not in models]
        self.data = {name: self._size(name) for name in large}
        self.originals = {
            name: self.originals.get(name) or self._read(name) for name in self.report.files if name not in self.data
        }
        scrubber = Scrubber(_needed_names(self.report.files, models.values()))
        self.small = {name: scrubber.scrubbed(name, content) for name, content in self.originals.items()}
        self.small.pop(ORIGIN_FILE, None)  # the card says it, or says what the user gave instead
        if self.small != self.originals or self.report.found_in_place:  # so that a download agrees with its own report
            self.report.files |= {name: described(content) for name, content in self.small.items()}
            self.report.files.pop(ORIGIN_FILE, None)
            self.report.found_in_place = []
            stored = sealed(self.report)
        self.small |= {REPORT_FILE: stored, PAGE_FILE: report_page(self.report)}

    def check_data(self) -> None:
        for name in self.data:
            self._check_digest(name, self.folder.describe(name).xxh128)

    def chunks(self, name: str) -> Iterator[memoryview]:
        digest = xxhash.xxh3_128()
        for chunk in self.folder.chunks(name):
            digest.update(chunk)
            yield chunk
        self._check_digest(name, digest.hexdigest())

    @contextmanager
    def on_disk(self, name: str) -> Iterator[Path]:
        """The check comes last, to cover a change made while the file was in use."""
        with self.folder.on_disk([name]) as directory:
            yield directory / name
            self._check_digest(name, LocalFolder(directory).describe(name).xxh128)

    def named_source(self) -> str | None:
        """What the source's config calls the model: a Hub id, or a path."""
        with suppress(KeyError, TypeError, ValueError):
            return str(json.loads(self.originals["config.json"])["_name_or_path"])
        return None

    def _check_verdict(self, allow_unvalidated: bool) -> None:
        label, gate = self.folder.label(), self.report.validation
        if self.report.status == "failed" or (gate and not gate.passed):
            raise GateError(f"The model for {label} failed validation: {gate and gate.failure}.", self.report)
        if not gate and not allow_unvalidated:
            remedy = "Quantize it without --no-validate, or pass --allow-unvalidated."
            raise GateError(f"The model in {label} was not validated. {remedy}", self.report)

    def _size(self, name: str) -> int:
        if name not in self.report.files:
            self._refuse(name, "is not in the report")
        size = self.folder.size(name)
        if size != self.report.files[name].bytes:
            self._refuse(name, "is missing" if size is None else "has changed")
        return size

    def _read(self, name: str) -> bytes:
        self._size(name)
        content = self.folder.read(name)
        self._check_digest(name, described(content).xxh128)
        return content

    def _check_digest(self, name: str, digest: str) -> None:
        if digest != self.report.files[name].xxh128:
            self._refuse(name, "has changed")

    def _refuse(self, name: str, state: str) -> NoReturn:
        remedy = RUN_AGAIN if unfinished_deliveries(self.folder) else "Restore it, or quantize into an empty OUTPUT."
        raise GateError(f"{self.folder.label(name)} {state}, so this is not the reported model. {remedy}", self.report)


def _data_files(graph: str, model: onnx.ModelProto) -> list[str]:
    entries = (entry for tensor in parts_of(model) for entry in getattr(tensor, "external_data", ()))
    locations = {entry.value for entry in entries if entry.key == "location"}
    return sorted(posixpath.normpath(posixpath.join(posixpath.dirname(graph), location)) for location in locations)


def _needed_names(files: Iterable[str], models: Iterable[onnx.ModelProto]) -> set[str]:
    """What a config may refer to."""
    names = {str(path) for name in files for path in (name, *PurePosixPath(name).parents)}
    for model in models:
        names |= {value.name for value in [*model.graph.input, *model.graph.output, *model.graph.node]}
    return names


def _read_report(folder: Folder) -> tuple[bytes, Report]:
    if folder.size(REPORT_FILE) is None:
        if unfinished_deliveries(folder):
            raise InputError(f"The model in {folder.label()} is unfinished. {RUN_AGAIN}")
        raise InputError(f"{folder.label()} holds no {REPORT_FILE}. Pass the OUTPUT of `shardquant quantize`.")
    stored = folder.read(REPORT_FILE)
    try:
        return stored, parse_report(stored, folder)
    except ValidationError:
        raise InputError(f"{folder.label(REPORT_FILE)} is not a shardquant report. Quantize the model again.") from None
