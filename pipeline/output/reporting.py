"""The parts of a report that come from the settings, the rows and the solves."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, Literal

from pipeline.data.samples import Rows, are_tensors, count_tokens
from pipeline.job import Invalidates, Job
from pipeline.planning.plan import Plan
from pipeline.report import (
    Activations,
    CalibrationData,
    FloatNode,
    ShardResult,
    Smoothing,
    Tokens,
    Validation,
    WeightResult,
)
from pipeline.schedules.job_store import keyed_settings
from pipeline.storage.store import Solution
from shards.activations.outcome import ActivationOutcome
from shards.spec import Shard, SolveLog

IN_BLOCKS = "it is rounded in blocks: it is the head, experts, shared by several activations, or narrower than 8 bits"


def settings_of(job: Job) -> dict[str, Any]:
    settings = keyed_settings(job, Invalidates.SOLVES, Invalidates.OUTPUT)
    settings |= {name: getattr(job, name) for name in ("samples", "seq_len", "shuffle")}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()}


def status_of(validation: Validation | None) -> Literal["passed", "unvalidated", "failed"]:
    if validation is None:
        return "unvalidated"
    return "passed" if validation.passed else "failed"


def tokens_of(rows: Rows, sources: Mapping[CalibrationData, int] = {}) -> Tokens | None:
    if not rows:
        return None
    return Tokens(rows=len(rows), tokens=0 if are_tensors(rows) else count_tokens(rows), sources=dict(sources))


def shard_results(plan: Plan, solved: Mapping[range, Solution], resumed: Collection[range]) -> list[ShardResult]:
    parts = (part for part in plan.parts if part.shard.weights)
    return [_shard_result(part.shard, solved[part.span].solve_log, part.span in resumed) for part in parts]


def activations_of(plan: Plan, outcome: ActivationOutcome | None, solve_log: SolveLog) -> Activations | None:
    if outcome is None:
        return None
    weights = [weight for part in plan.parts for weight in part.shard.weights if weight.multiplied]
    unused = outcome.integer_weights | outcome.float_weights.keys()
    return Activations(
        type=outcome.config.activations,
        integer_share=outcome.share,
        operators=Counter(outcome.quantized.values()),
        float_nodes=[FloatNode(name=name, operator=kind, reason=why) for name, (kind, why) in outcome.floats.items()],
        weight_only={w.name: outcome.reasons.get(w.name, IN_BLOCKS) for w in weights if w.name not in unused},
        smoothing={
            name: Smoothing(strength=strength, error=solve_log.activation_errors[name])
            for name, strength in solve_log.strengths.items()
        },
    )


def _shard_result(shard: Shard, solve_log: SolveLog, resumed: bool) -> ShardResult:
    results = {
        weight.name: WeightResult(
            bits=weight.grid.bits,
            block_size=weight.k if weight.linear else weight.grid.block_size,
            parameters=weight.k * weight.n,
            error=solve_log.errors.get(weight.label),
            rounding_error=solve_log.rounding_errors.get(weight.label),
        )
        for weight in shard.weights
    }
    return ShardResult(
        weights=list(results),
        results=results,
        tokens=solve_log.tokens,
        expert_tokens=solve_log.expert_tokens,
        rounded=solve_log.rounded,
        seconds=round(solve_log.seconds, 3),
        resumed=resumed,
    )
