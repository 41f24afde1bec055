"""The work on one shard: take batches through it, observe them, and solve it."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pipeline.models.source import WeightFiles
from pipeline.storage.store import Lane, Scratch, Solutions
from pipeline.workers.context import Context, arriving
from pipeline.workers.scheduler import Task
from shards.experts.runner import ExpertRunner
from shards.inputs.feeder import Batch, Feeder
from shards.observers import Observers, check_statistics, track_peaks
from shards.runtime import Runner
from shards.spec import Shard, SolveLog
from shards.tensors import Reader
from shards.weights.quantizer import Quantizer

AVERAGED = 32  # batches, evenly spaced: means settle long before ranges do


@dataclass(frozen=True, kw_only=True)
class ForwardTask(Task):
    """Take lanes through a shard, and hand their batches on to the next."""

    in_wave = True
    span: range
    shard: Shard
    weights: WeightFiles
    feeder: Feeder
    lanes: Sequence[Lane]
    quantized: bool = False  # whether the shard is cut from the stitched model

    @property
    def inputs(self) -> Sequence[Lane]:
        return self.lanes

    def has_input(self) -> bool:
        return all(lane.is_complete(self.span.start) for lane in self.inputs)

    def discard_input(self) -> None:
        for lane in self.inputs:
            lane.discard(self.span.start)

    def run(self, context: Context) -> Any:
        self.forward(Reader(self.weights), context)

    def forward(self, reader: Reader, context: Context) -> Observers:
        device = context.cpu if self.quantized else context.device
        if self.shard.program.mixtures and not self.quantized:
            runner: Runner = ExpertRunner(self.shard.program, self.feeder, reader, device)
        else:
            runner = Runner(self.shard.program, self.feeder, reader, device, self.quantized)
        self.weights.check(self.shard)
        for lane in self.lanes:
            with arriving(lane, self.span.start, context) as batches, self._handing_on(lane) as hand_on:
                for index, batch in enumerate(runner.prepared(batches)):
                    hand_on(index, runner.run_all(batch, self.shard.gives))
        return self._observe(runner, context)

    def _observe(self, runner: Runner, context: Context) -> Observers:
        return Observers()

    @contextmanager
    def _handing_on(self, lane: Lane) -> Iterator[Callable[[int, Batch], None]]:
        """Each batch is written while the next is computed."""
        writes: list[Future[None]] = []

        def hand_on(index: int, batch: Batch) -> None:
            if writes:
                writes.pop().result()
            writes.append(writer.submit(lane.put, self.span.stop, index, batch))

        with ThreadPoolExecutor(1) as writer:
            yield hand_on
            for write in writes:
                write.result()


@dataclass(frozen=True, kw_only=True)
class ObserveTask(ForwardTask):
    """After the other lanes, take the calibration rows through the shard's observers."""

    quantizer: Quantizer
    calibration: Lane
    fitted: int  # the batches to calibrate on. The next one is for tuning or, if there is none, the first
    tokens: int  # in those batches
    hands_on: bool

    @property
    def inputs(self) -> Sequence[Lane]:
        return [*self.lanes, self.calibration]

    def _observe(self, runner: Runner, context: Context) -> Observers:
        shard, lane, device = self.shard, self.calibration, context.device
        observers = self.quantizer.observers(shard, self.tokens, device)
        gives = shard.gives if self.hands_on else ()
        activations = [site.activation for site in shard.sites]
        routing = [name for site in shard.experts for name in (site.mixture.tokens, site.mixture.router)]
        with arriving(lane, self.span.start, context) as batches, self._handing_on(lane) as hand_on:
            for index, batch in enumerate(runner.prepared(batches)):
                is_fitted = index < self.fitted
                ranged = shard.ranged if is_fitted else ()
                averaged = shard.averaged if is_fitted and index % math.ceil(self.fitted / AVERAGED) == 0 else ()
                wanted = [*gives, *shard.peak_tracked, *ranged, *(weight.ends[0] for weight in averaged), *routing]
                batch, on_device = runner.observe(batch, wanted, activations)
                track_peaks(observers.peaks, shard.peak_tracked, batch)
                if gives:
                    hand_on(index, [microbatch.only(gives) for microbatch in batch])
                for microbatch in batch:
                    observers.add_ranges(microbatch, ranged, averaged, self.label, device.threads)
                for experts in shard.experts:
                    if index == self.fitted % lane.batches:
                        observers.routed_tuning[experts.activation].add(experts.mixture, batch, self.label)
                    if is_fitted:
                        observers.routed[experts.activation].add(experts.mixture, batch, self.label)
                # Each sum and check waits for the device, so the runtime cannot reuse a buffer that is still in use.
                for site in shard.sites:
                    runs = [values[site.activation] for values in on_device]
                    if index == self.fitted % lane.batches:
                        observers.keep_for_tuning(site, runs, device)
                    if is_fitted:
                        observers.add_site(site, runs, batch, self.label, device)
                    else:
                        check_statistics(site, None, runs, batch, self.label, device)
                del batch, on_device
        return observers


