"""Estimate memory and time from shapes alone. `benchmarks.standard` shows how near the constants come."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from algorithms.compute.tiles import tiles
from algorithms.methods.registry import rounding_of
from algorithms.statistics.hessian import buffered_tokens
from pipeline.data.batches import BATCH_TOKENS
from pipeline.workers.resources import Cost
from shards.experts.mixture import Mixture
from shards.experts.runner import WAITING_BYTES, holds_experts
from shards.spec import Shard, Step
from shards.weights import layout

PROCESS_BYTES = 270 * 2**20  # Python and the libraries
BAND_BYTES = 24 * 2**20
HISTOGRAM_BYTES = 2**19
WHOLE_MODEL_BYTES = 2**32
LINEAR_BYTES_PER_WEIGHT = 9
GPTQ_SECONDS_PER_WEIGHT = 10e-9
SEARCH_SECONDS_PER_WEIGHT = 6e-9
RTN_SECONDS_PER_WEIGHT = 2e-9
SECONDS_PER_BYTE = 0.5e-9  # to read or write
SECONDS_PER_REMOTE_BYTE = 2e-9  # assumed, for object storage
SECONDS_PER_LOGIT = 4e-9
SECONDS_PER_ACTIVATION = 1.5e-9  # norms, gates and attention, for each value that a product puts out
LOGIT_TOKENS = 128
SHARE_TOKENS, SHARE_FLOPS = 1024, 2e11  # the least that is worth loading a head for
BATCHES_IN_A_SHARE = 4  # fewer would cost more to store than to compute
MOST_SHARES = 32
SENSITIVITY_TOKENS = 512
EXPERTS_AT_ONCE = 3
ACTIVATIONS_WAITING = 9  # for each token before an MoE node, about as wide as its input each
HEAD_WIDTH = 64  # attention keeps a square of scores for each head


@dataclass(frozen=True)
class Workload:
    calibration_tokens: int
    gate_tokens: int
    row_length: int
    tuning_tokens: int = 0  # that choices are made on
    tried_tokens: int = 0  # in the rows that trials are compared on
    holds_experts: bool = False  # whether the job has tasks that run an MoE node whole
    token_bytes: int = 4  # of the samples themselves, which go along with their activations

    @property
    def batch_tokens(self) -> int:
        return max(BATCH_TOKENS, self.row_length)


def shard_cost(shard: Shard, tokens_run: int, solves: bool, load: Workload) -> Cost:
    """For a task that runs `tokens_run` through the shard, and may solve it."""
    sites = shard.hessian_sites if solves else []
    plain = [weight for weight in shard.plain if solves and not weight.linear]
    held = _held_bytes(shard, load.holds_experts) if tokens_run or sites else 0
    hessians = sum(4 * site.k**2 for site in sites)
    buffers = sum(4 * site.k * buffered_tokens(site.k) for site in sites)
    running = _running_bytes(shard, load) if tokens_run else 0
    solving = [
        4 * site.k**2
        + max(8 * w.k * min(w.n, 2048) + w.k * w.n for w in site.weights)
        + sum(w.k * w.n for w in site.variants)
        for site in sites
    ]
    rounding = [sum(map(layout.size, weight.variants)) + min(BAND_BYTES, 3 * weight.tensor.nbytes) for weight in plain]

    flops: float = tokens_run * _forward_flops(shard, load)
    flops += sum(site.k**2 * (load.calibration_tokens + site.k / 3 + sum(w.n for w in site.variants)) for site in sites)
    loops = GPTQ_SECONDS_PER_WEIGHT * sum(w.k * w.n for site in sites for w in site.variants)
    per_weight = RTN_SECONDS_PER_WEIGHT if rounding_of(shard.method) == "rtn" else SEARCH_SECONDS_PER_WEIGHT
    loops += per_weight * sum(w.k * w.n * len(w.variants) for w in plain)
    loops += SECONDS_PER_ACTIVATION * tokens_run * sum(n for _, n in shard.products)
    moved = held + 2 * tokens_run * shard.carried_bytes
    memory = PROCESS_BYTES + held + hessians + running + max([buffers, *solving, *rounding])
    if solves:  # a weight that meets quantized activations is rounded whole: a scaled copy, then its codes
        sizes = [weight.k * weight.n for weight in shard.weights if weight.linear]
        memory += HISTOGRAM_BYTES * len(shard.ranged) + LINEAR_BYTES_PER_WEIGHT * max(sizes, default=0)
        counted = tokens_run * sum(k + n for k, n in shard.products) * shard.needs_ranges
        loops += SEARCH_SECONDS_PER_WEIGHT * sum(sizes) + SECONDS_PER_ACTIVATION * counted
    for mixture in shard.program.mixtures if tokens_run else ():
        is_solved = solves and any(site.mixture == mixture for site in shard.experts)
        more = _expert_cost(mixture, shard, tokens_run, is_solved, load)
        memory, flops, loops = memory + more.memory, flops + more.flops, loops + more.core_seconds
    return Cost(memory, flops, loops, SECONDS_PER_BYTE * moved, suits_gpu=True)


def _expert_cost(mixture: Mixture, shard: Shard, tokens_run: int, is_solved: bool, load: Workload) -> Cost:
    """What an MoE node adds, whose experts are read a few at a time: the tokens that wait for it, and its solve."""
    parameters, inner = mixture.count * mixture.parameters, mixture.down.shape[2]
    waiting = (
        0 if holds_experts(mixture) else min(4 * tokens_run * ACTIVATIONS_WAITING * mixture.width, 2 * WAITING_BYTES)
    )
    memory, reading = waiting + 4 * EXPERTS_AT_ONCE * mixture.parameters, RTN_SECONDS_PER_WEIGHT * parameters
    if not is_solved:
        return Cost(memory, core_seconds=reading)
    variants = [each for site in shard.experts if site.mixture == mixture for each in site.variants]
    kept, squares = 4 * load.calibration_tokens * (mixture.width + 2 * mixture.count), mixture.width**2 + inner**2
    solving = kept + sum(map(layout.size, variants)) + EXPERTS_AT_ONCE * (8 * squares + 16 * mixture.parameters)
    routed = max(load.calibration_tokens * mixture.top_k, mixture.count * mixture.width)
    flops = routed * (squares + 2 * mixture.parameters) + mixture.count * (mixture.width**3 + inner**3) / 3
    flops += sum(each.k**2 * each.n for each in variants)
    loops = (GPTQ_SECONDS_PER_WEIGHT + 3 * RTN_SECONDS_PER_WEIGHT) * sum(each.k * each.n for each in variants)
    return Cost(kept + max(memory, solving), flops, reading + loops)


def handover_costs(shard: Shard, tokens_run: int, load: Workload) -> tuple[Cost, Cost]:
    """Calibrating and storing the Hessians; fetching them with the weights, and solving."""
    whole, solve = shard_cost(shard, tokens_run, True, load), solve_cost(shard, load)
    triangles = SECONDS_PER_REMOTE_BYTE * sum(2 * site.k**2 for site in shard.hessian_sites)
    weights = SECONDS_PER_REMOTE_BYTE * sum(weight.tensor.nbytes for weight in shard.weights)
    flops, loops = whole.flops - solve.flops, whole.core_seconds - solve.core_seconds
    calibration = replace(whole, flops=flops, core_seconds=loops, seconds=whole.seconds + triangles)
    return calibration, replace(solve, memory=whole.memory, seconds=triangles + weights)


def solve_cost(shard: Shard, load: Workload) -> Cost:
    return shard_cost(shard, 0, True, replace(load, calibration_tokens=0))


def shares_of(batches: int) -> list[range]:
    """The batches that each task of a sequential step takes. A power of two of them, as fleets usually are."""
    count = min(batches, MOST_SHARES, 2 ** max(1, round(math.log2(batches / BATCHES_IN_A_SHARE))))
    return [range(at, batches, count) for at in range(count)]


def step_costs(step: Shard, load: Workload, shares: int) -> tuple[Cost, Cost, Cost]:
    """Of one task that measures a share of the rows, one that solves, and one that advances a share."""
    tokens = load.calibration_tokens // shares
    advance, solve = shard_cost(step, tokens, False, load), solve_cost(step, load)
    corrected = sum(w.k * w.n for site in step.sites if not site.is_head for w in site.weights)
    squares = sum(site.k**2 for site in step.sites)
    memory = shard_cost(step, tokens, True, load).memory + 4 * (corrected + 2 * squares)
    flops, seconds = tokens * (squares + 4 * corrected), SECONDS_PER_BYTE * (2 * squares + 4 * corrected)
    measure = replace(advance, memory=memory, flops=advance.flops + flops, seconds=2 * advance.seconds + seconds)
    return measure, replace(solve, memory=memory, seconds=shares * seconds), replace(advance, memory=memory)


def sequential_cost(shard: Shard, steps: Sequence[Step], load: Workload) -> Cost:
    """All of a shard's steps on one worker. It also has to hold the whole shard, if the gate's rows go through it."""
    tasks = [cost for step in steps for cost in step_costs(step.shard, load, 1)]
    memory = max(cost.memory for cost in [*tasks, shard_cost(shard, load.gate_tokens, False, load)])
    flops, loops = sum(cost.flops for cost in tasks), sum(cost.core_seconds for cost in tasks)
    return Cost(memory, flops, loops, sum(cost.seconds for cost in tasks), suits_gpu=True)


def probe_cost(shard: Shard) -> Cost:
    """The runtime turns one weight at a time back into fp32."""
    sizes = [weight.k * weight.n for weight in shard.weights]
    packed = sum(layout.size(weight) for weight in shard.weights if weight.experts)
    largest = max(weight.k * weight.n // (weight.experts or 1) for weight in shard.weights)
    return Cost(PROCESS_BYTES + packed + 5 * largest, core_seconds=RTN_SECONDS_PER_WEIGHT * sum(sizes))


def quantized_run_cost(shard: Shard, load: Workload) -> Cost:
    """For the gate's pass through a stitched shard, whose weights the runtime packs into a second copy."""
    held = 2 * sum(tensor.nbytes for tensor in shard.program.tensors)
    loops = SECONDS_PER_ACTIVATION * load.gate_tokens * sum(n for _, n in shard.products)
    flops = load.gate_tokens * _forward_flops(shard, load)
    return Cost(PROCESS_BYTES + held + _running_bytes(shard, load), flops, loops, SECONDS_PER_BYTE * held)


