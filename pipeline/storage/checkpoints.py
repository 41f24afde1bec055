"""Which parts of the work store belong to a job."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from algorithms.methods import METHODS
from pipeline import activation_settings
from pipeline.data.batches import Batch, in_batches
from pipeline.data.samples import Samples
from pipeline.models.source import Source
from pipeline.output.naming import Naming
from pipeline.schedules.wave import Route
from pipeline.settings import FIELDS, Job
from pipeline.storage.folders import described
from pipeline.storage.store import WorkStore, key_of, key_of_rows
from shards.errors import InputError

# Raise this with any change to where graphs are cut, so that no old shard or activation is reused.
CUTS = 1
SOLVE_SETTINGS = ("method", "bits", "block_size", "symmetric", "head_bits", "schedule", "target", "format", "dtype")
OUTPUT_SETTINGS = (*SOLVE_SETTINGS, "layout", "max_file_size", "accuracy_level", "validate", "max_kl")
# These enter a key only when they are set, so that a new setting leaves every stored key as it is.
RARE_SOLVE_SETTINGS = ("zero_points", "override", *activation_settings.SETTINGS)
RARE_OUTPUT_SETTINGS = (
    "dim",
    "opset",
    "min_snr",
    "min_agreement",
    "max_loss",
    "max_trials",
    "budget_bits",
    "target_kl",
)


def settings_of(job: Job, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(job, name) for name in names}


def rare_settings_of(job: Job, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in settings_of(job, names).items() if value != FIELDS[name].default}


class Checkpoints:
    def __init__(
        self, store: WorkStore, job: Job, source: Source, samples: Samples, naming: Naming, rare_forms: list[str]
    ) -> None:
        """`rare_forms` are those in the graph that change where it is cut. Most graphs have none."""
        self._store, self._source, self._samples = store, source, samples
        self._fingerprint, self.glimpses = source.fingerprint(), source.glimpses
        model = self._fingerprint + rare_forms
        solving = settings_of(job, SOLVE_SETTINGS) | rare_settings_of(job, RARE_SOLVE_SETTINGS)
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
        output = settings_of(job, OUTPUT_SETTINGS) | rare_settings_of(job, RARE_OUTPUT_SETTINGS)
        if job.metric:  # nothing tells one function from another, so its trials are never taken as done
            output["metric"] = uuid.uuid4().hex
        self.job_key = key_of(self._first_key, reference_key, output, digests)
        self._stacked = samples.stackable
        self.turn_to(None)
        self.reference = self._route(reference_key, in_batches(samples.gate))
        self.tuning = self._route(tuning_key, in_batches(samples.tried_on(job)))
        self.all_staging = store.staging(self.job_key)
        self.staging = self.all_staging / uuid.uuid4().hex

    def turn_to(self, widths: Mapping[str, int] | None) -> None:
        """Use the checkpoints of the job's first solve or, with `widths`, those of solving again at just these."""
        self._solve_key = key_of(self._first_key, widths) if widths else self._first_key
        self.solutions = self._store.solutions(self._solve_key)
        self.calibration = self._calibration_route()

    def stored_bytes(self) -> int:
        return sum((self.solutions.folder.listing() | self.calibration.lane.folder.listing(deep=True)).values())

    def forget_rows(self) -> None:
        """Once the job has ended. Activations hold their rows, and could be turned back into them anyway."""
        for route in (self.calibration, self.reference, self.tuning):
            route.lane.folder.remove_all()
        self.all_staging.remove_all()

    def stop_stacking(self) -> bool:
        """Run calibration rows one at a time from now on. False if they already were."""
        was_stacked, self._stacked = self._stacked, False
        if was_stacked:
            self.calibration.lane.folder.remove_all()
            self.calibration = self._calibration_route()
        return was_stacked

    def check_source(self) -> None:
        with suppress(FileNotFoundError):
            if self._source.fingerprint() == self._fingerprint:
                return
        for folder in (
            self.solutions.folder,
            *(route.lane.folder for route in (self.calibration, self.reference, self.tuning)),
        ):
            folder.remove_all()
        raise InputError(f"The model in {self._source.folder.label()} changed during the run. Run again.")

    def _calibration_route(self) -> Route:
        rows, held = self._samples.calibration, self._samples.held
        fitted = in_batches(rows, self._stacked, set(range(len(rows))) - set(held))
        tuning = in_batches(rows, self._stacked, held)[:1]
        return self._route(key_of(self._solve_key, self._stacked), fitted + tuning, len(fitted))

    def _route(self, key: str, batches: list[Batch], fitted: int = 0) -> Route:
        return Route(self._store.lane(key, len(batches)), batches, fitted)
