"""The work on one shard: pass batches through it, sum its statistics, solve it."""

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np

from algorithms.sampling import TUNING_TOKENS
from pipeline.data.batches import IDS, NUMBERS, lengths_of
from pipeline.schedules.evidence import Evidence, check_statistics, count_values, survey
from pipeline.storage.folders import Folder
from pipeline.storage.store import Arrays, Lane, Solutions
from pipeline.workers.context import Context, arriving
from pipeline.workers.fleet import Cost
from shards.decoder import Decoder
from shards.errors import InputError
from shards.runtime import Runner
from shards.spec import Findings, Shard
from shards.tensors import Reader

AVERAGED = 32  # batches, evenly spaced: means settle long before ranges do


@dataclass(frozen=True)
class Pass:
    """A lane's way through one shard."""

    lane: Lane
    calibrates: bool
    hands_on: bool
    fitted: int = 0  # the batches to calibrate on. The next one is for tuning or, if there is none, the first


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
    statistics: Arrays | None = None
    halves: tuple[ShardTask, ShardTask] | None = None

    @property
    def in_wave(self) -> bool:
        return bool(self.passes)

    def run(self, context: Context) -> None:
        started = time.monotonic()
        reader, findings = Reader(self.weights), Findings()
        evidence = self._run_passes(reader, findings, context) if self.passes else self._fetch(reader, context)
        if self.solutions:
            context.device.release()
            tensors = self.solutions.put_tensors(self.span, self._solve(evidence, reader, findings, context))
            check_weights(self.shard, self.weights, self.glimpses)
            findings.seconds = time.monotonic() - started
            self.solutions.mark(self.span, tensors, findings)
            if self.statistics:
                self.statistics.folder.remove_all()
        elif self.statistics:
            for name, gram in evidence.grams.items():
                self.statistics.put(name, chain([evidence.tuning[name]], gram.bands()))
            for key, summary in evidence.summaries():
                self.statistics.put(key, summary.bands())

    def _solve(
        self, evidence: Evidence, reader: Reader, findings: Findings, context: Context
    ) -> Iterator[tuple[str, np.ndarray]]:
        from shards import smoothing, solving  # Numba is slow to import

        for site in self.shard.sites:
            if not solving.accepts(site, evidence.grams[site.activation], self.all_tokens, findings):
                del evidence.grams[site.activation]
        if scheme := self.shard.scheme:
            findings.ranges |= scheme.ranges_of(evidence.histograms)
        solve = partial(smoothing.solve, averages=evidence.moments) if scheme else solving.solve
        for result in solve(self.shard, evidence.grams, evidence.tuning, reader, context.device, findings):
            context.check()
            yield result

    def _fetch(self, reader: Reader, context: Context) -> Evidence:
        evidence = Evidence()
        if self.statistics is None:
            return evidence
        reader.hold(weight.tensor for site in self.shard.sites for weight in site.weights)
        evidence.begin(self.shard, context.device)
        for name, gram in evidence.grams.items():
            arrays = self.statistics.get(name)
            evidence.tuning[name] = next(arrays)
            gram.merge(arrays)
        for key, summary in evidence.summaries():
            summary.merge(self.statistics.get(key))
        return evidence

    def _run_passes(self, reader: Reader, findings: Findings, context: Context) -> Evidence:
        assert self.decoder is not None
        device = context.cpu if self.quantized else context.device
        runner, evidence = Runner(self.shard.program, self.decoder, reader, device, self.quantized), Evidence()
        check_weights(self.shard, self.weights, self.glimpses)
        for one_pass in self.passes:
            if one_pass.calibrates:
                evidence.begin(self.shard, device)
            self._run_pass(one_pass, runner, evidence, findings, context)
        return evidence

    def _run_pass(
        self, one_pass: Pass, runner: Runner, evidence: Evidence, findings: Findings, context: Context
    ) -> None:
        sites, surveyed = (self.shard.sites, self.shard.surveyed) if one_pass.calibrates else ((), ())
        gives, device = self.shard.gives if one_pass.hands_on else (), context.device
        watched = [site.activation for site in sites]
        written: Future[None] | None = None
        with ThreadPoolExecutor(1) as writer, arriving(one_pass.lane, self.span.start, context) as batches:
            for index, rows in enumerate(batches):
                context.check()
                is_fitted = one_pass.calibrates and index < one_pass.fitted
                ranged = self.shard.ranged if is_fitted else ()
                averaged = self.shard.averaged if is_fitted and index % -(-one_pass.fitted // AVERAGED) == 0 else ()
                wanted = [IDS, NUMBERS, *gives, *surveyed, *ranged, *(weight.ends[0] for weight in averaged)]
                results = [runner.run(row[IDS], row, wanted, watched) for row in rows]
                survey(findings, surveyed, [row for row, _ in results])
                if gives:
                    if written:
                        written.result()
                    handed = [{name: row[name] for name in (IDS, NUMBERS, *gives)} for row, _ in results]
                    written = writer.submit(one_pass.lane.put, self.span.stop, index, handed)
                for row, _ in results:
                    count_values({name: evidence.histograms[name] for name in ranged}, row, self.label, device.threads)
                    for weight in averaged:
                        evidence.moments[weight.ends[0]].add(row[weight.ends[0]], channels_first=bool(weight.kernel))
                # Each sum and check waits for the device, so the runtime cannot reuse a buffer that is still in use.
                for site in sites:
                    runs, gram = [values[site.activation] for _, values in results], evidence.grams[site.activation]
                    if index == one_pass.fitted % one_pass.lane.batches:
                        X = device.joined(runs, site.k)[:TUNING_TOKENS]
                        evidence.tuning[site.activation] = device.to_host(X).astype(np.float32)
                    if index < one_pass.fitted:
                        gram.add(device.joined(runs, site.k), lengths_of(rows))
                    check_statistics(site, gram if index < one_pass.fitted else None, runs, rows, self.label, device)
                del results
            if written:
                written.result()


def check_weights(shard: Shard, folder: Folder, glimpses: Mapping[str, str]) -> None:
    """Nothing made from other bytes may be stored under this job's key, even if the driver dies."""
    used = {tensor.location for tensor in (*shard.program.tensors, *(weight.tensor for weight in shard.weights))}
    if any(folder.glimpse(name) != glimpses[name] for name in used & glimpses.keys()):
        raise InputError(f"The model in {folder.label()} changed during the run. Run again.")
