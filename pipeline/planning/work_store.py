"""Estimate the work store at its fullest: the solved shards, with whatever the fullest stage keeps beside them."""

from collections.abc import Sequence

from algorithms.metrics.sampling import PROBES, TUNING_TOKENS, sampled_columns
from pipeline.job import Job
from pipeline.planning.costs import SENSITIVITY_TOKENS, shares_of
from pipeline.planning.plan import Plan, PlannedShard
from shards.spec import Shard, Weight
from shards.weights import layout

MARKER_BYTES = 400  # for each weight


def fullest(job: Job, plan: Plan, workers: int) -> int:
    load, body = plan.load, plan.parts[:-1]
    cuts = [part.shard.carried_bytes + load.token_bytes for part in body]
    solved = [sum(map(_solved_bytes, part.shard.weights)) for part in plan.parts]
    compared = load.gate_tokens + load.tried_tokens
    reference = compared * (cuts[-1] if cuts else load.token_bytes)

    def wave(tokens: Sequence[int], stored_before: Sequence[int]) -> int:
        """Each worker's input is kept until it ends, and the last of them has also written its output."""
        held = [count * size for count, size in zip(tokens, cuts, strict=True)]
        return max(
            (sum(held[at : at + workers + 1]) + sum(stored_before[: at + 2]) for at in range(len(held))), default=0
        )

    is_corrected = bool(plan.parts[0].steps)
    calibrated = (
        load.calibration_tokens if any(part.shard.is_observed for part in plan.parts) and not is_corrected else 0
    )
    stages = [wave([calibrated + compared] * len(cuts), solved)]
    comparing = wave([max(load.gate_tokens, load.tried_tokens)] * len(cuts), [])
    stages.append(sum(solved) + reference + plan.output_bytes + comparing)
    if job.mixed:  # each weight adds a batch, which goes through all the shards after it
        counts = [len({weight.group for weight in part.shard.weights if weight.widths}) for part in body]
        batches = [1 + sum(counts[: at + 1]) for at in range(len(body))]
        stages.append(
            sum(solved)
            + reference
            + wave([min(SENSITIVITY_TOKENS, load.tuning_tokens) * count for count in batches], [])
        )
    if job.schedule == "sequential":
        candidates = sum(solved) + reference if job.mixed else 0
        if job.mixed:
            solved = [sum(map(layout.size, part.shard.weights)) for part in plan.parts]
            stages[1] += sum(solved)
        for at, part in enumerate(plan.parts):
            taken = cuts[at - 1] if at else load.token_bytes
            stages.append(candidates + sum(solved[:at]) + _correcting(plan, part, taken))
    return max(stages)


def _solved_bytes(weight: Weight) -> int:
    float_response = 4 * PROBES * len(range(weight.n)[sampled_columns(weight.n)])
    tensors = [weight.k * weight.n + 5 * weight.n] if weight.linear else list(map(layout.size, weight.variants))
    return sum(tensors) + len(tensors) * (float_response + MARKER_BYTES) + 4 * weight.k


def _correcting(plan: Plan, part: PlannedShard, taken: int) -> int:
    """Two lanes, each at the shard's start and on both sides of one step, and every share's statistics of that step."""
    load, steps = plan.load, part.shard.step_bytes
    shares = len(shares_of(-(-load.calibration_tokens // load.batch_tokens)))
    after = [size + load.token_bytes for size in steps]
    sides = max(before + behind for before, behind in zip([0, *after], after, strict=False))
    return 2 * load.calibration_tokens * (taken + sides) + _statistics(part.shard, shares)


def _statistics(shard: Shard, shares: int) -> int:
    sizes = []
    for site in shard.sites:
        weights = site.k * sum(weight.n for weight in site.weights)
        cross_terms = 0 if site.is_head else 4 * weights
        sizes.append(shares * (2 * site.k**2 + cross_terms) + 3 * weights + 4 * TUNING_TOKENS * site.k)
    return max(sizes, default=0)
