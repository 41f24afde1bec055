"""The first wave: calibrate and solve whatever the work store lacks, and keep the float model's view of the gate."""

import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from pipeline.data.batches import Batch, lengths_of
from pipeline.models.source import Source
from pipeline.planning import costs
from pipeline.planning.plan import Part, Plan
from pipeline.schedules.shard_task import Pass, ShardTask
from pipeline.storage.store import Arrays, Lane, Solutions
from pipeline.workers.executor import Executor
from pipeline.workers.resources import Cost


@dataclass(frozen=True)
class LaneInput:
    """A lane, and the batches that enter it."""

    lane: Lane
    batches: Sequence[Batch]
    fitted: int = 0  # how many of them are to calibrate on; any other is for tuning

    @property
    def fitted_tokens(self) -> int:
        return sum(sum(lengths_of(batch)) for batch in self.batches[: self.fitted])


def solve_shards(
    plan: Plan,
    source: Source,
    solutions: Solutions,
    calibration: LaneInput,
    references: Sequence[LaneInput],
    executor: Executor,
) -> None:
    """`references` are rows whose last hidden states are to be kept."""
    parts, solved = plan.parts, solutions.spans()
    unsolved = {index for index, part in enumerate(parts) if part.shard.has_results and part.span not in solved}
    measuring = {index for index in unsolved if parts[index].shard.measures}
    calibrating = _must_run(parts, calibration, measuring, set())
    referring = [
        (lane_input, _must_run(parts, lane_input, set(), {len(parts) - 1}))
        for lane_input in references
        if lane_input.batches
    ]

    tasks = []
    for index, part in enumerate(parts):
        passes = [Pass(lane_input.lane, False, True) for lane_input, running in referring if index in running]
        tokens = plan.load.gate_tokens * len(passes) + plan.load.calibration_tokens * (index in calibrating)
        if index in calibrating:
            passes.append(Pass(calibration.lane, index in measuring, calibrating[index], calibration.fitted))
        if passes or index in unsolved:
            cost = costs.shard_cost(part.shard, tokens, index in unsolved, plan.load)
            store = solutions if index in unsolved else None
            task = ShardTask(
                f"shard {index}",
                cost,
                part.span,
                part.shard,
                source.folder,
                plan.decoder,
                passes,
                store,
                all_tokens=calibration.fitted_tokens,
                quick_digests=source.quick_digests,
            )
            if index in measuring and not part.shard.peak_tracked:
                task = replace(
                    task, halves=_halves(task, costs.handover_costs(part.shard, tokens, plan.load), calibration.lane)
                )
            tasks.append(task)
    executor.run("Quantizing" if unsolved else "Preparing", tasks, discard_input, has_input)


def _halves(task: ShardTask, halved: tuple[Cost, Cost], lane: Lane) -> tuple[ShardTask, ShardTask]:
    statistics = Arrays(lane.folder / "statistics" / uuid.uuid4().hex)
    return (
        replace(task, cost=halved[0], statistics=statistics, solutions=None),
        replace(task, cost=halved[1], statistics=statistics, passes=()),
    )


def discard_input(task: ShardTask) -> None:
    for one_pass in task.passes:
        one_pass.lane.discard(task.span.start)


def has_input(task: ShardTask) -> bool:
    return all(one_pass.lane.is_complete(task.span.start) for one_pass in task.passes)


def _must_run(
    parts: Sequence[Part], lane_input: LaneInput, runners: Collection[int], readers: Collection[int]
) -> dict[int, bool]:
    """The shards that must run a lane, and whether each hands its output on.

    `runners` must run it, and `readers` must find their input stored. Each draws in the shards before it, back to the
    nearest complete cut; if there is none, the rows are entered afresh.
    """
    if not runners and not readers:
        return {}
    complete = lane_input.lane.complete_cuts()
    running: dict[int, bool] = {}
    wanted = False
    for index in reversed(range(len(parts))):
        if wanted or index in runners:
            running[index] = wanted
        wanted = (index in running or index in readers) and parts[index].span.start not in complete
    if wanted:
        lane_input.lane.fill(lane_input.batches)
    return running
