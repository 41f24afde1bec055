"""The work on one shard: pass batches through it, sum its statistics, solve it."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np

from pipeline.data.batches import IDS, NUMBERS, lengths_of
from pipeline.schedules.observers import Observers, check_statistics, track_peaks
from pipeline.storage.folders import Folder
from pipeline.storage.store import Arrays, Lane, Solutions
from pipeline.workers.context import Context, arriving
from pipeline.workers.resources import Cost
from shards.errors import InputError
from shards.inputs.token_feeds import Decoder
from shards.runtime import Runner
from shards.spec import Shard, SolveLog
from shards.tensors import Reader

AVERAGED = 32  # batches, evenly spaced: means settle long before ranges do


@dataclass(frozen=True)
class Pass:
    """A lane's way through one shard."""

    lane: Lane
    calibrates: bool
    hands_on: bool
    fitted: int = 0  # the batches to calibrate on. The next one is for tuning or, if there is none, the first

    @property
    def tuning_batch(self) -> int:
        return self.fitted % self.lane.batches

    def fits_on(self, index: int) -> bool:
        return self.calibrates and index < self.fitted

    def averages(self, index: int) -> bool:
        return self.fits_on(index) and index % math.ceil(self.fitted / AVERAGED) == 0


@dataclass(frozen=True)
class ShardTask:
    """Run the `passes`, and solve if there are `solutions` to put the result in.

    With `statistics`, it is one of another task's `halves`: the first leaves its Hessians there for the second.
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
    quick_digests: Mapping[str, str] = field(default_factory=dict)  # of the source's files, as the job found them
    statistics: Arrays | None = None
    halves: tuple[ShardTask, ShardTask] | None = None

    @property
    def in_wave(self) -> bool:
        return bool(self.passes)

    def run(self, context: Context) -> None:
        started = time.monotonic()
        reader, solve_log = Reader(self.weights), SolveLog()
        observers = self._run_passes(reader, solve_log, context) if self.passes else self._fetch(reader, context)
        if self.solutions:
            context.device.release()
            tensors = self.solutions.put_tensors(self.span, self._solve(observers, reader, solve_log, context))
            check_weights(self.shard, self.weights, self.quick_digests)
            solve_log.seconds = time.monotonic() - started
            self.solutions.mark(self.span, tensors, solve_log)
            if self.statistics:
                self.statistics.folder.remove_all()
        elif self.statistics:
            for name, hessian in observers.hessians.items():
                self.statistics.put(name, chain([observers.tuning[name]], hessian.bands()))
            for key, summary in observers.summaries():
                self.statistics.put(key, summary.bands())

    def _solve(
        self, observers: Observers, reader: Reader, solve_log: SolveLog, context: Context
    ) -> Iterator[tuple[str, np.ndarray]]:
        from shards import solving  # Numba is slow to import
        from shards.activations import linear_weights

        for site in self.shard.sites:
            if not solving.accepts(site, observers.hessians[site.activation], self.all_tokens, solve_log):
                del observers.hessians[site.activation]
        if scheme := self.shard.scheme:
            solve_log.ranges |= scheme.ranges_of(observers.histograms)
        solve = partial(linear_weights.solve, averages=observers.moments) if scheme else solving.solve
        for result in solve(self.shard, observers.hessians, observers.tuning, reader, context.device, solve_log):
            context.check()
            yield result

    def _fetch(self, reader: Reader, context: Context) -> Observers:
        observers = Observers()
        if self.statistics is None:
            return observers
        reader.hold(weight.tensor for site in self.shard.sites for weight in site.weights)
        observers.begin(self.shard, context.device)
        for name, hessian in observers.hessians.items():
            arrays = self.statistics.get(name)
            observers.tuning[name] = next(arrays)
            hessian.merge(arrays)
        for key, summary in observers.summaries():
            summary.merge(self.statistics.get(key))
        return observers

    def _run_passes(self, reader: Reader, solve_log: SolveLog, context: Context) -> Observers:
        assert self.decoder is not None
        device = context.cpu if self.quantized else context.device
        runner, observers = Runner(self.shard.program, self.decoder, reader, device, self.quantized), Observers()
        check_weights(self.shard, self.weights, self.quick_digests)
        for one_pass in self.passes:
            if one_pass.calibrates:
                observers.begin(self.shard, device)
            self._run_pass(one_pass, runner, observers, solve_log, context)
        return observers

    def _run_pass(
        self, one_pass: Pass, runner: Runner, observers: Observers, solve_log: SolveLog, context: Context
    ) -> None:
        sites = self.shard.sites if one_pass.calibrates else ()
        tracked = self.shard.peak_tracked if one_pass.calibrates else ()
        gives = self.shard.gives if one_pass.hands_on else ()
        watched = [site.activation for site in sites]
        written: Future[None] | None = None
        with ThreadPoolExecutor(1) as writer, arriving(one_pass.lane, self.span.start, context) as batches:
            for index, rows in enumerate(batches):
                context.check()
                ranged = self.shard.ranged if one_pass.fits_on(index) else ()
                averaged = self.shard.averaged if one_pass.averages(index) else ()
                wanted = [IDS, NUMBERS, *gives, *tracked, *ranged, *(weight.ends[0] for weight in averaged)]
                results = [runner.run(row[IDS], row, wanted, watched) for row in rows]
                on_host = [values for values, _ in results]
                track_peaks(solve_log, tracked, on_host)
                if gives:
                    if written:
                        written.result()
                    batch = [{name: values[name] for name in (IDS, NUMBERS, *gives)} for values in on_host]
                    written = writer.submit(one_pass.lane.put, self.span.stop, index, batch)
                for values in on_host:
                    observers.add_ranges(values, ranged, averaged, self.label, context.device.threads)
                # Each sum and check waits for the device, so the runtime cannot reuse a buffer that is still in use.
                for site in sites:
                    runs = [on_device[site.activation] for _, on_device in results]
                    if index == one_pass.tuning_batch:
                        observers.keep_for_tuning(site, runs, context.device)
                    hessian = observers.hessians[site.activation] if one_pass.fits_on(index) else None
                    if hessian is not None:
                        hessian.add(context.device.joined(runs, site.k), lengths_of(rows))
                    check_statistics(site, hessian, runs, rows, self.label, context.device)
                del results, on_host
            if written:
                written.result()


def check_weights(shard: Shard, folder: Folder, quick_digests: Mapping[str, str]) -> None:
    """Nothing made from other bytes may be stored under this job's key, even if the driver dies."""
    used = {tensor.location for tensor in (*shard.program.tensors, *(weight.tensor for weight in shard.weights))}
    if any(folder.quick_digest(name) != quick_digests[name] for name in used & quick_digests.keys()):
        raise InputError(f"The model in {folder.label()} changed during the run. Run again.")
