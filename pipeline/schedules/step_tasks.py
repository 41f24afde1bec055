"""The tasks of the sequential schedule. Each step is measured, solved, guarded and advanced; each shard is finished."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from algorithms.compute.tiles import tiles
from algorithms.grids.grid import Quantized
from algorithms.statistics.hessian import Hessian
from pipeline.data.batches import IDS, NUMBERS, lengths_of
from pipeline.schedules.observers import check_statistics, track_peaks
from pipeline.schedules.shard_task import check_weights
from pipeline.storage.folders import Folder
from pipeline.storage.store import Arrays, Lane, Row, Solutions
from pipeline.workers.context import Context
from pipeline.workers.resources import Cost
from shards.inputs.token_feeds import Decoder
from shards.readahead import ahead
from shards.runtime import Runner
from shards.spec import Shard, Site, SolveLog, Step, Weight
from shards.tensors import Reader

if TYPE_CHECKING:
    from shards.solving import Results, Solved

Tile = tuple[str, slice]  # some of a weight's columns


@dataclass(frozen=True)
class StepInputs:
    """What a step's tasks share. Batches past the first `fitted` are for tuning."""

    step: Step
    weights: Folder
    decoder: Decoder
    floats: Lane
    quantized: Lane
    fitted: int
    scratch: Arrays
    solved: Arrays  # by site, until the shard is finished
    hands_on: bool

    def batches(self, lane: Lane, share: range, context: Context) -> Iterator[list[Row]]:
        for index, rows in zip(share, ahead(lambda index: lane.get(self.step.cut, index), share), strict=True):
            context.check()
            if rows is None:
                raise FileNotFoundError(lane.folder.label(f"{self.step.cut}/{index}"))
            yield rows

    @property
    def tuning_batch(self) -> int:
        return self.fitted % self.floats.batches


@dataclass(frozen=True)
class MeasureTask:
    """Take a share of the float lane through the step, and sum how the quantized lane differs at its sites."""

    label: str
    cost: Cost
    inputs: StepInputs
    share: range
    in_wave: bool = False

    def run(self, context: Context) -> SolveLog:
        from shards.weights.sequential_stats import DriftObserver  # Numba is slow to import

        inputs, solve_log, device = self.inputs, SolveLog(), context.device
        step, reader, shard = inputs.step, Reader(inputs.weights), inputs.step.shard
        gives = shard.gives if inputs.hands_on else ()
        original = Runner(shard.program if gives or shard.peak_tracked else step.prefix, inputs.decoder, reader, device)
        quantized = Runner(step.prefix, inputs.decoder, reader, device)
        observers = [DriftObserver(site, step.streams, reader, device) for site in shard.sites]
        watched = [*(site.activation for site in shard.sites), *step.streams.values()]
        lanes = (inputs.batches(lane, self.share, context) for lane in (inputs.floats, inputs.quantized))
        for index, rows, drifted in zip(self.share, *lanes, strict=True):
            runs = [original.run(row[IDS], row, [IDS, NUMBERS, *gives, *shard.peak_tracked], watched) for row in rows]
            track_peaks(solve_log, shard.peak_tracked, [row for row, _ in runs])
            if gives:
                handed = [{name: row[name] for name in (IDS, NUMBERS, *gives)} for row, _ in runs]
                inputs.floats.put(step.cut + 1, index, handed)
            expected = [values for _, values in runs]
            actual = [quantized.run(row[IDS], row, [], watched)[1] for row in drifted]
            for observer in observers:
                activation = observer.site.activation
                if index == inputs.tuning_batch:
                    inputs.scratch.put(
                        ("tuning", activation), observer.tuning_sample(expected, actual, lengths_of(rows))
                    )
                if index < inputs.fitted:
                    observer.add(expected, actual, lengths_of(rows))
                seen, hessian = (
                    [values[activation] for values in expected],
                    observer.hessian if index < inputs.fitted else None,
                )
                check_statistics(observer.site, hessian, seen, rows, self.label, device)
        for observer in observers:
            inputs.scratch.put(("hessian", observer.site.activation, self.share.start), observer.hessian.bands())
            for name, columns, cross_term in observer.cross_terms():
                inputs.scratch.put(("cross term", name, columns.start, self.share.start), [cross_term])
        return solve_log


