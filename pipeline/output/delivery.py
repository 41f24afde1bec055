"""The output folder: what may be written there, and in what order.

There is no lock to go stale. The graph comes last, and each run looks at the folder after its last write. So whichever
run ends last finds a whole model, or delivers its own again. Data files are named after their content, which keeps an
earlier model whole meanwhile. The Transformers.js layout fixes their names, so there the earlier graph goes first.
"""

import time
from contextlib import suppress
from fnmatch import fnmatch

import xxhash
from pydantic import ValidationError

from pipeline.models.source import Source
from pipeline.output.naming import DATA_FILES, WEB_FOLDER, Naming, is_data, is_graph, same_config
from pipeline.output.page import PAGE_FILE, is_own_page, report_page
from pipeline.output.report import REPORT_FILE, File, Report
from pipeline.storage.folders import PARTIALS, Folder, LocalFolder
from pipeline.version import __version__
from pipeline.workers.stage import OvertakenError
from shards.errors import InputError
from shards.rewriting import SIGNATURE

FAILED = "failed"


def described(content: bytes) -> File:
    return File(bytes=len(content), xxh128=xxhash.xxh3_128_hexdigest(content))


class Output:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._leftovers = {name for name in folder.listing() if fnmatch(name, DATA_FILES) or fnmatch(name, PARTIALS)}

    def check(self, source: Source, naming: Naming) -> None:
        """Refuse a folder in which a file that is not an earlier output would be replaced."""
        label = self.folder.label()
        if _real(source.folder) in (_real(self.folder), _real(self.folder / WEB_FOLDER)):
            raise InputError(f"OUTPUT is the model's own folder, {label}. Choose another, so the original is kept.")
        if (earlier := self._report()) and earlier.format_version > Report.model_fields["format_version"].default:
            raise InputError(
                f"{label} was written by shardquant {earlier.shardquant}. Upgrade, or choose another OUTPUT."
            )
        companions = naming.companions()
        for name in sorted(self._listing().keys() & {*naming.graphs, REPORT_FILE, PAGE_FILE, *companions}):
            content = self.folder.read(name)
            if is_graph(name):  # a killed delivery leaves a graph that the report does not list
                ours = SIGNATURE.encode() in content
            elif name == PAGE_FILE:
                ours = is_own_page(content)
            else:
                listed = earlier is not None and (name == REPORT_FILE or earlier.files.get(name) == described(content))
                ours = listed or (name in companions and same_config(content, companions[name]))
            if not ours:
                raise InputError(
                    f"{label} holds a {name} that shardquant did not write, or that was edited since. "
                    "Move it away, or choose another OUTPUT."
                )

    def finished(self, job_key: str | None = None) -> Report | None:
        """The report of the whole model that the folder holds, if it is that job's, whose companions may be edited."""
        report = self._report()
        if report is None or report.status == "failed" or job_key not in (None, report.job_key):
            return None
        sizes = self._listing()

        def is_whole(name: str, file: File) -> bool:
            if fnmatch(name, DATA_FILES) or (job_key and is_data(name)):
                return sizes.get(name) == file.bytes
            return name in sizes and (bool(job_key and not is_graph(name)) or self.folder.digest(name) == file.xxh128)

        with suppress(FileNotFoundError):
            return report if all(is_whole(name, file) for name, file in report.files.items()) else None
        return None

    def failure(self, job_key: str) -> tuple[Report, str] | None:
        """That job's report, and where it is, if its model was too poor. Building it again would change nothing."""
        for folder in (self.folder, self.folder / FAILED):
            report = Output(folder)._report()
            gate = (
                report.validation if report and (report.job_key, report.shardquant) == (job_key, __version__) else None
            )
            if report and gate and (gate.kl or 0) > gate.max_kl and all(check.passed for check in gate.shard_checks):
                return report, folder.label(REPORT_FILE)
        return None

    def deliver(self, staging: Folder, companions: dict[str, bytes], report: Report) -> None:
        earlier = self._report()
        graphs, data = ([name for name in report.files if kind(name)] for kind in (is_graph, is_data))
        # Flushing takes seconds, and only matters when a power cut could otherwise cost the earlier model.
        durably = self._holds_a_model()
        if not all(fnmatch(name, DATA_FILES) for name in data):
            self.folder.remove(graphs)  # with fixed names, an earlier graph would read the new data
        for name in data:
            self.folder.take(name, staging, durably)
        for name, content in companions.items():
            self.folder.write(name, [content])
        self._write_report(self.folder, report)
        for name in graphs:
            self.folder.take(name, staging, durably)
        # Only names in this folder: a report that was edited cannot have anything else removed.
        replaced = self._listing().keys() & (earlier.files if earlier else {})
        self.folder.remove((self._leftovers | replaced) - report.files.keys())
        (self.folder / FAILED).remove([REPORT_FILE, *[PAGE_FILE] * _page_is_free(self.folder / FAILED)])
        (self.folder / FAILED).remove_if_empty()
        if not self.finished():
            time.sleep(1)  # another run may be between its report and its graph
            if not self.finished():
                raise OvertakenError("another run wrote to OUTPUT at the same moment")

    def record_failure(self, report: Report) -> str:
        """Write the reports alone, apart from any earlier model's. Returns where they are."""
        folder = self.folder / FAILED if self._holds_a_model() else self.folder
        self._write_report(folder, report)
        return folder.label(PAGE_FILE if _page_is_free(folder) else REPORT_FILE)

    def _listing(self) -> dict[str, int]:
        below = {f"{WEB_FOLDER}/{name}": size for name, size in (self.folder / WEB_FOLDER).listing().items()}
        return self.folder.listing() | below

    def _holds_a_model(self) -> bool:
        return any(map(is_graph, self._listing()))

    def _report(self) -> Report | None:
        with suppress(FileNotFoundError, NotADirectoryError, ValidationError):
            return Report.model_validate_json(self.folder.read(REPORT_FILE))
        return None

    def _write_report(self, folder: Folder, report: Report) -> None:
        folder.write(REPORT_FILE, [report.model_dump_json(indent=1).encode(), b"\n"])
        if _page_is_free(folder):
            folder.write(PAGE_FILE, [report_page(report)])


def _page_is_free(folder: Folder) -> bool:
    """False if a user's own page has that name."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return is_own_page(folder.read(PAGE_FILE))
    return True


def _real(folder: Folder) -> str:
    return str(folder.path.resolve()) if isinstance(folder, LocalFolder) else folder.label()
