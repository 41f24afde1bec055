"""The tasks of the sequential schedule. Each step is measured, solved, guarded and advanced; each shard is finished."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from algorithms.gram import Gram
from algorithms.grid import Quantized
from algorithms.tiles import tiles
from pipeline.data.batches import IDS, NUMBERS, Row, lengths_of
from pipeline.schedules.evidence import check_statistics, survey
from pipeline.schedules.shard_task import check_weights
from pipeline.storage.folders import Folder
from pipeline.storage.store import Arrays, Lane, Solutions
from pipeline.workers.context import Context
from pipeline.workers.fleet import Cost
from shards.decoder import Decoder
from shards.readahead import ahead
from shards.runtime import Runner
from shards.spec import Findings, Shard, Site, Step, Weight
from shards.tensors import Reader

if TYPE_CHECKING:
    from shards.solving import Results, Solved

Tile = tuple[str, slice]  # some of a weight's columns


@dataclass(frozen=True)
class Setting:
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
    setting: Setting
    share: range
    in_wave: bool = False

    def run(self, context: Context) -> Findings:
        from shards.correcting import Tally  # Numba is slow to import

        setting, findings, device = self.setting, Findings(), context.device
        step, reader, shard = setting.step, Reader(setting.weights), setting.step.shard
        gives = shard.gives if setting.hands_on else ()
        original = Runner(shard.program if gives or shard.surveyed else step.prefix, setting.decoder, reader, device)
        quantized = Runner(step.prefix, setting.decoder, reader, device)
        tallies = [Tally(site, step.streams, reader, device) for site in shard.sites]
        watched = [*(site.activation for site in shard.sites), *step.streams.values()]
        lanes = (setting.batches(lane, self.share, context) for lane in (setting.floats, setting.quantized))
        for index, rows, drifted in zip(self.share, *lanes, strict=True):
            runs = [original.run(row[IDS], row, [IDS, NUMBERS, *gives, *shard.surveyed], watched) for row in rows]
            survey(findings, shard.surveyed, [row for row, _ in runs])
            if gives:
                handed = [{name: row[name] for name in (IDS, NUMBERS, *gives)} for row, _ in runs]
                setting.floats.put(step.cut + 1, index, handed)
            expected = [values for _, values in runs]
            actual = [quantized.run(row[IDS], row, [], watched)[1] for row in drifted]
            for tally in tallies:
                activation = tally.site.activation
                if index == setting.tuning_batch:
                    setting.scratch.put(("tuning", activation), tally.tuning_sample(expected, actual, lengths_of(rows)))
                if index < setting.fitted:
                    tally.add(expected, actual, lengths_of(rows))
                seen, gram = [values[activation] for values in expected], tally.gram if index < setting.fitted else None
                check_statistics(tally.site, gram, seen, rows, self.label, device)
        for tally in tallies:
            setting.scratch.put(("gram", tally.site.activation, self.share.start), tally.gram.bands())
            for name, columns, pull in tally.pulls():
                setting.scratch.put(("pull", name, columns.start, self.share.start), [pull])
        return findings


@dataclass(frozen=True)
class SolveTask:
    """Add up the shares' statistics, and solve some tiles of columns."""

    label: str
    cost: Cost
    setting: Setting
    shares: Sequence[range]
    tiles: Sequence[Tile]
    all_tokens: int
    in_wave: bool = False

    def run(self, context: Context) -> Findings:
        findings = Findings()
        for site in self.setting.step.shard.sites:
            if own := _tiles_of(site, self.tiles):
                self._solve(site, own, findings, context)
        return findings

    def _solve(self, site: Site, own: Sequence[Tile], findings: Findings, context: Context) -> None:
        from shards import solving

        scratch, device, gram = self.setting.scratch, context.device, Gram(site.k, context.device)
        for share in self.shares:
            gram.merge(scratch.get(("gram", site.activation, share.start)))
        if not solving.accepts(site, gram, self.all_tokens, findings):
            return
        matrices, weights = solving.read_matrices(site, Reader(self.setting.weights)), {w.name: w for w in site.weights}
        solver = solving.SiteSolver(site, gram, matrices, self.setting.step.shard.method, device, polishes=True)
        del gram

        def solve_tile(at: slice) -> None:
            context.check()
            name, columns = own[at.start]
            parts = (next(scratch.get(("pull", name, columns.start, share.start))) for share in self.shares)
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
    setting: Setting
    tiles: Sequence[Tile]
    unsolved: Collection[str]
    in_wave: bool = False

    def run(self, context: Context) -> Findings:
        from shards import solving

        setting, findings = self.setting, Findings()
        for site in setting.step.shard.sites:
            matrices = solving.read_matrices(site, Reader(setting.weights))
            if site.weights[0].name in self.unsolved:
                solved = solving.rounded(site, matrices)
            else:
                solved = solving.Solved(np.ones(0), {w.name: Quantized.empty(w.grid, w.k, w.n) for w in site.weights})
                for name, columns in _tiles_of(site, self.tiles):
                    solved.gains, *piece = setting.scratch.get(("tile", name, columns.start))
                    solved.weights[name][columns] = Quantized(*piece)
                X, *drifts = setting.scratch.get(("tuning", site.activation))
                solved = solving.guarded(site, solved, matrices, X, dict(zip(matrices, drifts, strict=False)), findings)
            parts = (part for weight in solved.weights.values() for part in (weight.codes, weight.scales, weight.zeros))
            setting.solved.put(site.activation, [solved.gains, *parts])
        return findings


