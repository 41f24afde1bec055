"""Validate the stitched files against the float model, on tokens that nothing was tuned on."""

import math
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from algorithms.divergence import Divergence
from algorithms.fidelity import Fidelity, compare_outputs
from pipeline import costs, machine, output_gate, units
from pipeline.plan import Plan, decoder_of, signature_of
from pipeline.prompts import Prompts
from pipeline.report import File, Generation, Validation
from pipeline.samples import Rows, Samples, count_tokens
from pipeline.settings import Job
from pipeline.shard_checks import check_shards
from pipeline.shard_task import Pass, ShardTask
from pipeline.source import Source
from pipeline.stage import Crew
from pipeline.storage import Folder
from pipeline.store import Lane, Solutions
from pipeline.tasks import CompareTask, Head, OutputsTask, WholeModelTask
from pipeline.wave import Route
from shards import graph, views
from shards.decoder import Decoder
from shards.extraction import Extractor
from shards.signature import Signature

# One model on one text should agree with itself. Rounding activations to int8 gives about a hundredth of this.
DECODE_KL_LIMIT = 0.1
LARGEST_FLOAT_SAMPLED = 2**30  # a larger float model is not loaded just to show its continuations
WHOLE_MODEL_SAMPLES = 4
STEPPED = "cached steps against a full pass"


class Stitched:
    """The model under test, in the work store."""

    def __init__(
        self,
        job: Job,
        plan: Plan,
        source: Source,
        folder: Folder,
        files: Mapping[str, File],
        graphs: Sequence[str],
        is_bf16: bool,
    ) -> None:
        self.plan, self.source, self.folder, self.files, self.graphs, self.is_bf16 = (
            plan,
            source,
            folder,
            files,
            graphs,
            is_bf16,
        )
        self.qdq_level = job.accuracy_level or 1
        self.data_folder = folder / posixpath.dirname(graphs[0])
        self.whole = folder, list(files), graphs

    @cached_property
    def view(self) -> ir.Model:
        return views.flat_view([graph.load(self.folder.read(name), "The stitched model") for name in self.graphs])

    @cached_property
    def decoder(self) -> Decoder:
        return (signature_of if isinstance(self.plan.decoder, Signature) else decoder_of)(self.view, self.source)


def validate(
    job: Job, samples: Samples, reference: Route, stitched: Stitched, solutions: Solutions, crew: Crew
) -> Validation:
    checks = check_shards(stitched.plan, stitched.view, stitched.data_folder, solutions, crew)
    total = compare_with(reference, stitched, crew, "Validating")
    failure = None
    if damaged := next((check for check in checks if not check.passed), None):
        found = "its values are not those that were solved"
        if damaged.measured is not None:
            found = f"its error is {damaged.measured:.3g}, and its solve predicted {damaged.predicted:.3g}"
        failure = f"shard {damaged.shard} is damaged: {found}. Run `shardquant clean`, and then the job again"
    judge = _judge_outputs if isinstance(total, Fidelity) else _judge_predictions
    return judge(job, samples, total, stitched, crew, failure).model_copy(update={"shard_checks": checks})


def _judge_outputs(
    job: Job, samples: Samples, total: Fidelity, stitched: Stitched, crew: Crew, damage: str | None
) -> Validation:
    """The wave follows the main output. Any others are compared on a few samples, if both models fit whole."""
    source, name, others = stitched.source, stitched.decoder.output, dict[str, Fidelity]()
    steps = Divergence()
    if not (check := _why_not_whole(stitched, crew)):
        few = [np.asarray(example)[None] for example in samples.gate[:WHOLE_MODEL_SAMPLES]]
        cost, level = costs.whole_model_cost(stitched.plan.output_bytes), stitched.qdq_level
        tasks = [OutputsTask("the whole model", cost, *stitched.whole, level, stitched.decoder, few)]
        cost, decoder = costs.whole_model_cost(source.size), stitched.plan.decoder
        has_others = len(stitched.view.graph.outputs) > 1 + len(stitched.decoder.caches)
        if decoder and has_others and cost.memory <= _room(crew):
            tasks.append(OutputsTask("the float model", cost, *source.whole, level, decoder, few))
        (actual, steps), *original = crew.run("Loading", tasks)
        for expected, found in zip(original[0][0], actual, strict=True) if original else ():
            for output in sorted(expected.keys() - {name}):
                others[output] = others.get(output, Fidelity()) + compare_outputs(
                    output, expected[output], found[output]
                )
        check = STEPPED if steps.tokens else "loaded and ran"
    failure = damage or output_gate.verdict(job, name, total, others) or _step_failure(steps)
    result = output_gate.figures(job, name, total, others, len(samples.gate), samples.gate_data, failure)
    return result.model_copy(update={"decode_check": check, "decode_kl": finite(steps.mean_kl)})


def _step_failure(steps: Divergence) -> str | None:
    if steps.tokens and not steps.mean_kl <= DECODE_KL_LIMIT:
        return f"one-token steps differ from a full pass by a KL of {steps.mean_kl:.4g}. Try --accuracy-level 0"
    return None


