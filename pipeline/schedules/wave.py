"""The first wave: calibrate and solve whatever the work store lacks, and keep the float model's view of the gate."""

import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.data.batches import PendingBatch
from pipeline.models.source import Source
from pipeline.planning import costs
from pipeline.planning.plan import Plan, PlannedShard
from pipeline.schedules.shard_tasks import ForwardTask, HandOverTask, ObserveTask, QuantizeTask, SolveTask, TakeOverTask
from pipeline.storage.store import Lane, Scratch, Solutions
from pipeline.workers.executor import Executor
from pipeline.workers.resources import Cost
from pipeline.workers.scheduler import Task
from shards.inputs.feeder import row_lengths


@dataclass(frozen=True)
class LaneInput:
    """A lane, and the batches that enter it."""

    lane: Lane
    batches: Sequence[PendingBatch]
    fitted: int = 0  # how many of them are to calibrate on; any other is for tuning

    @property
    def fitted_tokens(self) -> int:
        return sum(sum(row_lengths(list(batch))) for batch in self.batches[: self.fitted])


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
    observing = {index for index in unsolved if parts[index].shard.is_observed}
    calibrating = _must_run(parts, calibration, observing, set())
    referring = [
        (lane_input, _must_run(parts, lane_input, set(), {len(parts) - 1}))
        for lane_input in references
        if lane_input.batches
    ]

    tokens, quantizer = calibration.fitted_tokens, plan.analysis.quantizer
    tasks: list[Task] = []
    for index, part in enumerate(parts):
        lanes = [lane_input.lane for lane_input, running in referring if index in running]
        tokens_run = plan.load.gate_tokens * len(lanes) + plan.load.calibration_tokens * (index in calibrating)
        label, cost = f"shard {index}", costs.shard_cost(part.shard, tokens_run, index in unsolved, plan.load)
        shard: dict[str, Any] = {"span": part.span, "shard": part.shard, "weights": source.weights}
        solve = SolveTask(label, cost, **shard, quantizer=quantizer, solutions=solutions)
        if index in observing:
            observe = ObserveTask(
                label,
                cost,
                **shard,
                feeder=plan.feeder,
                lanes=lanes,
                quantizer=quantizer,
                calibration=calibration.lane,
                fitted=calibration.fitted,
                tokens=tokens,
                hands_on=calibrating[index],
            )
            handover = _handover(observe, solve, costs.handover_costs(part.shard, tokens_run, plan.load))
            tasks.append(QuantizeTask(label, cost, observe, solve, handover=handover))
        elif lanes := lanes + [calibration.lane] * (index in calibrating):
            forward = ForwardTask(label, cost, **shard, feeder=plan.feeder, lanes=lanes)
            tasks.append(QuantizeTask(label, cost, forward, solve) if index in unsolved else forward)
        elif index in unsolved:
            tasks.append(solve)
    executor.run("Quantizing" if unsolved else "Preparing", tasks)


def _handover(observe: ObserveTask, solve: SolveTask, split: tuple[Cost, Cost]) -> tuple[Task, Task] | None:
    if observe.shard.peak_tracked or observe.shard.experts:  # peaks and routed tokens are not carried
        return None
    statistics = Scratch(observe.calibration.folder / "statistics" / uuid.uuid4().hex)
    return (
        HandOverTask(observe.label, split[0], observe, statistics),
        TakeOverTask(observe.label, split[1], solve, statistics, observe.tokens),
    )


def _must_run(
    parts: Sequence[PlannedShard], lane_input: LaneInput, runners: Collection[int], readers: Collection[int]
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