@dataclass(frozen=True)
class AdvanceTask:
    """Take a share of the quantized lane through the step, with the weights just solved."""

    label: str
    cost: Cost
    setting: Setting
    share: range
    in_wave: bool = False

    def run(self, context: Context) -> Findings:
        setting, shard, substitutes = self.setting, self.setting.step.shard, dict[Weight, np.ndarray]()
        for site in shard.sites:
            solved = _stored(site, setting.solved)
            substitutes |= {w: solved.weights[w.name].values(site.k) / solved.gains[:, None] for w in site.weights}
        runner = Runner(shard.program, setting.decoder, Reader(setting.weights), context.device, False, substitutes)
        for index, rows in zip(self.share, setting.batches(setting.quantized, self.share, context), strict=True):
            handed = [runner.run(row[IDS], row, [IDS, NUMBERS, *shard.gives])[0] for row in rows]
            setting.quantized.put(setting.step.cut + 1, index, handed)
        return Findings()


@dataclass(frozen=True)
class FinishTask:
    """Store a shard's sites as the parallel schedule would have."""

    label: str
    cost: Cost
    span: range
    shard: Shard
    findings: Findings
    weights: Folder
    glimpses: Mapping[str, str]
    solved: Arrays
    solutions: Solutions
    in_wave: bool = False

    def run(self, context: Context) -> None:
        findings = Findings(seconds=self.findings.seconds)
        findings.update(self.findings)
        tensors = self.solutions.put_tensors(self.span, self._tensors(findings, context))
        check_weights(self.shard, self.weights, self.glimpses)
        self.solutions.mark(self.span, tensors, findings)

    def _tensors(self, findings: Findings, context: Context) -> Results:
        from algorithms.fitting import as_stored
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
            yield from solving.site_tensors(site, solved, matrices, reader, findings)
        yield from solving.plain_tensors(self.shard, reader, context.device.threads, findings)


def _tiles_of(site: Site, tiles: Sequence[Tile]) -> list[Tile]:
    return [tile for tile in tiles if any(tile[0] == weight.name for weight in site.weights)]


def _stored(site: Site, solved: Arrays) -> Solved:
    from shards.solving import Solved

    gains, *parts = solved.get(site.activation)
    return Solved(
        gains, {weight.name: Quantized(*parts[3 * at : 3 * at + 3]) for at, weight in enumerate(site.weights)}
    )
