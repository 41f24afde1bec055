"""The tasks of the sequential schedule. Each step is measured, solved, guarded and advanced; each shard is finished."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from algorithms.compute.tiles import tiles
from algorithms.grids.grid import Quantized
from algorithms.solver.fitting import as_stored
from algorithms.statistics.hessian import Hessian
from pipeline.models.source import WeightFiles
from pipeline.storage.store import Lane, Scratch, Solutions
from pipeline.workers.context import Context
from pipeline.workers.scheduler import Task
from shards import solving
from shards.inputs.feeder import Batch, Feeder, row_lengths
from shards.observers import check_statistics, track_peaks
from shards.readahead import ahead
from shards.runtime import Runner
from shards.solving import ColumnGains, Matrices, SiteResults, Solved
from shards.spec import Shard, Site, SolveLog, Step, Weight
from shards.tensors import Reader
from shards.weights.sequential_stats import DriftObserver

Tile = tuple[str, slice]  # some of a weight's columns


@dataclass(frozen=True)
class StepInputs:
    """What a step's tasks share. Batches past the first `fitted` are for tuning."""

    step: Step
    weights: WeightFiles
    feeder: Feeder
    floats: Lane
    quantized: Lane
    fitted: int
    scratch: Scratch
    solved: Scratch  # by site, until the shard is finished
    hands_on: bool

    def batches(self, lane: Lane, share: range, context: Context) -> Iterator[Batch]:
        fetched = context.checked(ahead(lambda index: lane.get(self.step.cut, index), share))
        for index, batch in zip(share, fetched, strict=True):
            if batch is None:
                raise FileNotFoundError(lane.folder.label(f"{self.step.cut}/{index}"))
            yield batch

    @property
    def tuning_batch(self) -> int:
        return self.fitted % self.floats.batches


@dataclass(frozen=True)
class MeasureTask(Task):
    """Take a share of the float lane through the step, and sum how the quantized lane differs at its sites."""

    inputs: StepInputs
    share: range

    def run(self, context: Context) -> SolveLog:
        inputs, solve_log, device = self.inputs, SolveLog(), context.device
        step, reader, shard = inputs.step, Reader(inputs.weights), inputs.step.shard
        gives = shard.gives if inputs.hands_on else ()
        original = Runner(shard.program if gives or shard.peak_tracked else step.prefix, inputs.feeder, reader, device)
        quantized = Runner(step.prefix, inputs.feeder, reader, device)
        observers = [DriftObserver(site, step.streams, reader, device) for site in shard.sites]
        watched = [*(site.activation for site in shard.sites), *step.streams.values()]
        lanes = (inputs.batches(lane, self.share, context) for lane in (inputs.floats, inputs.quantized))
        for index, batch, drifted in zip(self.share, *lanes, strict=True):
            batch, expected = original.observe(batch, [*gives, *shard.peak_tracked], watched)
            track_peaks(solve_log.peaks, shard.peak_tracked, batch)
            if gives:
                inputs.floats.put(step.cut + 1, index, [microbatch.only(gives) for microbatch in batch])
            _, actual = quantized.observe(drifted, [], watched)
            for observer in observers:
                activation, lengths, is_fitted = observer.site.activation, row_lengths(batch), index < inputs.fitted
                if index == inputs.tuning_batch:
                    inputs.scratch.put(("tuning", activation), observer.tuning_sample(expected, actual, lengths))
                if is_fitted:
                    observer.add(expected, actual, lengths)
                runs = [values[activation] for values in expected]
                check_statistics(
                    observer.site, observer.hessian if is_fitted else None, runs, batch, self.label, device
                )
        for observer in observers:
            inputs.scratch.put(("hessian", observer.site.activation, self.share.start), observer.hessian.bands())
            for name, columns, cross_term in observer.cross_terms():
                inputs.scratch.put(("cross term", name, columns.start, self.share.start), [cross_term])
        return solve_log


@dataclass(frozen=True)
class SolveTilesTask(Task):
    """Add up the shares' statistics, and solve some tiles of columns."""

    inputs: StepInputs
    shares: Sequence[range]
    tiles: Sequence[Tile]
    all_tokens: int

    def run(self, context: Context) -> SolveLog:
        solve_log = SolveLog()
        for site in self.inputs.step.shard.sites:
            if own := _tiles_of(site, self.tiles):
                self._solve(site, own, solve_log, context)
        return solve_log

    def _solve(self, site: Site, own: Sequence[Tile], solve_log: SolveLog, context: Context) -> None:
        scratch, device, hessian = self.inputs.scratch, context.device, Hessian(site.k, context.device)
        for share in self.shares:
            hessian.merge(scratch.get(("hessian", site.activation, share.start)))
        if not solving.accepts(site, hessian, self.all_tokens, solve_log):
            return
        matrices, weights = solving.read_matrices(site, Reader(self.inputs.weights)), {w.name: w for w in site.weights}
        solver = solving.SiteSolver(site, hessian, matrices, self.inputs.step.shard.method, device, polishes=True)
        del hessian

        def solve_tile(at: slice) -> None:
            context.check()
            name, columns = own[at.start]
            parts = (next(scratch.get(("cross term", name, columns.start, share.start))) for share in self.shares)
            piece = solver.quantize(
                weights[name], matrices[name][:, columns], *[] if site.is_head else [reduce(np.add, parts)]
            )
            scratch.put(("tile", name, columns.start), [solver.gains, piece.codes, piece.scales, piece.zeros])

        device.for_each(solve_tile, tiles(len(own), 1))