@dataclass(frozen=True)
class SolveTask:
    """Add up the shares' statistics, and solve some tiles of columns."""

    label: str
    cost: Cost
    inputs: StepInputs
    shares: Sequence[range]
    tiles: Sequence[Tile]
    all_tokens: int
    in_wave: bool = False

    def run(self, context: Context) -> SolveLog:
        solve_log = SolveLog()
        for site in self.inputs.step.shard.sites:
            if own := _tiles_of(site, self.tiles):
                self._solve(site, own, solve_log, context)
        return solve_log

    def _solve(self, site: Site, own: Sequence[Tile], solve_log: SolveLog, context: Context) -> None:
        from shards import solving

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
class GuardTask:
    """Put the tiles together, and keep them if they beat plain rounding."""

    label: str
    cost: Cost
    inputs: StepInputs
    tiles: Sequence[Tile]
    unsolved: Collection[str]
    in_wave: bool = False

    def run(self, context: Context) -> SolveLog:
        from shards import solving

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
class AdvanceTask:
    """Take a share of the quantized lane through the step, with the weights just solved."""

    label: str
    cost: Cost
    inputs: StepInputs
    share: range
    in_wave: bool = False

    def run(self, context: Context) -> SolveLog:
        inputs, shard, substitutes = self.inputs, self.inputs.step.shard, dict[Weight, np.ndarray]()
        for site in shard.sites:
            solved = _stored(site, inputs.solved)
            substitutes |= {w: solved.weights[w.name].values(site.k) / solved.gains[:, None] for w in site.weights}
        runner = Runner(shard.program, inputs.decoder, Reader(inputs.weights), context.device, False, substitutes)
        for index, rows in zip(self.share, inputs.batches(inputs.quantized, self.share, context), strict=True):
            handed = [runner.run(row[IDS], row, [IDS, NUMBERS, *shard.gives])[0] for row in rows]
            inputs.quantized.put(inputs.step.cut + 1, index, handed)
        return SolveLog()


@dataclass(frozen=True)
class FinishTask:
    """Store a shard's sites as the parallel schedule would have."""

    label: str
    cost: Cost
    span: range
    shard: Shard
    solve_log: SolveLog
    weights: Folder
    quick_digests: Mapping[str, str]
    solved: Arrays
    solutions: Solutions
    in_wave: bool = False

    def run(self, context: Context) -> None:
        solve_log = SolveLog(seconds=self.solve_log.seconds)
        solve_log.update(self.solve_log)
        tensors = self.solutions.put_tensors(self.span, self._tensors(solve_log, context))
        check_weights(self.shard, self.weights, self.quick_digests)
        self.solutions.mark(self.span, tensors, solve_log)

    def _tensors(self, solve_log: SolveLog, context: Context) -> Results:
        from algorithms.solver.fitting import as_stored
        from shards import solving

        reader, column_gains = Reader(self.weights), dict[str | None, np.ndarray]()
        for site in reversed(self.shard.sites):
            solved, matrices = _stored(site, self.solved), solving.read_matrices(site, reader)
            # A producer is solved before its consumer's gains are known, so they go into its finished scales.
            for weight in (weight for weight in site.weights if weight.name in column_gains):
                gains, quantized = column_gains[weight.name], solved.weights[weight.name]
                scales = as_stored(quantized.scales / gains, weight.grid.scale_type)
                solved.weights[weight.name] = replace(quantized, scales=scales)
                matrices[weight.name] = matrices[weight.name] / gains
            column_gains[site.producer] = solved.gains
            yield from solving.site_tensors(site, solved, matrices, reader, solve_log)
        yield from solving.plain_tensors(self.shard, reader, context.device.threads, solve_log)


def _tiles_of(site: Site, tiles: Sequence[Tile]) -> list[Tile]:
    return [tile for tile in tiles if any(tile[0] == weight.name for weight in site.weights)]


def _stored(site: Site, solved: Arrays) -> Solved:
    from shards.solving import Solved

    gains, *parts = solved.get(site.activation)
    return Solved(
        gains, {weight.name: Quantized(*parts[3 * at : 3 * at + 3]) for at, weight in enumerate(site.weights)}
    )
