"""Put a model into OUTPUT, all or nothing.

The new files are first brought to OUTPUT's own disk, checked and flushed. The earlier model's are then set aside, the
graph first, and the new ones take their names, the graph last. So a graph never meets another model's files, and
nothing is deleted until the new model is whole.

There is no lock to go stale. Each run looks at the folder after its last write, so whichever ends last finds a whole
model, or delivers its own again.
"""

import time
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import PurePosixPath

from pipeline.errors import JobError
from pipeline.output.ownership import JOURNAL_FILE, UNFINISHED, Ownership, own_report, sealed, unfinished_deliveries
from pipeline.output.page import PAGE_FILE, report_page
from pipeline.planning.naming import is_graph, is_named_by_content
from pipeline.report import REPORT_FILE, File, Report
from pipeline.storage.folders import PARTIALS, Folder, LocalFolder
from pipeline.version import __version__
from pipeline.workers.executor import OvertakenError
from shards.errors import DamagedError
from shards.readahead import ahead

FAILED = "failed"
REPORTS = (REPORT_FILE, PAGE_FILE)
FAILURE_REPORTS = tuple(f"{FAILED}/{name}" for name in REPORTS)
FILES_AT_ONCE = 4


class Output:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._ownership = Ownership(folder)
        # What other runs leave later than this may still be in use.
        self._abandoned = unfinished_deliveries(folder)
        self._drafts = [name for name in folder.listing() if fnmatch(name, PARTIALS)]

    def check(self, coming: Mapping[str, File | None], may_fail: bool) -> None:
        """Refuse now what delivering these files, or the reports of a failure, would refuse after the work."""
        self._ownership.in_the_way(coming)
        if may_fail and self._is_in_use():
            self._ownership.require_ours(FAILURE_REPORTS)

    def finished(self, job_key: str | None = None) -> Report | None:
        """The report of the model that the folder holds, if every byte of it is intact, and it is that job's."""
        report = own_report(self.folder)
        if report is None or report.status == "failed" or job_key not in (None, report.job_key):
            return None
        is_intact = all(self._ownership.found(name) == file for name, file in report.files.items())
        return report if is_intact and self._ownership.is_ours(PAGE_FILE) else None

    def failure(self, job_key: str) -> tuple[Report, str] | None:
        """That job's report, and where it is, if its model was too poor. Building it again would change nothing."""
        for folder in (self.folder, self.folder / FAILED):
            report = own_report(folder)
            gate = (
                report.validation if report and (report.job_key, report.shardquant) == (job_key, __version__) else None
            )
            if report and gate and (gate.kl or 0) > gate.max_kl and all(check.passed for check in gate.shard_checks):
                return report, folder.label(REPORT_FILE)
        return None

    def deliver(self, staging: Folder, report: Report) -> None:
        """`staging` holds the report's files."""
        delivery = self.folder / UNFINISHED / uuid.uuid4().hex
        try:
            arrivals = self._brought_near(staging, delivery / "new", report.files)
            swap = self._prepare(arrivals, delivery, report)
        except BaseException:
            self._forget([delivery])
            raise
        try:
            swap.run(before_report=self._ownership.read_proofs)
        except BaseException:
            with suppress(OSError, JobError):  # then it stays unfinished, for the next run to repair
                if not self.finished():
                    swap.undo()
                self._forget([delivery] if swap.is_undone else [])
            raise
        self._abandoned.append(delivery)
        for name in filter(is_named_by_content, swap.coming):
            self._ownership.placed(name, report.files[name])
        self.folder.remove([name for name in FAILURE_REPORTS if self._ownership.is_ours(name)])
        (self.folder / FAILED).remove_if_empty()
        if not self.finished():
            time.sleep(1)  # another run may be between its report and its graph
        self.tidy()
        if not self.finished():
            raise OvertakenError("another run wrote to OUTPUT at the same moment")

    def tidy(self) -> None:
        """If the folder holds a whole model, remove what earlier ones and stopped deliveries left beside it."""
        if (self._abandoned or self._drafts) and (whole := self.finished()):
            self.folder.remove([*self._ownership.leftovers(whole.files), *self._drafts])
            self._forget(self._abandoned)
            self._abandoned, self._drafts = [], []

    def record_failure(self, report: Report) -> str:
        """Write the reports alone, apart from any earlier model's. Returns where they are."""
        is_apart = self._is_in_use()
        self._ownership.require_ours(FAILURE_REPORTS if is_apart else REPORTS)
        folder = self.folder / FAILED if is_apart else self.folder
        _write_reports(folder, report)
        return folder.label(PAGE_FILE)

    def _brought_near(self, staging: Folder, near: Folder, files: Mapping[str, File]) -> Folder:
        """A folder from which each file enters OUTPUT in one step, which a full disk cannot stop half way."""
        arrivals = near if isinstance(near, LocalFolder) else staging

        def bring(name: str) -> None:
            if arrivals is not staging:
                arrivals.take(name, staging)
            # An object store checks its own bytes, and copies them without our reading them.
            if isinstance(arrivals, LocalFolder) and arrivals.describe(name) != files[name]:
                raise DamagedError(staging.label(name))
            near.flush([name])

        list(ahead(bring, files, FILES_AT_ONCE))
        return arrivals

    def _prepare(self, arrivals: Folder, delivery: Folder, report: Report) -> Swap:
        ownership, files = self._ownership, report.files
        going = ownership.in_the_way(files)
        unchanged = [name for name in files if name not in going and ownership.found(name)]
        report.found_in_place = [name for name in unchanged if not ownership.is_ours(name)]
        _write_reports(arrivals, report)
        arrivals.flush(REPORTS)
        ownership.write_journal(delivery, {name: files[name] for name in files if name not in report.found_in_place})
        self.folder.flush([f"{UNFINISHED}/{delivery.split()[1]}/{JOURNAL_FILE}"])
        coming = [name for name in [*files, *REPORTS] if name not in unchanged]
        return Swap(self.folder, arrivals, delivery / "earlier", going, coming)

    def _is_in_use(self) -> bool:
        """Whether it holds a model, or what is left of one."""
        earlier = own_report(self.folder)
        return bool((earlier and earlier.files) or unfinished_deliveries(self.folder))

    def _forget(self, deliveries: Collection[Folder]) -> None:
        with suppress(JobError):
            for delivery in deliveries:
                delivery.remove_all()
        (self.folder / UNFINISHED).remove_if_empty()


