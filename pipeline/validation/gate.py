"""Validate the stitched files against the float model, on tokens that nothing was tuned on."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

import onnxruntime

from algorithms.metrics.divergence import Divergence
from algorithms.metrics.fidelity import Fidelity
from pipeline.data.samples import GateSet, Samples, count_tokens
from pipeline.job import Job
from pipeline.models.source import TOKENIZER_FILE
from pipeline.output.stitch import Stitched
from pipeline.report import Outputs, Predictions, ShardCheck, Validation, finite
from pipeline.schedules.wave import LaneInput
from pipeline.validation import verdict
from pipeline.validation.comparison import compare_rows
from pipeline.validation.verdict import Judged
from pipeline.validation.whole_checks import WholeCheck, WholeChecker
from pipeline.workers import machine
from pipeline.workers.executor import Executor

MASK_TOKEN = re.compile(rb'"(\[MASK\]|<mask>)"')


def validate(
    job: Job, samples: Samples, stitched: Stitched, checks: list[ShardCheck], reference: LaneInput, executor: Executor
) -> Validation:
    """`checks` are those of its shards, and `reference` has the float model's hidden states."""
    results = compare_rows(reference, stitched, executor, "Validating")
    checker = WholeChecker(stitched, samples.gate, executor)
    whole = checker.check()
    if not stitched.feeder.predicts_tokens:
        total = sum(results, Fidelity())
        too_poor = verdict.on_outputs(job, stitched.feeder.output, total, whole.other_outputs)
        figures = _output_figures(job, stitched, samples.gate_sets[0], total, whole)
    else:
        sets = _by_set(job, samples.gate_sets, results)
        too_poor = verdict.on_source(sets, _may_be_masked(stitched)) or verdict.on_predictions(job, samples, sets)
        figures = dict(_predictions(verdict.deciding(sets))) | {"sets": list(map(_predictions, sets))}
    failure = verdict.on_shards(checks) or too_poor
    if failure is None and verdict.steps_differ(whole.steps):
        failure = verdict.on_steps(job, whole.steps, checker.float_steps())
    return _validation(failure, whole, shard_checks=checks, **figures)


def not_reached(
    job: Job, samples: Samples, stitched: Stitched, total: Divergence | Fidelity, failure: str
) -> Validation:
    """What stands in the report when no trial was good enough to validate. `total` is the best one's comparison."""
    whole, tried = WholeCheck("not reached: the job ended before it"), GateSet("tuning rows", samples.tried_on(job))
    if isinstance(total, Fidelity):
        return _validation(failure, whole, **_output_figures(job, stitched, tried, total, whole))
    return _validation(failure, whole, **dict(_predictions(Judged(tried, total, job.target_kl or job.max_kl))))


def _may_be_masked(stitched: Stitched) -> bool:
    """Whether it could be a masked language model: it has no cache, and any tokenizer has a token to mask with."""
    tokenizer = stitched.source.companions.get(TOKENIZER_FILE)
    return not stitched.feeder.caches and (tokenizer is None or MASK_TOKEN.search(tokenizer) is not None)


def _by_set(job: Job, gate_sets: Sequence[GateSet], results: Sequence[Divergence]) -> list[Judged]:
    """`results` are those of each set's rows in turn."""
    remaining, sets = iter(results), []
    for gate_set in gate_sets:
        total = sum(islice(remaining, len(gate_set.rows)), Divergence())
        sets.append(Judged(gate_set, total, verdict.kl_limit(job, gate_set, is_alone=len(gate_sets) == 1)))
    return sets


def _validation(failure: str | None, whole: WholeCheck, **figures: Any) -> Validation:
    return Validation(
        passed=failure is None,
        failure=failure,
        decode_check=whole.note,
        decode_kl=finite(whole.steps.mean_kl),
        generations=whole.generations,
        processor=machine.processor(),
        onnxruntime=onnxruntime.__version__,
        **figures,
    )


def _predictions(judged: Judged) -> Predictions:
    total = judged.total
    return Predictions(
        data=judged.gate_set.data,
        tokens=count_tokens(judged.gate_set.rows),
        kl=finite(total.mean_kl),
        kl_standard_error=finite(total.kl_standard_error),
        kl_p99=finite(total.kl_p99),
        max_kl=judged.max_kl,
        top1_agreement=total.top1_agreement,
        perplexity=finite(total.perplexity),
        float_perplexity=finite(total.reference_perplexity),
    )


def _output_figures(
    job: Job, stitched: Stitched, gate_set: GateSet, total: Fidelity, whole: WholeCheck
) -> dict[str, Any]:
    """The fields of a `Validation` for a model that predicts no tokens."""
    outputs = Outputs(
        name=stitched.feeder.output,
        samples=len(gate_set.rows),
        snr_db=finite(total.snr_db),
        variation_snr_db=finite(total.variation.snr_db),
        min_snr_db=job.min_snr,
        other_snr_db={name: finite(found.snr_db) for name, found in whole.other_outputs.items()},
        accuracy=total.accuracy,
        float_accuracy=total.reference_accuracy,
    )
    of_tokens = {"tokens": 0, "kl": None, "max_kl": job.max_kl, "perplexity": None, "float_perplexity": None}
    return of_tokens | {"data": gate_set.data, "top1_agreement": total.top1_agreement, "outputs": outputs}
