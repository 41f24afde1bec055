"""Which parts of the work store belong to a job."""

import uuid
from contextlib import suppress
from typing import Any

from pipeline.delivery import described
from pipeline.samples import Samples
from pipeline.settings import Job
from pipeline.source import Source
from pipeline.store import Row, WorkStore, in_batches, key_of, key_of_rows
from pipeline.wave import Route
from shards.errors import InputError

# Raise this with any change to where graphs are cut or to the codes that a method gives, so no old shard is reused.
RECIPE = 1
SOLVE_SETTINGS = ("method", "bits", "block_size", "symmetric", "head_bits", "schedule", "target", "format", "dtype")
OUTPUT_SETTINGS = (*SOLVE_SETTINGS, "layout", "max_file_size", "accuracy_level", "validate", "max_kl")


def settings_of(job: Job, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(job, name) for name in names}


class Checkpoints:
    def __init__(
        self, store: WorkStore, job: Job, source: Source, samples: Samples, companions: dict[str, bytes]
    ) -> None:
        self._store, self._source, self._samples = store, source, samples
        self._fingerprint, self.glimpses = source.fingerprint(), source.glimpses
        self._solve_key = key_of(
            RECIPE, self._fingerprint, settings_of(job, SOLVE_SETTINGS), key_of_rows(samples.calibration)
        )
        reference_key = key_of(RECIPE, self._fingerprint, job.format, key_of_rows(samples.gate))
        digests = {name: described(content).xxh128 for name, content in companions.items()}
        self.job_key = key_of(self._solve_key, reference_key, settings_of(job, OUTPUT_SETTINGS), digests)
        self.solutions = store.solutions(self._solve_key)
        self._stacked = samples.stackable
        self.calibration = self._calibration_route()
        self.reference = self._route(reference_key, in_batches(samples.gate))
        self.all_staging = store.staging(self.job_key)
        self.staging = self.all_staging / uuid.uuid4().hex

    def stored_bytes(self) -> int:
        return sum((self.solutions.folder.listing() | self.calibration.lane.folder.listing(deep=True)).values())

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
        for folder in (self.solutions.folder, self.calibration.lane.folder, self.reference.lane.folder):
            folder.remove_all()
        raise InputError(f"The model in {self._source.folder.label()} changed during the run. Run again.")

    def _calibration_route(self) -> Route:
        return self._route(key_of(self._solve_key, self._stacked), in_batches(self._samples.calibration, self._stacked))

    def _route(self, key: str, batches: list[list[Row]]) -> Route:
        return Route(self._store.lane(key, len(batches)), batches)
