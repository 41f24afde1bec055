"""The parts of a report that come from the settings, the rows and the solves."""

from collections.abc import Collection, Mapping
from typing import Any

from pipeline.data.samples import Rows, are_tensors, count_tokens
from pipeline.output.report import Activations, CalibrationData, FloatNode, ShardResult, Smoothing, Tokens, WeightResult
from pipeline.planning.plan import Plan
from pipeline.settings import Job
from pipeline.storage import checkpoints
from pipeline.storage.store import Solution
from shards.spec import Findings, Shard

IN_BLOCKS = "it is rounded in blocks: it is the head, experts, shared by several activations, or narrower than 8 bits"


def settings_of(job: Job) -> dict[str, Any]:
    usual = checkpoints.settings_of(job, (*checkpoints.OUTPUT_SETTINGS, "samples", "seq_len", "shuffle"))
    rare = checkpoints.rare_settings_of(job, checkpoints.RARE_SOLVE_SETTINGS + checkpoints.RARE_OUTPUT_SETTINGS)
    return usual | {name: list(value) if isinstance(value, tuple) else value for name, value in rare.items()}


def tokens_of(rows: Rows, sources: Mapping[CalibrationData, int] = {}) -> Tokens | None:
    if not rows:
        return None
    return Tokens(rows=len(rows), tokens=0 if are_tensors(rows) else count_tokens(rows), sources=dict(sources))


def shard_results(plan: Plan, solved: Mapping[range, Solution], resumed: Collection[range]) -> list[ShardResult]:
    parts = (part for part in plan.parts if part.shard.weights)
    return [_shard_result(part.shard, solved[part.span].findings, part.span in resumed) for part in parts]


def activations_of(job: Job, plan: Plan, findings: Findings) -> Activations | None:
    if (outcome := plan.activations) is None:
        return None
    weights = [weight for part in plan.parts for weight in part.shard.weights if weight.multiplied]
    unused = outcome.integer_weights | outcome.float_weights
    return Activations(
        type=job.activations,
        integer_share=outcome.share,
        operators=outcome.counts,
        float_nodes=[FloatNode(name=name, operator=kind, reason=why) for name, (kind, why) in outcome.floats.items()],
        weight_only={w.name: outcome.reasons.get(w.name, IN_BLOCKS) for w in weights if w.name not in unused},
        smoothing={
            name: Smoothing(strength=strength, error=findings.activation_errors[name])
            for name, strength in findings.strengths.items()
        },
    )


def _shard_result(shard: Shard, findings: Findings, resumed: bool) -> ShardResult:
    results = {
        weight.name: WeightResult(
            bits=weight.grid.bits,
            block_size=weight.k if weight.linear else weight.grid.block_size,
            parameters=weight.k * weight.n,
            error=findings.errors.get(weight.label),
            rounding_error=findings.rounding_errors.get(weight.label),
        )
        for weight in shard.weights
    }
    return ShardResult(
        weights=list(results),
        results=results,
        tokens=findings.tokens,
        rounded=findings.rounded,
        seconds=round(findings.seconds, 3),
        resumed=resumed,
    )
