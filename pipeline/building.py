"""One attempt at a model, from what the work store holds: solve, choose, stitch, validate."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from algorithms.metrics.divergence import Divergence
from pipeline.choices import accuracy_tuning
from pipeline.choices.operator_sensitivity import operators_by_harm
from pipeline.choices.sensitivity_wave import SensitivityWave
from pipeline.choices.weight_sensitivity import losses_of
from pipeline.models.source import ModelFiles
from pipeline.output import reporting
from pipeline.output.stitch import Stitched, stitch
from pipeline.planning.mixed_precision import Mixer, Widths
from pipeline.planning.plan import Plan, cut, rewrite
from pipeline.preflight import Inputs
from pipeline.report import AccuracyTuning, FloatWeight, Mix, Report, Validation, finite
from pipeline.schedules.job_store import JobStore
from pipeline.schedules.sequential import SequentialSchedule
from pipeline.schedules.wave import solve_shards
from pipeline.storage.store import Solutions, SolvedModel, key_of
from pipeline.validation import gate
from pipeline.validation.comparison import compare_with
from pipeline.validation.shard_checks import check_shards
from pipeline.version import __version__
from pipeline.workers.executor import Executor
from shards.activations.calibrated import Calibrated
from shards.passes import to_fp16
from shards.stitching import Origins
from shards.tensors import Reader

OVERFLOW = 1.01 * to_fp16.FP16_MAX  # a masked score is the lowest fp16 value, give or take


@dataclass(frozen=True)
class Choice:
    """The model to deliver, and how it was chosen."""

    solved: SolvedModel
    stitched: Stitched
    mix: Mix | None = None
    tuning: AccuracyTuning | None = None
    missed: Validation | None = None  # in place of the gate's, if no trial met the job's target


@dataclass
class Builder:
    inputs: Inputs
    plan: Plan
    job_store: JobStore
    tuner: accuracy_tuning.Tuner
    executor: Executor
    stacked: bool  # whether calibration rows of one length run together

    def __post_init__(self) -> None:
        self.job, self.source, self.samples = self.plan.analysis.job, self.inputs.source, self.inputs.samples
        self._staged: Stitched | None = None  # the one model that the staging folder holds

    def build(self, resumed: Collection[range], started: float) -> Report:
        """Leaves the model in the staging folder. The report lists its files, but not yet their companions."""
        choice = self._choose(self._solve(self.plan))
        job, stitched, solved = self.job, choice.stitched, choice.solved
        validation = choice.missed
        if job.validate and validation is None:
            checks = check_shards(stitched, solved, self.executor)
            validation = gate.validate(job, self.samples, stitched, checks, self.job_store.reference, self.executor)
        status = reporting.status_of(validation)
        peaks = {} if self.plan.analysis.makes_fp16 else solved.log.peaks
        return Report(
            shardquant=__version__,
            job_key=self.job_store.job_key,
            status=status,
            settings=reporting.settings_of(job),
            source_bytes=self.source.size,
            output_bytes=stitched.size,
            seconds=round(time.monotonic() - started, 3),
            calibration=reporting.tokens_of(self.samples.calibration, self.samples.sources),
            tuning=reporting.tokens_of(self.samples.tuning),
            validation=validation,
            shards=reporting.shard_results(stitched.plan, solved.shards, resumed),
            float_weights=[FloatWeight(**vars(weight)) for weight in stitched.rewritten.float_weights],
            activations=reporting.activations_of(stitched.plan, stitched.rewritten.activations, solved.log),
            mix=choice.mix,
            accuracy_tuning=choice.tuning,
            timeline=self.executor.timeline.spans,
            kept_in_fp32=stitched.kept_in_fp32,
            fp16_overflows={name: peak for name, peak in peaks.items() if peak and peak > OVERFLOW},
            files={} if status == "failed" else dict(stitched.files),
        )

    def _choose(self, solved: SolvedModel) -> Choice:
        if mixer := self.plan.analysis.mixer:
            return self._mix_widths(mixer, solved)
        if self.job.tuned:
            return self._tune_accuracy(solved)
        return Choice(solved, self._stitch(self.plan, solved))

    def _mix_widths(self, mixer: Mixer, candidates: SolvedModel) -> Choice:
        """The tuning rows are run only if there is a target to meet."""
        totals: dict[str, Divergence] = {}
        latest: dict[str, Stitched] = {}

        def stitch_candidates(widths: Widths) -> Stitched:
            if self._staged is None or latest.get(key_of(widths)) is not self._staged:
                latest.clear()
                latest[key_of(widths)] = self._stitch(self._at(widths, candidates.solutions), candidates)
            return latest[key_of(widths)]

        def trial(widths: Widths) -> float:
            total = totals[key_of(widths)] = self._try_out(stitch_candidates(widths))
            bits = mixer.mix(widths).mean_bits
            self.executor.progress.say(f"Trial: {bits:.2f} bits give a KL of {total.mean_kl:.4g}")
            return float(total.mean_kl)

        rows = self.samples.tuning or self.samples.calibration
        widths = mixer.choose(losses_of(self._sensitivity_wave(candidates), rows), trial)
        if self.job.schedule == "sequential":
            sequential = self._at(widths, self.job_store.for_solve(widths, self.stacked).solutions, is_sequential=True)
            solved = self._solve(sequential, widths)
            stitched = self._stitch(sequential, solved)
            total = self._try_out(stitched) if self.job.target_kl else Divergence()
            if not mixer.failure_of(total.mean_kl):
                return Choice(solved, stitched, mixer.mix(widths, finite(total.mean_kl)))
        # The trials were of the parallel candidates, which also stand in if solving again misses the target.
        stitched, total = stitch_candidates(widths), totals.get(key_of(widths), Divergence())
        choice = Choice(candidates, stitched, mixer.mix(widths, finite(total.mean_kl)))
        if failure := mixer.failure_of(total.mean_kl):
            return replace(choice, missed=gate.not_reached(self.job, self.samples, stitched, total, failure))
        return choice

    def _tune_accuracy(self, solved: SolvedModel) -> Choice:
        def harms() -> dict[str, float]:
            outcome = rewrite(self.plan.analysis, self.plan.parts, self._calibrated(solved, ())).activations
            if outcome is None:  # a method for weights alone has no operator to return without solving again
                return {}
            wave = self._sensitivity_wave(solved)
            return operators_by_harm(wave, outcome, self.samples.calibration, solved.log.ranges)

        def build(floats: Collection[str]) -> Stitched:
            return self._stitch(self.plan, solved, floats)

        tuning = self.tuner.tune(build, harms, self.job_store.trial_reference, self.executor)
        choice = Choice(solved, build(tuning.returned), tuning=tuning)
        if failure := accuracy_tuning.failure_of(tuning):
            total = self._try_out(choice.stitched)
            return replace(choice, missed=gate.not_reached(self.job, self.samples, choice.stitched, total, failure))
        return choice

    def _try_out(self, stitched: Stitched) -> Any:
        return compare_with(self.job_store.trial_reference, stitched, self.executor, "Tuning")

    def _at(self, widths: Widths, solutions: Solutions, is_sequential: bool = False) -> Plan:
        parts = cut(
            self.plan.analysis, self.plan.load, self.plan.shard_memory, solutions.spans(), widths, is_sequential
        )
        return replace(self.plan, parts=parts)

    def _calibrated(self, solved: SolvedModel, floats: Collection[str]) -> Calibrated:
        tensors = {key: tensor for solution in solved.shards.values() for key, tensor in solution.tensors.items()}
        return Calibrated(solved.log, tensors, Origins(Reader(self.source.weights), Reader(solved.solutions)), floats)

    def _solve(self, plan: Plan, widths: Widths | None = None) -> SolvedModel:
        store = self.job_store.for_solve(widths, self.stacked)
        solutions, calibration = store.solutions, store.calibration
        if plan.parts[0].steps:
            scratch = self.job_store.staging / "steps"
            SequentialSchedule(plan, self.source, solutions, calibration, scratch, self.executor).solve()
        references = [self.job_store.reference, self.job_store.trial_reference]
        solve_shards(plan, self.source, solutions, calibration, references, self.executor)
        calibration.lane.folder.remove_all()
        spans = (part.span for part in plan.parts if part.shard.has_results)
        return SolvedModel(solutions, {span: solutions.get(span) for span in spans})

    def _sensitivity_wave(self, solved: SolvedModel) -> SensitivityWave:
        scratch = self.job_store.staging / "weighing"
        return SensitivityWave(self.plan, self.source.weights, solved, scratch, self.executor)

    def _stitch(self, plan: Plan, solved: SolvedModel, floats: Collection[str] = ()) -> Stitched:
        """In place of any model before it, since the work store is sized for one. `floats` are to stay float."""
        folder, calibrated = self.job_store.staging, self._calibrated(solved, floats)
        if self._staged:
            folder.remove(self._staged.files)
        rewritten = rewrite(plan.analysis, plan.parts, calibrated)
        narrowed: set[str] = set()
        kept_in_fp32: list[str] = []
        if plan.analysis.makes_fp16:
            narrowed, kept_in_fp32 = to_fp16.convert_to_fp16(rewritten.models[0], solved.log.peaks)
        files = stitch(rewritten, self.source.fellows, calibrated, narrowed, self.inputs.naming, folder, self.executor)
        saved = ModelFiles(folder, list(files), self.inputs.naming.graphs)
        self._staged = Stitched(plan, rewritten, self.source, saved, files, kept_in_fp32)
        return self._staged
