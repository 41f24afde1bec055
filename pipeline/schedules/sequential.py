"""The sequential schedule: solve each site in turn, on the activations of the model as quantized so far.

Two lanes go through the graph, the float model's and the quantized one's. Workers share a site's rows, whose statistics
add, and then its columns. The shares depend on the data and the shapes alone, so the bytes are those of any fleet.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from algorithms.tiles import column_tiles
from pipeline.models.source import Source
from pipeline.planning import costs
from pipeline.planning.plan import Part, Plan
from pipeline.schedules.step_tasks import AdvanceTask, FinishTask, GuardTask, MeasureTask, Setting, SolveTask
from pipeline.schedules.wave import Route
from pipeline.storage.folders import Folder
from pipeline.storage.store import Arrays, Lane, Solutions
from pipeline.workers.stage import Crew
from shards.spec import Findings, Step

TITLE = "Correcting"
BATCHES_IN_A_SHARE = 4  # fewer would cost more to store than to compute
MOST_SHARES = 32


@dataclass(frozen=True)
class Corrector:
    plan: Plan
    source: Source
    solutions: Solutions
    route: Route
    scratch: Folder  # of this run alone
    crew: Crew

    def solve(self) -> None:
        parts, solved = self.plan.parts, self.solutions.spans()
        unsolved = [index for index, part in enumerate(parts) if part.shard.has_results and part.span not in solved]
        if not unsolved:
            return
        complete = set.intersection(*(lane.complete_cuts() for lane in self._lanes))
        first = max((index for index in range(unsolved[0] + 1) if parts[index].span.start in complete), default=0)
        if parts[first].span.start not in complete:
            for lane in self._lanes:
                lane.fill(self.route.batches)
        with self.crew.progress.stage(TITLE, [part.cost.flops for part in parts[first : unsolved[-1] + 1]]) as advance:
            for index in range(first, unsolved[-1] + 1):
                self._solve_part(f"shard {index}", parts[index], index < unsolved[-1], index in unsolved)
                advance(index - first)

    @property
    def _lanes(self) -> tuple[Lane, Lane]:
        lane = self.route.lane
        return replace(lane, folder=lane.folder / "float"), replace(lane, folder=lane.folder / "quantized")

    def _solve_part(self, label: str, part: Part, hands_on: bool, is_new: bool) -> None:
        assert self.plan.decoder is not None
        started, findings, results = time.monotonic(), Findings(), Arrays(self.scratch / "solved")
        for step in part.steps:
            setting = Setting(
                step, self.source.folder, self.plan.decoder, *self._lanes, self.route.fitted,
                Arrays(self.scratch / "step"), results, hands_on or step is not part.steps[-1],
            )  # fmt: skip
            self._take_step(label, part, setting, findings)
            if step.cut != part.span.start:  # a run that resumes starts from that one
                for lane in self._lanes:
                    lane.discard(step.cut)
        findings.seconds = time.monotonic() - started
        if is_new:
            cost = replace(costs.copy_cost(0), memory=part.cost.memory)
            places = self.source.folder, self.source.glimpses, results, self.solutions
            self.crew.run_quietly(TITLE, [FinishTask(label, cost, part.span, part.shard, findings, *places)])
        results.folder.remove_all()
        for lane in self._lanes:
            lane.discard(part.span.start)

    def _take_step(self, label: str, part: Part, setting: Setting, findings: Findings) -> None:
        step, shares = setting.step, shares_of(self.route.lane.batches)
        measuring, solving, advancing = (
            replace(cost, memory=min(cost.memory, part.cost.memory))
            for cost in costs.step_costs(step.shard, self.plan.load, len(shares))
        )

        def run(tasks: Sequence[MeasureTask | SolveTask | GuardTask | AdvanceTask]) -> None:
            for found in self.crew.run_quietly(TITLE, tasks):
                findings.update(found)

        run([MeasureTask(label, measuring, setting, share) for share in shares])
        if step.shard.sites:
            tiles, tokens = _tiles(step), self.route.fitted_tokens
            count = min(len(tiles), max(1, len(self.crew.pool.workers())))
            run([SolveTask(label, solving, setting, shares, tiles[at::count], tokens) for at in range(count)])
            run([GuardTask(label, replace(advancing, flops=0), setting, tiles, set(findings.rounded))])
        if setting.hands_on:
            run([AdvanceTask(label, advancing, setting, share) for share in shares])
        setting.scratch.folder.remove_all()


def shares_of(batches: int) -> list[range]:
    """A power of two of them, as fleets usually are."""
    count = min(batches, MOST_SHARES, 2 ** max(1, round(math.log2(batches / BATCHES_IN_A_SHARE))))
    return [range(at, batches, count) for at in range(count)]


def _tiles(step: Step) -> list[tuple[str, slice]]:
    return [
        (weight.name, columns)
        for site in step.shard.sites
        for weight in site.weights
        for columns in column_tiles(weight.n)
    ]
