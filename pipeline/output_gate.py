"""The gate's verdict on a model that is compared by its outputs, not by next-token predictions."""

import math
from collections.abc import Mapping

import onnxruntime

from algorithms.fidelity import Fidelity
from pipeline import machine
from pipeline.report import Outputs, Validation
from pipeline.settings import Job

REMEDY = "Use more bits or a calibrated method, or accept it with a lower"


def verdict(job: Job, name: str, main: Fidelity, others: Mapping[str, Fidelity]) -> str | None:
    """Why it fails, if it does. `name` is the main output's."""
    for output, found in [(name, main), *others.items()]:
        if math.isnan(found.snr_db):
            return f"the output {output!r} is not finite"
        if found.snr_db < job.min_snr:
            return (
                f"the output {output!r} has a signal-to-noise ratio of {found.snr_db:.1f} dB, under the limit of "
                f"{job.min_snr:g}. {REMEDY} --min-snr"
            )
    # The largest of an embedding's channels means nothing.
    if name.endswith("logits") and main.top1_agreement < job.min_agreement:
        return (
            f"top-1 agreement is {main.top1_agreement:.1%}, under the limit of {job.min_agreement:.0%}. "
            f"{REMEDY} --min-agreement"
        )
    return None


def figures(
    job: Job, name: str, main: Fidelity, others: Mapping[str, Fidelity], samples: int, data: str, failure: str | None
) -> Validation:
    def decibels(found: Fidelity) -> float | None:
        return None if math.isnan(found.snr_db) else found.snr_db

    outputs = Outputs(
        name=name,
        samples=samples,
        snr_db=decibels(main),
        min_snr_db=job.min_snr,
        other_snr_db={output: decibels(found) for output, found in others.items() if output != name},
        accuracy=main.accuracy,
        float_accuracy=main.reference_accuracy,
    )
    return Validation(
        passed=failure is None,
        failure=failure,
        data=data,  # type: ignore[arg-type]
        tokens=0,
        kl=None,
        max_kl=job.max_kl,
        top1_agreement=main.top1_agreement,
        perplexity=None,
        float_perplexity=None,
        decode_check="skipped: the job ended before it",
        decode_kl=None,
        processor=machine.processor(),
        onnxruntime=onnxruntime.__version__,
        outputs=outputs,
    )