def comparison_cost(head: Shard, load: Workload) -> Cost:
    """Both heads at once; the quantized one, with its packed copy, is at most as large as the float one."""
    held = 2 * _held_bytes(head)
    vocabulary = max((n for _, n in head.products), default=0)
    memory = PROCESS_BYTES + held + 4 * 4 * LOGIT_TOKENS * vocabulary
    flops = 2 * load.gate_tokens * sum(2 * k * n for k, n in head.products)
    return Cost(memory, flops, 0, SECONDS_PER_LOGIT * load.gate_tokens * vocabulary + SECONDS_PER_BYTE * held)


def comparison_shares(head: Shard, load: Workload, batches: int, workers: int) -> list[tuple[slice, Cost]]:
    """A head can be the work of ten layers, and would then hold up the wave. Each share has to load it, though."""
    whole = comparison_cost(head, load)
    count = max(1, min(workers, load.gate_tokens // SHARE_TOKENS, int(whole.flops // SHARE_FLOPS)))
    cost = replace(whole, flops=whole.flops / count, seconds=whole.seconds / count)
    return [(share, cost) for share in tiles(batches, -(-batches // count))]


def copy_cost(size: int) -> Cost:
    return Cost(PROCESS_BYTES + BAND_BYTES, seconds=2 * SECONDS_PER_BYTE * size)


def whole_model_cost(size: int) -> Cost:
    return Cost(PROCESS_BYTES + 2 * size, seconds=3 * SECONDS_PER_BYTE * size)


def whole_model_limit(worker_bytes: int) -> int:
    """The most that loading a model whole may take. A job's memory is to follow its layers, whatever is free."""
    return max(worker_bytes, WHOLE_MODEL_BYTES)


def chained_model_cost(size: int, worker_bytes: int) -> Cost:
    """Shard by shard, the steps read the model three times."""
    return Cost(worker_bytes, seconds=3 * whole_model_cost(size).seconds)


def chained_shard_bytes(worker_bytes: int) -> int:
    """The weights that such a task holds at once. The runtime packs them again, and 16-bit ones are widened."""
    return (worker_bytes - PROCESS_BYTES) // 5


def _forward_flops(shard: Shard, load: Workload) -> int:
    attention = 4 * load.row_length * min(map(min, shard.products)) if len(shard.products) > 1 else 0
    return sum(2 * k * n for k, n in shard.products) + attention


def _running_bytes(shard: Shard, load: Workload) -> int:
    heads = min(map(min, shard.products), default=0) // HEAD_WIDTH
    activations = sum(k + n for k, n in shard.products)
    return 4 * load.batch_tokens * (activations + heads * load.row_length + shard.carried_bytes)


def _held_bytes(shard: Shard, with_experts: bool = True) -> int:
    """A 16-bit tensor is held beside its fp32 copy."""
    streamed = (mixture for mixture in shard.program.mixtures if not (with_experts or holds_experts(mixture)))
    absent = {tensor.name for mixture in streamed for tensor in (mixture.up, mixture.down)}
    tensors = [tensor for tensor in shard.program.tensors if tensor.name not in absent]
    return sum(tensor.nbytes * (3 if tensor.dtype.itemsize == 2 else 1) for tensor in tensors)
