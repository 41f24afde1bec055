"""Validate the stitched files against the float model, on tokens that nothing was tuned on."""

import math
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnxruntime

from algorithms.divergence import Divergence
from pipeline import costs, machine, units
from pipeline.plan import Plan, decoder_of
from pipeline.prompts import Prompts
from pipeline.report import Generation, Validation
from pipeline.samples import Samples
from pipeline.settings import Job
from pipeline.shard_task import Pass, ShardTask
from pipeline.source import Source
from pipeline.stage import Crew
from pipeline.storage import Folder
from pipeline.store import Lane, in_batches
from pipeline.tasks import CompareTask, Head, WholeModelTask
from shards import graph, views
from shards.decoder import Decoder
from shards.extraction import Extractor

# One model on one text should agree with itself. Rounding activations to int8 gives about a hundredth of this.
DECODE_KL_LIMIT = 0.1
LARGEST_FLOAT_SAMPLED = 2**30  # a larger float model is not loaded just to show its continuations


@dataclass(frozen=True)
class Stitched:
    """The model under test, in the work store."""

    folder: Folder
    files: Sequence[str]
    graphs: Sequence[str]
    is_bf16: bool


def validate(
    job: Job, plan: Plan, samples: Samples, source: Source, reference: Lane, stitched: Stitched, crew: Crew
) -> Validation:
    view = views.flat_view([graph.load(stitched.folder.read(name), "The stitched model") for name in stitched.graphs])
    decoder, qdq_level, max_kl = decoder_of(view, source), job.accuracy_level or 1, job.max_kl
    total = _second_wave(plan, samples, source.folder, reference, stitched, Extractor(view, qdq_level), decoder, crew)
    decode_check, steps, generations = _check_whole_model(plan, samples, source, stitched, decoder, qdq_level, crew)
    kl, decode_kl = total.mean_kl, steps.mean_kl
    failure = None
    if not math.isfinite(kl):
        failure = "the predictions are not finite"
    elif kl > max_kl:
        failure = f"the mean KL is {kl:.4g}, over the limit of {max_kl:g}. Use more bits, or raise --max-kl"
    elif steps.tokens and not decode_kl <= DECODE_KL_LIMIT:
        failure = f"one-token steps differ from a full pass by a KL of {decode_kl:.4g}. Try --accuracy-level 0"
    return Validation(
        passed=failure is None,
        failure=failure,
        data=samples.gate_data,
        tokens=sum(map(len, samples.gate)),
        kl=_finite(kl),
        kl_standard_error=_finite(total.kl_standard_error),
        kl_p99=_finite(total.kl_p99),
        max_kl=max_kl,
        top1_agreement=total.top1_agreement,
        perplexity=_finite(total.perplexity),
        float_perplexity=_finite(total.reference_perplexity),
        decode_check=decode_check,
        decode_kl=_finite(decode_kl),
        processor=machine.processor(),
        onnxruntime=onnxruntime.__version__,
        generations=generations,
    )


def _second_wave(
    plan: Plan,
    samples: Samples,
    weights: Folder,
    reference: Lane,
    stitched: Stitched,
    extractor: Extractor,
    decoder: Decoder,
    crew: Crew,
) -> Divergence:
    assert plan.decoder is not None
    lane = Lane(stitched.folder / "activations", reference.batches)
    lane.fill(in_batches(samples.gate))
    staging = stitched.folder / posixpath.dirname(stitched.graphs[0])
    *body, head = (
        replace(part, shard=replace(part.shard, program=extractor.extract(part.shard.takes, part.shard.gives)))
        for part in plan.parts
    )
    tasks: list[ShardTask | CompareTask] = []
    for index, part in enumerate(body):
        cost = costs.quantized_run_cost(part.shard, plan.load)
        cost = replace(cost, memory=min(cost.memory, plan.worker_bytes))
        passes = [Pass(lane, calibrates=False, hands_on=True)]
        tasks.append(ShardTask(f"shard {index}", cost, part.span, part.shard, staging, decoder, passes, None, True))
    original = plan.parts[-1].shard
    heads = Head(original.program, plan.decoder, weights, reference), Head(head.shard.program, decoder, staging, lane)
    tasks.append(CompareTask("the head", costs.comparison_cost(original, plan.load), head.span, *heads))

    def discard_input(task: ShardTask | CompareTask) -> None:
        lane.discard(task.span.start)

    def has_input(task: ShardTask | CompareTask) -> bool:
        return lane.is_complete(task.span.start) and reference.is_complete(head.span.start)

    return crew.run("Validating", tasks, discard_input, has_input)[-1]


def _check_whole_model(
    plan: Plan, samples: Samples, source: Source, stitched: Stitched, decoder: Decoder, qdq_level: int, crew: Crew
) -> tuple[str, Divergence, list[Generation]]:
    assert plan.decoder is not None
    if stitched.is_bf16:
        return (
            "skipped: a bf16 model runs on CUDA, not on a CPU; the other figures are of an fp32 copy",
            Divergence(),
            [],
        )
    room = min(crew.memory, max((worker.memory for worker in crew.pool.workers()), default=crew.memory))
    cost = costs.whole_model_cost(plan.output_bytes)
    if cost.memory > room:
        return f"skipped: the whole model needs {units.size(cost.memory)} on one worker", Divergence(), []
    prompts, longest = Prompts(source, decoder), max(samples.gate, key=len)
    files = stitched.folder, stitched.files, stitched.graphs
    tasks = [WholeModelTask("the whole model", cost, *files, qdq_level, decoder, longest, prompts.rows)]
    cost = costs.whole_model_cost(source.size)
    if prompts.rows and source.size <= LARGEST_FLOAT_SAMPLED and cost.memory <= room:
        files = source.folder, list(source.graphs | source.data_sizes), list(source.graphs)
        tasks.append(WholeModelTask("the float model", cost, *files, qdq_level, plan.decoder, None, prompts.rows))
    (steps, quantized), *original = crew.run("Decoding", tasks)
    check = "cached steps against a full pass" if steps.tokens else "loaded and ran; no cache to step with"
    return check, steps, prompts.generations(original[0][1] if original else [], quantized)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
