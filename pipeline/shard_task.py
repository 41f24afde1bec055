"""The work on one shard: pass batches through it, sum its statistics, solve it."""

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from algorithms.device import Device
from algorithms.gram import Gram
from pipeline.context import Context, arriving
from pipeline.fleet import Cost
from pipeline.storage import Folder
from pipeline.store import IDS, NUMBERS, Lane, Row, Solutions, Statistics
from shards.decoder import Decoder
from shards.errors import InputError
from shards.runtime import Runner
from shards.spec import Shard
from shards.tensors import Reader

LARGEST = float(np.finfo(np.float32).max)
Peaks = dict[str, float | None]


@dataclass(frozen=True)
class Pass:
    """A lane's way through one shard."""

    lane: Lane
    calibrates: bool
    hands_on: bool


@dataclass(frozen=True)
class ShardTask:
    """Run the `passes`, and solve if there are `solutions` to put the result in.

    With `statistics`, it is one of another task's `halves`: the first leaves its Gram matrices there for the second.
    """

    label: str
    cost: Cost
    span: range
    shard: Shard
    weights: Folder
    decoder: Decoder | None
    passes: Sequence[Pass]
    solutions: Solutions | None
    quantized: bool = False
    all_tokens: int = 0  # in the calibration rows
    glimpses: Mapping[str, str] = field(default_factory=dict)  # of the source's files, as the job found them
    statistics: Statistics | None = None
    halves: "tuple[ShardTask, ShardTask] | None" = None

    @property
    def in_wave(self) -> bool:
        return bool(self.passes)

    def run(self, context: Context) -> None:
        started = time.monotonic()
        reader, peaks = Reader(self.weights), dict[str, float | None]()
        grams = self._run_passes(reader, peaks, context) if self.passes else self._fetch_grams(reader, context)
        if self.solutions:
            context.device.release()
            tensors, findings = self._solve(self.solutions, grams, reader, context)
            self._check_weights()
            self.solutions.mark(self.span, tensors, seconds=time.monotonic() - started, peaks=peaks, **findings)
            if self.statistics:
                self.statistics.folder.remove_all()
        elif self.statistics:
            for index, gram in enumerate(grams.values()):
                self.statistics.put(index, gram.bands())

    def _solve(
        self, solutions: Solutions, grams: dict[str, Gram], reader: Reader, context: Context
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        from shards import solving  # Numba is slow to import

        tokens, rounded = dict[str, int](), dict[str, str]()
        for site in self.shard.sites:
            names = [weight.name for weight in site.weights]
            tokens |= dict.fromkeys(names, grams[site.activation].tokens)
            if objection := solving.objection_to(grams[site.activation], self.all_tokens):
                rounded |= dict.fromkeys(names, objection)
                del grams[site.activation]

        def solved() -> Iterator[tuple[str, np.ndarray]]:
            for result in solving.solve(self.shard, grams, reader, context.device):
                context.check()
                yield result

        return solutions.put_tensors(self.span, solved()), {"tokens": tokens, "rounded": rounded}

    def _check_weights(self) -> None:
        """Nothing made from other bytes may be stored under this job's key, even if the driver dies."""
        used = {tensor.location for tensor in (*self.shard.program.tensors, *(w.tensor for w in self.shard.weights))}
        if any(self.weights.glimpse(name) != self.glimpses[name] for name in used & self.glimpses.keys()):
            raise InputError(f"The model in {self.weights.label()} changed during the run. Run again.")

    def _fetch_grams(self, reader: Reader, context: Context) -> dict[str, Gram]:
        if self.statistics is None:
            return {}
        reader.hold(weight.tensor for site in self.shard.sites for weight in site.weights)
        grams = {site.activation: Gram(site.k, context.device) for site in self.shard.sites}
        for index, gram in enumerate(grams.values()):
            gram.restore(self.statistics.get(index, gram.band_shapes()))
        return grams

    def _run_passes(self, reader: Reader, peaks: Peaks, context: Context) -> dict[str, Gram]:
        assert self.decoder is not None
        device = context.cpu if self.quantized else context.device
        runner = Runner(self.shard.program, self.decoder, reader, device, self.quantized)
        self._check_weights()
        grams: dict[str, Gram] = {}
        for one_pass in self.passes:
            measured = {site.activation: Gram(site.k, device) for site in self.shard.sites if one_pass.calibrates}
            self._run_pass(one_pass, runner, measured, peaks, context)
            grams |= measured
        return grams

    def _run_pass(self, one_pass: Pass, runner: Runner, grams: dict[str, Gram], peaks: Peaks, context: Context) -> None:
        surveyed = self.shard.surveyed if one_pass.calibrates else ()
        gives = self.shard.gives if one_pass.hands_on else ()
        written: Future[None] | None = None
        with ThreadPoolExecutor(1) as writer, arriving(one_pass.lane, self.span.start, context) as batches:
            for index, rows in enumerate(batches):
                context.check()
                results = [runner.run(row[IDS], row, [IDS, NUMBERS, *gives, *surveyed], list(grams)) for row in rows]
                for row, _ in results:
                    peaks.update((name, _peak(row[name], peaks.get(name) or 0)) for name in surveyed)
                if gives:
                    if written:
                        written.result()
                    handed = [{name: row[name] for name in (IDS, NUMBERS, *gives)} for row, _ in results]
                    written = writer.submit(one_pass.lane.put, self.span.stop, index, handed)
                # Each check waits for the device, so the runtime cannot reuse a buffer that is still being read.
                for name, gram in grams.items():
                    self._measure(name, gram, [measured[name] for _, measured in results], rows, context.device)
                del results
            if written:
                written.result()

    def _measure(self, name: str, gram: Gram, runs: list[np.ndarray], rows: list[Row], device: Device) -> None:
        runs = [run.reshape(-1, len(gram.H)) for run in runs]
        gram.add(runs[0] if len(runs) == 1 else device.xp.concatenate(runs))
        if gram.finite:
            return
        peaks = {}
        for run, row in zip(runs, rows, strict=True):
            for number, part in zip(row[NUMBERS], np.array_split(device.to_host(run), len(row[NUMBERS])), strict=True):
                peaks[number + 1] = _peak(part) or 0
        weight = next(site.weights[0].name for site in self.shard.sites if site.activation == name)
        raise InputError(
            f"Calibration sample {max(peaks, key=peaks.__getitem__)} makes the input of {weight!r} ({self.label}) "
            "infinite, NaN or too large to square. Remove that sample, or check the model."
        )


def _peak(values: np.ndarray, so_far: float = 0) -> float | None:
    """The largest magnitude, where NaN counts as the largest of all; None if the values are not floats."""
    if values.dtype.kind != "f":
        return None
    return max(so_far, float(np.nan_to_num(np.abs(values).max(initial=0), nan=LARGEST, posinf=LARGEST)))
