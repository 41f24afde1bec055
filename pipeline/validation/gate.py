"""Validate the stitched files against the float model, on tokens that nothing was tuned on."""

from collections.abc import Mapping
from typing import Any

import onnxruntime

from algorithms.divergence import Divergence
from algorithms.fidelity import Fidelity
from pipeline.data.samples import Rows, Samples, count_tokens
from pipeline.output.report import Outputs, Validation, finite
from pipeline.output.stitched import Stitched
from pipeline.settings import Job
from pipeline.storage.checkpoints import Checkpoints
from pipeline.storage.store import Solution
from pipeline.validation import verdict
from pipeline.validation.comparison import compare_with
from pipeline.validation.shard_checks import check_shards
from pipeline.validation.whole_checks import WholeCheck, check_whole
from pipeline.workers import machine
from pipeline.workers.stage import Crew


def validate(
    job: Job, samples: Samples, stitched: Stitched, stored: Checkpoints, solved: Mapping[range, Solution], crew: Crew
) -> Validation:
    checks = check_shards(stitched, stored.solutions, solved, crew)
    total = compare_with(stored.reference, stitched, crew, "Validating")
    whole = check_whole(stitched, samples.gate, crew)
    if isinstance(total, Fidelity):
        too_poor = verdict.on_outputs(job, stitched.decoder.output, total, whole.other_outputs)
    else:
        too_poor = verdict.on_predictions(job, total)
    failure = verdict.on_shards(checks) or too_poor or verdict.on_steps(whole.steps)
    return Validation(
        passed=failure is None,
        failure=failure,
        data=samples.gate_data,
        max_kl=job.max_kl,
        shard_checks=checks,
        **_figures(job, stitched, samples.gate, total, whole),
    )


def not_reached(
    job: Job, samples: Samples, stitched: Stitched, total: Divergence | Fidelity, failure: str
) -> Validation:
    """What stands in the report when no trial was good enough to validate. `total` is the best one's comparison."""
    whole = WholeCheck("skipped: the job ended before it")
    return Validation(
        passed=False,
        failure=failure,
        data="tuning rows",
        max_kl=job.target_kl or job.max_kl,
        **_figures(job, stitched, samples.tried_on(job), total, whole),
    )


def _figures(
    job: Job, stitched: Stitched, rows: Rows, total: Divergence | Fidelity, whole: WholeCheck
) -> dict[str, Any]:
    """The fields of a `Validation` that say what was measured."""
    shared = {
        "top1_agreement": total.top1_agreement,
        "decode_check": whole.note,
        "decode_kl": finite(whole.steps.mean_kl),
        "generations": whole.generations,
        "processor": machine.processor(),
        "onnxruntime": onnxruntime.__version__,
    }
    if isinstance(total, Divergence):
        return shared | {
            "tokens": count_tokens(rows),
            "kl": finite(total.mean_kl),
            "kl_standard_error": finite(total.kl_standard_error),
            "kl_p99": finite(total.kl_p99),
            "perplexity": finite(total.perplexity),
            "float_perplexity": finite(total.reference_perplexity),
        }
    outputs = Outputs(
        name=stitched.decoder.output,
        samples=len(rows),
        snr_db=finite(total.snr_db),
        min_snr_db=job.min_snr,
        other_snr_db={name: finite(found.snr_db) for name, found in whole.other_outputs.items()},
        accuracy=total.accuracy,
        float_accuracy=total.reference_accuracy,
    )
    return shared | {"tokens": 0, "kl": None, "perplexity": None, "float_perplexity": None, "outputs": outputs}
