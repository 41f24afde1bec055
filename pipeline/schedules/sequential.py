"""The sequential schedule: solve each site in turn, on the activations of the model as quantized so far.

Two lanes go through the graph, the float model's and the quantized one's. Workers share a site's rows, whose statistics
add, and then its columns. The shares depend on the data and the shapes alone, so the bytes are those of any fleet.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from algorithms.compute.tiles import column_tiles
from pipeline.models.source import Source
from pipeline.planning import costs
from pipeline.planning.plan import Plan, PlannedShard
from pipeline.schedules.step_tasks import AdvanceTask, FinishTask, GuardTask, MeasureTask, SolveTilesTask, StepInputs
from pipeline.schedules.wave import LaneInput
from pipeline.storage.folders import Folder
from pipeline.storage.store import Lane, Scratch, Solutions
from pipeline.workers.executor import Executor
from pipeline.workers.scheduler import Task
from shards.spec import SolveLog, Step

TITLE = "Correcting"


@dataclass(frozen=True)
class SequentialSchedule:
    plan: Plan
    source: Source
    solutions: Solutions
    lane_input: LaneInput
    scratch: Folder  # of this run alone
    executor: Executor

    def solve(self) -> None:
        parts, solved = self.plan.parts, self.solutions.spans()
        unsolved = [index for index, part in enumerate(parts) if part.shard.has_results and part.span not in solved]
        if not unsolved:
            return
        complete = set.intersection(*(lane.complete_cuts() for lane in self._lanes))
        first = max((index for index in range(unsolved[0] + 1) if parts[index].span.start in complete), default=0)
        if parts[first].span.start not in complete:
            for lane in self._lanes:
                lane.fill(self.lane_input.batches)
        with self.executor.progress.stage(
            TITLE, [part.cost.flops for part in parts[first : unsolved[-1] + 1]]
        ) as advance:
            for index in range(first, unsolved[-1] + 1):
                self._solve_part(f"shard {index}", parts[index], index < unsolved[-1], index in unsolved)
                advance(index - first)

    @property
    def _lanes(self) -> tuple[Lane, Lane]:
        lane = self.lane_input.lane
        return replace(lane, folder=lane.folder / "float"), replace(lane, folder=lane.folder / "quantized")

    def _solve_part(self, label: str, part: PlannedShard, hands_on: bool, is_new: bool) -> None:
        started, solve_log, results = time.monotonic(), SolveLog(), Scratch(self.scratch / "solved")
        for step in part.steps:
            inputs = StepInputs(
                step, self.source.weights, self.plan.feeder, *self._lanes, self.lane_input.fitted,
                Scratch(self.scratch / "step"), results, hands_on or step is not part.steps[-1],
            )  # fmt: skip
            self._take_step(label, part, inputs, solve_log)
            if step.cut != part.span.start:  # a run that resumes starts from that one
                for lane in self._lanes:
                    lane.discard(step.cut)
        solve_log.seconds = time.monotonic() - started
        if is_new:
            cost = replace(costs.copy_cost(0), memory=part.cost.memory)
            places = self.source.weights, results, self.solutions
            self.executor.run_within(TITLE, [FinishTask(label, cost, part.span, part.shard, solve_log, *places)])
        results.folder.remove_all()
        for lane in self._lanes:
            lane.discard(part.span.start)

    def _take_step(self, label: str, part: PlannedShard, inputs: StepInputs, solve_log: SolveLog) -> None:
        step, shares = inputs.step, costs.shares_of(self.lane_input.lane.batches)
        measuring, solving, advancing = (
            replace(cost, memory=min(cost.memory, part.cost.memory))
            for cost in costs.step_costs(step.shard, self.plan.load, len(shares))
        )

        def run(tasks: Sequence[Task]) -> None:
            for found in self.executor.run_within(TITLE, tasks):
                solve_log.update(found)

        run([MeasureTask(label, measuring, inputs, share) for share in shares])
        if step.shard.sites:
            tiles, tokens = _tiles(step), self.lane_input.fitted_tokens
            count = min(len(tiles), max(1, len(self.executor.pool.workers())))
            run([SolveTilesTask(label, solving, inputs, shares, tiles[at::count], tokens) for at in range(count)])
            run([GuardTask(label, replace(advancing, flops=0), inputs, tiles, set(solve_log.rounded))])
        if inputs.hands_on:
            run([AdvanceTask(label, advancing, inputs, share) for share in shares])
        inputs.scratch.folder.remove_all()


def _tiles(step: Step) -> list[tuple[str, slice]]:
    return [
        (weight.name, columns)
        for site in step.shard.sites
        for weight in site.weights
        for columns in column_tiles(weight.n)
    ]