@dataclass(frozen=True)
class GuardTask(Task):
    """Put the tiles together, and keep them if they beat plain rounding."""

    inputs: StepInputs
    tiles: Sequence[Tile]
    unsolved: Collection[str]

    def run(self, context: Context) -> SolveLog:
        inputs, solve_log = self.inputs, SolveLog()
        for site in inputs.step.shard.sites:
            matrices = solving.read_matrices(site, Reader(inputs.weights))
            if site.weights[0].name in self.unsolved:
                solved = solving.rounded(site, matrices)
            else:
                solved = solving.Solved(np.ones(0), {w.name: Quantized.empty(w.grid, w.k, w.n) for w in site.weights})
                for name, columns in _tiles_of(site, self.tiles):
                    solved.gains, *piece = inputs.scratch.get(("tile", name, columns.start))
                    solved.weights[name][columns] = Quantized(*piece)
                X, *drifts = inputs.scratch.get(("tuning", site.activation))
                solved = solving.guarded(
                    site, solved, matrices, X, dict(zip(matrices, drifts, strict=False)), solve_log
                )
            parts = (part for weight in solved.weights.values() for part in (weight.codes, weight.scales, weight.zeros))
            inputs.solved.put(site.activation, [solved.gains, *parts])
        return solve_log


@dataclass(frozen=True)
class AdvanceTask(Task):
    """Take a share of the quantized lane through the step, with the weights just solved."""

    inputs: StepInputs
    share: range

    def run(self, context: Context) -> SolveLog:
        inputs, shard, substitutes = self.inputs, self.inputs.step.shard, dict[Weight, np.ndarray]()
        for site in shard.sites:
            solved = _stored(site, inputs.solved)
            substitutes |= {w: solved.weights[w.name].values(site.k) / solved.gains[:, None] for w in site.weights}
        runner = Runner(shard.program, inputs.feeder, Reader(inputs.weights), context.device, False, substitutes)
        for index, batch in zip(self.share, inputs.batches(inputs.quantized, self.share, context), strict=True):
            inputs.quantized.put(inputs.step.cut + 1, index, runner.run_all(batch, shard.gives))
        return SolveLog()


@dataclass(frozen=True)
class FinishTask(Task):
    """Store a shard's sites as the parallel schedule would have."""

    span: range
    shard: Shard
    solve_log: SolveLog
    weights: WeightFiles
    solved: Scratch
    solutions: Solutions

    def run(self, context: Context) -> None:
        solve_log = SolveLog(seconds=self.solve_log.seconds)
        solve_log.update(self.solve_log)

        def finish_site(site: Site, matrices: Matrices, column_gains: ColumnGains) -> SiteResults:
            solved, matrices = _stored(site, self.solved), dict(matrices)
            # A producer is solved before its consumer's gains are known, so they go into its finished scales.
            for weight in (weight for weight in site.weights if weight.name in column_gains):
                gains, quantized = column_gains[weight.name], solved.weights[weight.name]
                scales = as_stored(quantized.scales / gains, weight.grid.scale_type)
                solved.weights[weight.name] = replace(quantized, scales=scales)
                matrices[weight.name] = matrices[weight.name] / gains
            return solving.site_tensors(site, solved, matrices, solve_log)

        reader, threads = Reader(self.weights), context.device.threads
        tensors = self.solutions.put_tensors(
            self.span, solving.shard_tensors(self.shard, finish_site, reader, threads, solve_log)
        )
        self.weights.check(self.shard)
        self.solutions.mark(self.span, tensors, solve_log)


def _tiles_of(site: Site, tiles: Sequence[Tile]) -> list[Tile]:
    return [tile for tile in tiles if any(tile[0] == weight.name for weight in site.weights)]


def _stored(site: Site, solved: Scratch) -> Solved:
    gains, *parts = solved.get(site.activation)
    return Solved(
        gains, {weight.name: Quantized(*parts[3 * at : 3 * at + 3]) for at, weight in enumerate(site.weights)}
    )
