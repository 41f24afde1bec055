"""Which parts of the work store belong to a job."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import xxhash

from algorithms.methods.registry import METHODS
from pipeline.data.batches import PendingBatch, Sample, in_batches
from pipeline.data.samples import Samples
from pipeline.job import FIELDS, Invalidates, Job
from pipeline.models.source import Source
from pipeline.planning.naming import Naming
from pipeline.schedules.wave import LaneInput
from pipeline.storage.folders import described
from pipeline.storage.store import Solutions, WorkStore, key_of
from shards.errors import InputError

# Raise this with any change to where graphs are cut, so that no old shard or activation is reused.
CUTS = 1
# The first release's keys hold these even at their defaults. Any other enters a key only when it is set, so that a new
# setting leaves every stored key as it is.
ALWAYS_KEYED = (
    "method", "bits", "block_size", "symmetric", "head_bits", "schedule", "target", "format", "dtype", "layout",
    "max_file_size", "accuracy_level", "validate", "max_kl",
)  # fmt: skip


def key_of_rows(rows: Sequence[Sample]) -> str:
    return key_of([xxhash.xxh3_128_hexdigest(row.tobytes()) for row in rows])


def keyed_settings(job: Job, *kinds: Invalidates) -> dict[str, Any]:
    values = {
        name: getattr(job, name) for name, field in FIELDS.items() if any(kind in field.metadata for kind in kinds)
    }
    return {name: value for name, value in values.items() if name in ALWAYS_KEYED or value != FIELDS[name].default}


@dataclass(frozen=True)
class SolveStore:
    """Where one solve of the model keeps its shards, and its calibration rows on their way."""

    solutions: Solutions
    calibration: LaneInput


class JobStore:
    def __init__(
        self, store: WorkStore, job: Job, source: Source, samples: Samples, naming: Naming, rare_forms: list[str]
    ) -> None:
        self._store, self._source, self._samples = store, source, samples
        self._fingerprint, self.quick_digests = source.fingerprint(), source.weights.quick_digests
        model = self._fingerprint + rare_forms
        solving = keyed_settings(job, Invalidates.SOLVES)
        if job.mixed:  # the candidates are the same for every budget and schedule
            solving |= {"widths": job.widths, "schedule": "parallel", "bits": None}
        if samples.held:
            solving["tuning"] = len(samples.held)
        recipe = CUTS - 1 + METHODS[job.method].recipe
        self._first_key = key_of(recipe, model, solving, key_of_rows(samples.calibration))
        reference_key, tuning_key = (
            key_of(CUTS, model, job.format, key_of_rows(rows)) for rows in (samples.gate, samples.tried_on(job))
        )
        digests = {name: described(content).xxh128 for name, content in naming.companions().items()}
        digests |= {name: file.folder.fingerprint(file.name) for name, file in naming.attachments.items()}
        output = keyed_settings(job, Invalidates.OUTPUT)
        output |= {name: getattr(job, name) for name in ALWAYS_KEYED}
        if job.metric:  # nothing tells one function from another, so its trials are never taken as done
            output["metric"] = uuid.uuid4().hex
        self.job_key = key_of(self._first_key, reference_key, output, digests)
        self.solutions = store.solutions(self._first_key)
        self._solves: list[SolveStore] = []  # that this run has used
        self.reference = self._lane_input(reference_key, in_batches(samples.gate))
        self.trial_reference = self._lane_input(tuning_key, in_batches(samples.tried_on(job)))
        self.all_staging = store.staging(self.job_key)
        self.staging = self.all_staging / uuid.uuid4().hex

    def for_solve(self, widths: Mapping[str, int] | None, stacked: bool) -> SolveStore:
        """The job's first solve or, with `widths`, solving again at just these. `stacked` rows run several at once."""
        key = key_of(self._first_key, widths) if widths else self._first_key
        rows, held = self._samples.calibration, self._samples.held
        fitted = in_batches(rows, stacked, set(range(len(rows))) - set(held))
        tuning = in_batches(rows, stacked, held)[:1]
        calibration = self._lane_input(key_of(key, stacked), fitted + tuning, len(fitted))
        self._solves.append(SolveStore(self._store.solutions(key), calibration))
        return self._solves[-1]

    def stored_bytes(self) -> int:
        lane = self.for_solve(None, self._samples.stackable).calibration.lane
        return sum((self.solutions.folder.listing() | lane.folder.listing(deep=True)).values())

    def forget_damaged(self, name: str) -> None:
        for solve in self._solves:
            solve.solutions.forget(name)

    def forget_rows(self) -> None:
        """Activations hold their rows, and could be turned back into them anyway."""
        for lane_input in (self.reference, self.trial_reference, *(solve.calibration for solve in self._solves)):
            lane_input.lane.folder.remove_all()

    def check_source(self) -> None:
        with suppress(FileNotFoundError):
            if self._source.fingerprint() == self._fingerprint:
                return
        self.forget_rows()
        for solve in self._solves:
            solve.solutions.folder.remove_all()
        raise InputError(f"The model in {self._source.folder.label()} changed during the run. Run again.")

    def _lane_input(self, key: str, batches: list[PendingBatch], fitted: int = 0) -> LaneInput:
        return LaneInput(self._store.lane(key, len(batches)), batches, fitted)
