"""One attempt at a model, from what the work store holds: solve, choose, stitch, validate."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import onnx_ir as ir

from algorithms.metrics.divergence import Divergence
from pipeline.choices import accuracy_tuning
from pipeline.choices.operator_sensitivity import operators_by_harm
from pipeline.choices.sensitivity_wave import SensitivityWave
from pipeline.choices.weight_sensitivity import losses_of
from pipeline.data.samples import Samples
from pipeline.job import Job
from pipeline.models.source import Source
from pipeline.output import reporting
from pipeline.output.stitch import stitch
from pipeline.output.stitched import Stitched
from pipeline.planning.costs import Workload
from pipeline.planning.mixed_precision import Mixer, Widths
from pipeline.planning.naming import Naming
from pipeline.planning.plan import Plan, Planner
from pipeline.report import Mix, Report, Tuning, Validation, finite
from pipeline.schedules.checkpoints import Checkpoints
from pipeline.schedules.sequential import SequentialSchedule
from pipeline.schedules.wave import solve_shards
from pipeline.storage.store import Solution, Solutions, key_of
from pipeline.validation import gate
from pipeline.validation.comparison import compare_with
from pipeline.validation.shard_checks import check_shards
from pipeline.version import __version__
from pipeline.workers.executor import Executor
from shards.activations.calibrated import Calibrated
from shards.passes import to_fp16
from shards.spec import SolveLog
from shards.stitching import Origins
from shards.tensors import Reader

OVERFLOW = 1.01 * to_fp16.FP16_MAX  # a masked score is the lowest fp16 value, give or take


@dataclass(frozen=True)
class SolvedModel:
    """A model's solved shards, and where they are stored."""

    solutions: Solutions
    shards: dict[range, Solution]

    @cached_property
    def log(self) -> SolveLog:
        log = SolveLog()
        for solution in self.shards.values():
            log.update(solution.solve_log)
        return log


@dataclass(frozen=True)
class Choice:
    """The model to deliver, and how it was chosen."""

    solved: SolvedModel
    stitched: Stitched
    mix: Mix | None = None
    tuning: Tuning | None = None
    missed: Validation | None = None  # in place of the gate's, if no trial met the job's target