@dataclass(frozen=True, kw_only=True)
class SolveTask(Task):
    """Solve a shard, and store it. Alone, it is for a shard that needs no data."""

    span: range
    shard: Shard
    weights: WeightFiles
    quantizer: Quantizer
    solutions: Solutions

    def run(self, context: Context) -> None:
        self.solve(Observers(), Reader(self.weights), time.monotonic(), context)

    def solve(self, observers: Observers, reader: Reader, started: float, context: Context) -> None:
        context.device.release()
        solve_log = SolveLog(peaks=observers.peaks)
        results = self.quantizer.solve(self.shard, observers, reader, context.device, solve_log)
        tensors = self.solutions.put_tensors(self.span, context.checked(results))
        self.weights.check(self.shard)
        solve_log.seconds = time.monotonic() - started
        self.solutions.mark(self.span, tensors, solve_log)


@dataclass(frozen=True)
class QuantizeTask(Task):
    """Both on one worker, which reads the shard's weights once."""

    in_wave = True
    forward: ForwardTask
    solve: SolveTask

    def has_input(self) -> bool:
        return self.forward.has_input()

    def discard_input(self) -> None:
        self.forward.discard_input()

    def run(self, context: Context) -> None:
        started, reader = time.monotonic(), Reader(self.solve.weights)
        self.solve.solve(self.forward.forward(reader, context), reader, started, context)


@dataclass(frozen=True)
class HandOverTask(Task):
    """Observe a shard, and leave its statistics for a `TakeOverTask`."""

    in_wave = True
    observe: ObserveTask
    statistics: Scratch

    def run(self, context: Context) -> None:
        self.statistics.put("observers", self.observe.forward(Reader(self.observe.weights), context).bands())


@dataclass(frozen=True)
class TakeOverTask(Task):
    solve: SolveTask
    statistics: Scratch
    tokens: int

    def run(self, context: Context) -> None:
        solve, started, reader = self.solve, time.monotonic(), Reader(self.solve.weights)
        reader.hold(weight.tensor for site in solve.shard.sites for weight in site.weights)
        observers = solve.quantizer.observers(solve.shard, self.tokens, context.device)
        observers.merge(self.statistics.get("observers"))
        solve.solve(observers, reader, started, context)
        self.statistics.folder.remove_all()


def can_be_cut_smaller(task: Task) -> bool:
    """Whether it is a first wave's task whose shard has several segments, and is not yet solved."""
    match task:
        case SolveTask() | ObserveTask():
            return len(task.span) > 1
        case QuantizeTask(solve=inner) | TakeOverTask(solve=inner) | HandOverTask(observe=inner):
            return can_be_cut_smaller(inner)
    return False