def _judge_predictions(
    job: Job, samples: Samples, total: Divergence, stitched: Stitched, crew: Crew, damage: str | None
) -> Validation:
    decode_check, steps, generations = _check_whole_model(samples, stitched, crew)
    kl, decode_kl, failure = total.mean_kl, steps.mean_kl, None
    if not math.isfinite(kl):
        failure = "the predictions are not finite"
    elif kl > job.max_kl:
        failure = (
            f"the mean KL is {kl:.4g}, over the limit of {job.max_kl:g}. The model is built as it was solved, but is "
            "too poor to use. Use more bits or a calibrated method, or accept it with a higher --max-kl"
        )
    else:
        failure = _step_failure(steps)
    found = figures(total, samples.gate, samples.gate_data, job.max_kl, damage or failure)
    more = {"decode_check": decode_check, "decode_kl": finite(decode_kl), "generations": generations}
    return found.model_copy(update=more)


def failed_tuning(job: Job, rows: Rows, route: Route, stitched: Stitched, crew: Crew, failure: str) -> Validation:
    total = compare_with(route, stitched, crew, "Tuning")
    if isinstance(total, Fidelity):
        return output_gate.figures(job, stitched.decoder.output, total, {}, len(rows), "tuning rows", failure)
    return figures(total, rows, "tuning rows", job.max_kl, failure)


def figures(total: Divergence, rows: Rows, data: Any, max_kl: float, failure: str | None) -> Validation:
    return Validation(
        passed=failure is None,
        failure=failure,
        data=data,
        tokens=count_tokens(rows),
        kl=finite(total.mean_kl),
        kl_standard_error=finite(total.kl_standard_error),
        kl_p99=finite(total.kl_p99),
        max_kl=max_kl,
        top1_agreement=total.top1_agreement,
        perplexity=finite(total.perplexity),
        float_perplexity=finite(total.reference_perplexity),
        decode_check="skipped: the job ended before it",
        decode_kl=None,
        processor=machine.processor(),
        onnxruntime=onnxruntime.__version__,
    )


def compare_with(reference: Route, stitched: Stitched, crew: Crew, title: str) -> Any:
    """A wave over shards cut from the stitched files, against the float model's last hidden states.

    Gives a `Divergence` for a language model, and a `Fidelity` for any other.
    """
    plan, decoder, staging = stitched.plan, stitched.decoder, stitched.data_folder
    assert plan.decoder is not None
    lane, extractor = (
        Lane(stitched.folder / "activations", reference.lane.batches),
        Extractor(stitched.view, stitched.qdq_level),
    )
    lane.fill(reference.batches)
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
    heads = (
        Head(original.program, plan.decoder, stitched.source.folder, reference.lane),
        Head(head.shard.program, decoder, staging, lane),
    )
    tasks.append(CompareTask("the head", costs.comparison_cost(original, plan.load), head.span, *heads))

    def discard_input(task: ShardTask | CompareTask) -> None:
        lane.discard(task.span.start)

    def has_input(task: ShardTask | CompareTask) -> bool:
        return lane.is_complete(task.span.start) and reference.lane.is_complete(head.span.start)

    return crew.run(title, tasks, discard_input, has_input)[-1]


def _room(crew: Crew) -> int:
    return min(crew.memory, max((worker.memory for worker in crew.pool.workers()), default=crew.memory))


def _why_not_whole(stitched: Stitched, crew: Crew) -> str | None:
    if stitched.is_bf16:
        return "skipped: a bf16 model runs on CUDA, not on a CPU; the other figures are of an fp32 copy"
    needed = costs.whole_model_cost(stitched.plan.output_bytes).memory
    return f"skipped: the whole model needs {units.size(needed)} on one worker" if needed > _room(crew) else None


def _check_whole_model(samples: Samples, stitched: Stitched, crew: Crew) -> tuple[str, Divergence, list[Generation]]:
    plan, source, decoder, qdq_level = stitched.plan, stitched.source, stitched.decoder, stitched.qdq_level
    assert plan.decoder is not None
    if obstacle := _why_not_whole(stitched, crew):
        return obstacle, Divergence(), []
    room, cost = _room(crew), costs.whole_model_cost(plan.output_bytes)
    prompts, longest = Prompts(source, decoder), max(samples.gate, key=len)
    tasks = [WholeModelTask("the whole model", cost, *stitched.whole, qdq_level, decoder, longest, prompts.rows)]
    cost = costs.whole_model_cost(source.size)
    if prompts.rows and source.size <= LARGEST_FLOAT_SAMPLED and cost.memory <= room:
        tasks.append(
            WholeModelTask("the float model", cost, *source.whole, qdq_level, plan.decoder, None, prompts.rows)
        )
    (steps, quantized), *original = crew.run("Decoding", tasks)
    check = STEPPED if steps.tokens else "loaded and ran; no cache to step with"
    return check, steps, prompts.generations(original[0][1] if original else [], quantized)


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
