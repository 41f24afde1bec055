"""The gate's limits. Each function says why a model fails one, or gives None."""

import math
from collections.abc import Mapping, Sequence

from algorithms.divergence import Divergence
from algorithms.fidelity import Fidelity
from pipeline.output.report import ShardCheck
from pipeline.settings import Job

# One model on one text should agree with itself. Rounding activations to int8 gives about a hundredth of this.
DECODE_KL_LIMIT = 0.1
REMEDY = "Use more bits or a calibrated method, or accept it with"


def on_shards(checks: Sequence[ShardCheck]) -> str | None:
    if (damaged := next((check for check in checks if not check.passed), None)) is None:
        return None
    found = "its values are not those that were solved"
    if damaged.measured is not None:
        found = f"its error is {damaged.measured:.3g}, and its solve predicted {damaged.predicted:.3g}"
    return f"shard {damaged.shard} is damaged: {found}. Run `shardquant clean`, and then the job again"


def on_predictions(job: Job, total: Divergence) -> str | None:
    if not math.isfinite(total.mean_kl):
        return "the predictions are not finite"
    if total.mean_kl > job.max_kl:
        return (
            f"the mean KL is {total.mean_kl:.4g}, over the limit of {job.max_kl:g}. The model is built as it was "
            f"solved, but is too poor to use. {REMEDY} a higher --max-kl"
        )
    return None


def on_outputs(job: Job, name: str, main: Fidelity, others: Mapping[str, Fidelity]) -> str | None:
    """`name` is the main output's."""
    for output, found in [(name, main), *others.items()]:
        if math.isnan(found.snr_db):
            return f"the output {output!r} is not finite"
        if found.snr_db < job.min_snr:
            return (
                f"the output {output!r} has a signal-to-noise ratio of {found.snr_db:.1f} dB, under the limit of "
                f"{job.min_snr:g}. {REMEDY} a lower --min-snr"
            )
    # The largest of an embedding's channels means nothing.
    if name.endswith("logits") and main.top1_agreement < job.min_agreement:
        return (
            f"top-1 agreement is {main.top1_agreement:.1%}, under the limit of {job.min_agreement:.0%}. "
            f"{REMEDY} a lower --min-agreement"
        )
    return None


def on_steps(steps: Divergence) -> str | None:
    if steps.tokens and not steps.mean_kl <= DECODE_KL_LIMIT:  # so that NaN fails
        return f"one-token steps differ from a full pass by a KL of {steps.mean_kl:.4g}. Try --accuracy-level 0"
    return None