class Swap:
    """The moves that turn the earlier model into the new one."""

    def __init__(self, output: Folder, arrivals: Folder, aside: Folder, going: list[str], coming: list[str]) -> None:
        self._output, self._arrivals, self._aside = output, arrivals, aside
        self.coming = sorted(coming, key=_turn)
        # Data that is named by its content can stand beside another model's, so it is only removed afterwards.
        going = [name for name in going if not is_named_by_content(name)]
        changing = {name for name in [*going, *coming] if name not in REPORTS and not is_named_by_content(name)}
        if len(changing) == 1:  # the graph alone, which is replaced in one step
            going = [name for name in going if name in REPORTS]
        self._going = sorted(going, key=_turn, reverse=True)
        self._set_aside: list[str] = []
        self._placed: list[str] = []
        self.is_undone = False

    def run(self, before_report: Callable[[], None]) -> None:
        """Another run may have just delivered, and its report is the last proof of its files."""
        for name in filter(is_named_by_content, self.coming):
            self._place(name)
        before_report()
        for name in self._going:
            self._aside.take(name, self._output)
            self._set_aside.append(name)
            self._output.remove([name])
        others = [name for name in self.coming if not is_named_by_content(name)]
        for name in others:
            if is_graph(name):
                self._output.flush(self._placed)
            elif name == REPORT_FILE:
                before_report()
            self._place(name)
        self._output.flush(filter(is_graph, others))
        for place in sorted({place for name in self._going for place in PurePosixPath(name).parents[:-1]})[::-1]:
            (self._output / str(place)).remove_if_empty()

    def undo(self) -> None:
        for name in reversed(self._placed):
            self._output.remove([name])
        for name in reversed(self._set_aside):
            self._output.take(name, self._aside)
        # An interrupt can come between a move and its record.
        self.is_undone = self._aside.listing(deep=True).keys() <= {*self._set_aside}

    def _place(self, name: str) -> None:
        self._output.take(name, self._arrivals)
        self._placed.append(name)


def _turn(name: str) -> tuple[bool, bool]:
    """The files that say that a model is there come last."""
    return is_graph(name), name == REPORT_FILE


def _write_reports(folder: Folder, report: Report) -> None:
    folder.write(REPORT_FILE, [sealed(report)])
    folder.write(PAGE_FILE, [report_page(report)])
