"""The gate's limits. Each `on_` function says why a model fails one and what would help, or gives None."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from algorithms.metrics.divergence import Divergence
from algorithms.metrics.fidelity import Fidelity
from pipeline.data.samples import GateSet, Samples, reads_like_text
from pipeline.job import MAX_KL, Job
from pipeline.report import ShardCheck
from pipeline.validation import remedies

# One model on one text should agree with itself. Rounding activations to int8 gives about a hundredth of this.
DECODE_KL_LIMIT = 0.1
# On random tokens, sound models are up to this many times as far from their originals as on text.
RANDOM_KL_FACTOR = 2.5
CHANCE_SHARE = 0.5  # of the vocabulary: a perplexity above it is no better than guessing
ECHO_SHARE = 0.5  # of its inputs that a masked model gives back
COLLAPSE_DB = 3.0  # under it, an output follows less than half of how the float one varies


@dataclass(frozen=True)
class Judged:
    """A language model's comparison on one set of rows."""

    gate_set: GateSet
    total: Divergence
    max_kl: float

    @property
    def is_over(self) -> bool:
        return not self.total.mean_kl <= self.max_kl  # so that NaN is


def kl_limit(job: Job, gate_set: GateSet, is_alone: bool) -> float:
    if gate_set.data != "seeded random tokens" or (is_alone and job.max_kl < MAX_KL):
        return job.max_kl
    # A strict limit that is meant for the user's rows says nothing of random ones.
    return round(RANDOM_KL_FACTOR * max(job.max_kl, MAX_KL), 12)


def deciding(sets: Sequence[Judged]) -> Judged:
    """The set that is furthest over its limit or, if none is, the first."""
    over = [judged for judged in sets if judged.is_over]
    not_finite = [judged for judged in over if math.isnan(judged.total.mean_kl)]
    return min(not_finite or over, key=lambda judged: judged.max_kl / judged.total.mean_kl, default=sets[0])


def on_shards(checks: Sequence[ShardCheck]) -> str | None:
    if (damaged := next((check for check in checks if not check.passed), None)) is None:
        return None
    found = "its values are not those that were solved"
    if damaged.measured is not None:
        found = f"its error is {damaged.measured:.3g}, and its solve predicted {damaged.predicted:.3g}"
    return f"shard {damaged.shard} is damaged: {found}. Run `shardquant clean`, and then the job again"


def on_source(sets: Sequence[Judged], may_be_masked: bool) -> str | None:
    """Noise is quantized as faithfully as anything else, so no KL can show it."""
    for judged in sets:
        if math.isnan(judged.total.reference_perplexity):
            return f"the float model's own predictions on {judged.gate_set.data} are not finite. {remedies.SOURCE}"
    texts = [judged.total for judged in sets if reads_like_text(judged.gate_set)]
    # Rows that are not like text, such as DNA, cannot convict a model, but they can clear it.
    if not texts or any(_beats_chance(judged.total, may_be_masked) for judged in sets):
        return None
    best = min(total.reference_perplexity for total in texts)
    return (
        f"the float model predicts text no better than chance, with a perplexity of {best:,.0f} over "
        f"{texts[0].vocabulary:,} tokens. {remedies.SOURCE}. For a model that is untrained on purpose, pass "
        "--no-validate"
    )


def _beats_chance(total: Divergence, may_be_masked: bool) -> bool:
    """A masked model, such as BERT, predicts the token that it was given instead of the next."""
    is_masked = may_be_masked and total.reference_echoes > ECHO_SHARE * total.tokens
    return is_masked or total.reference_perplexity < CHANCE_SHARE * total.vocabulary


def on_predictions(job: Job, samples: Samples, sets: Sequence[Judged]) -> str | None:
    worst = deciding(sets)
    if not worst.is_over:
        return None
    if not math.isfinite(worst.total.mean_kl):
        return f"the predictions on {worst.gate_set.data} are not finite. {remedies.for_overflow(job)}"
    failure = f"the mean KL on {worst.gate_set.data} is {worst.total.mean_kl:.4g}, over the limit of {worst.max_kl:g}"
    if worst.max_kl != job.max_kl:
        failure += f" (for random tokens, {RANDOM_KL_FACTOR:g} times --max-kl or its default)"
    own, options = sets[0], remedies.for_error(job, is_language_model=True)
    if not own.is_over:
        failure += f", though it is {own.total.mean_kl:.4g} on {own.gate_set.data}"
        if job.calibration and job.samples and samples.calibration and reads_like_text(worst.gate_set):
            options.insert(0, "more varied data (without --samples, the built-in text is added to narrow data)")
    return (
        f"{failure}. The model is built as it was solved, but is too poor to use. "
        f"{remedies.sentence(options, 'a higher --max-kl')}"
    )


def on_outputs(job: Job, name: str, main: Fidelity, others: Mapping[str, Fidelity]) -> str | None:
    """`name` is the main output's."""
    options = remedies.for_error(job, is_language_model=False)
    for output, found in [(name, main), *others.items()]:
        if not math.isfinite(found.energy):
            return f"the float model's own output {output!r} is not finite. {remedies.SOURCE}, and the data"
        if math.isnan(found.snr_db):
            return f"the output {output!r} is not finite. {remedies.for_overflow(job)}"
        if found.snr_db < job.min_snr:
            return (
                f"the output {output!r} has a signal-to-noise ratio of {found.snr_db:.1f} dB, under the limit of "
                f"{job.min_snr:g}. {remedies.sentence(options, 'a lower --min-snr')}"
            )
        if found.variation.snr_db < min(COLLAPSE_DB, job.min_snr):
            return (
                f"the output {output!r} has collapsed: it does not change from one input to the next as the float "
                f"model's does. Its changes have a signal-to-noise ratio of {found.variation.snr_db:.1f} dB. "
                f"{remedies.sentence(options, 'a --min-snr below that')}"
            )
    # The largest of an embedding's channels means nothing.
    if name.endswith("logits") and main.top1_agreement < job.min_agreement:
        return (
            f"top-1 agreement is {main.top1_agreement:.1%}, under the limit of {job.min_agreement:.0%}. "
            f"{remedies.sentence(options, 'a lower --min-agreement')}"
        )
    return None


def steps_differ(steps: Divergence) -> bool:
    return steps.tokens > 0 and not steps.mean_kl <= DECODE_KL_LIMIT  # so that NaN does


def on_steps(job: Job, steps: Divergence, float_steps: Divergence) -> str:
    """For a model whose steps differ."""
    failure = f"one-token steps differ from a full pass by a KL of {steps.mean_kl:.4g}"
    if steps_differ(float_steps):
        return f"{failure}, and the float model's own by {float_steps.mean_kl:.4g}. {remedies.SOURCE}"
    return f"{failure}, and the float model's do not. {remedies.for_steps(job)}"