@dataclass(kw_only=True)
class Builder:
    job: Job
    source: Source
    planner: Planner
    samples: Samples
    naming: Naming
    stored: Checkpoints
    tuner: accuracy_tuning.Tuner
    load: Workload
    shard_memory: int  # what shards are cut to fit
    stacked: bool  # whether calibration rows of one length run together
    executor: Executor
    _staged: Stitched | None = field(init=False, default=None)  # the one model that the staging folder holds

    def build(self, plan: Plan, resumed: Collection[range], started: float) -> Report:
        """Leaves the model in the staging folder. The report lists its files, but not yet their companions."""
        choice = self._choose(plan, self._solve(plan))
        job, stitched, solved = self.job, choice.stitched, choice.solved
        validation = choice.missed
        if job.validate and validation is None:
            checks = check_shards(stitched, solved.solutions, solved.shards, self.executor)
            validation = gate.validate(job, self.samples, stitched, checks, self.stored.reference, self.executor)
        status = reporting.status_of(validation)
        peaks = {} if self.planner.makes_fp16 else solved.log.peaks
        return Report(
            shardquant=__version__,
            job_key=self.stored.job_key,
            status=status,
            settings=reporting.settings_of(job),
            source_bytes=self.source.size,
            output_bytes=stitched.size,
            seconds=round(time.monotonic() - started, 3),
            calibration=reporting.tokens_of(self.samples.calibration, self.samples.sources),
            tuning=reporting.tokens_of(self.samples.tuning),
            validation=validation,
            shards=reporting.shard_results(stitched.plan, solved.shards, resumed),
            float_weights=stitched.plan.float_weights,
            activations=reporting.activations_of(job, stitched.plan, solved.log),
            mix=choice.mix,
            accuracy_tuning=choice.tuning,
            timeline=self.executor.timeline.shifts,
            kept_in_fp32=stitched.kept_in_fp32,
            fp16_overflows={name: peak for name, peak in peaks.items() if peak and peak > OVERFLOW},
            files={} if status == "failed" else dict(stitched.files),
        )

    def _choose(self, plan: Plan, solved: SolvedModel) -> Choice:
        if self.planner.mixer:
            return self._mix_widths(self.planner.mixer, plan, solved)
        if self.job.tuned:
            return self._tune_accuracy(solved)
        if self.planner.scheme:  # its graph needs the activations' ranges
            plan = self._plan_with_floats(solved, ())
        return Choice(solved, self._stitch(plan, solved))

    def _mix_widths(self, mixer: Mixer, plan: Plan, candidates: SolvedModel) -> Choice:
        """The tuning rows are run only if there is a target to meet."""
        totals: dict[str, Divergence] = {}
        latest: dict[str, Stitched] = {}

        def stitch_candidates(widths: Widths) -> Stitched:
            if self._staged is None or latest.get(key_of(widths)) is not self._staged:
                parallel = self._plan(replace(self.job, schedule="parallel"), candidates.solutions, widths)
                latest.clear()
                latest[key_of(widths)] = self._stitch(parallel, candidates)
            return latest[key_of(widths)]

        def trial(widths: Widths) -> float:
            total = totals[key_of(widths)] = self._try_out(stitch_candidates(widths))
            bits = mixer.mix(widths).mean_bits
            self.executor.progress.say(f"Trial: {bits:.2f} bits give a KL of {total.mean_kl:.4g}")
            return float(total.mean_kl)

        rows = self.samples.tuning or self.samples.calibration
        widths = mixer.choose(losses_of(self._sensitivity_wave(plan, candidates), rows), trial)
        if self.job.schedule == "sequential":
            sequential = self._plan(self.job, self.stored.for_solve(widths, self.stacked).solutions, widths)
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
            wave = self._sensitivity_wave(self._plan_with_floats(solved, ()), solved)
            return operators_by_harm(wave, self.samples.calibration, solved.log.ranges)

        def build(floats: Collection[str]) -> Stitched:
            return self._stitch(self._plan_with_floats(solved, floats), solved)

        tuning = self.tuner.tune(build, harms, self.stored.tuning, self.executor)
        choice = Choice(solved, build(tuning.returned), tuning=tuning)
        if failure := accuracy_tuning.failure_of(tuning):
            total = self._try_out(choice.stitched)
            return replace(choice, missed=gate.not_reached(self.job, self.samples, choice.stitched, total, failure))
        return choice

    def _try_out(self, stitched: Stitched) -> Any:
        return compare_with(self.stored.tuning, stitched, self.executor, "Tuning")

    def _plan(
        self, job: Job, solutions: Solutions, widths: Widths | None, calibrated: Calibrated | None = None
    ) -> Plan:
        return Planner(job, self.source, widths).plan(self.load, self.shard_memory, solutions.spans(), calibrated)

    def _plan_with_floats(self, solved: SolvedModel, floats: Collection[str]) -> Plan:
        """With the activations' own ranges, and the nodes or weights named in `floats` left in float."""
        tensors = {key: tensor for solution in solved.shards.values() for key, tensor in solution.tensors.items()}
        calibrated = Calibrated(solved.log, tensors, self._origins(solved), floats)
        return self._plan(self.job, solved.solutions, None, calibrated)

    def _origins(self, solved: SolvedModel) -> Origins:
        return Origins(Reader(self.source.folder), Reader(solved.solutions))

    def _solve(self, plan: Plan, widths: Widths | None = None) -> SolvedModel:
        store = self.stored.for_solve(widths, self.stacked)
        solutions, calibration = store.solutions, store.calibration
        if plan.parts[0].steps:
            scratch = self.stored.staging / "steps"
            SequentialSchedule(plan, self.source, solutions, calibration, scratch, self.executor).solve()
        references = [self.stored.reference, self.stored.tuning]
        solve_shards(plan, self.source, solutions, calibration, references, self.executor)
        calibration.lane.folder.remove_all()
        spans = (part.span for part in plan.parts if part.shard.has_results)
        return SolvedModel(solutions, {span: solutions.get(span) for span in spans})

    def _sensitivity_wave(self, plan: Plan, solved: SolvedModel) -> SensitivityWave:
        return SensitivityWave(
            plan=plan,
            weights=self.source.folder,
            solutions=solved.solutions,
            solved=solved.shards,
            scratch=self.stored.staging / "weighing",
            executor=self.executor,
        )

    def _stitch(self, plan: Plan, solved: SolvedModel) -> Stitched:
        """In place of any model before it, since the work store is sized for one."""
        folder, origins = self.stored.staging, self._origins(solved)
        if self._staged:
            folder.remove(self._staged.files)
        narrowed: set[str] = set()
        kept_in_fp32: list[str] = []
        if self.planner.makes_fp16:
            narrowed, kept_in_fp32 = to_fp16.convert_to_fp16(plan.quantized[0], solved.log.peaks)
        files = stitch(plan, origins, solved.shards.values(), narrowed, self.naming, folder, self.executor)
        self._staged = Stitched(
            plan=plan,
            source=self.source,
            folder=folder,
            files=files,
            graphs=self.naming.graphs,
            qdq_level=self.job.accuracy_level or 1,
            is_bf16=self.planner.float_type == ir.DataType.BFLOAT16,
            kept_in_fp32=kept_in_fp32,
        )
        return self._staged
