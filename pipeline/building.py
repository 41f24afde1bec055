"""One attempt at a model, from what the work store holds: solve, choose, stitch, validate."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from algorithms.divergence import Divergence
from pipeline.choices import tuning
from pipeline.choices.mixing import Mixer, Widths
from pipeline.choices.operator_sensitivity import operators_by_harm
from pipeline.choices.sensitivity import losses_of
from pipeline.choices.weighing import Weigher
from pipeline.data.samples import Samples
from pipeline.models.source import Source
from pipeline.output import reporting
from pipeline.output.naming import Naming
from pipeline.output.report import Report, Tuning, finite
from pipeline.output.stitch import stitch
from pipeline.output.stitched import Stitched
from pipeline.planning.costs import Workload
from pipeline.planning.plan import Plan, Planner
from pipeline.schedules.sequential import Corrector
from pipeline.schedules.wave import solve_shards
from pipeline.settings import Job
from pipeline.storage.checkpoints import Checkpoints
from pipeline.storage.store import Solution, key_of
from pipeline.validation import gate
from pipeline.validation.comparison import compare_with
from pipeline.version import __version__
from pipeline.workers.stage import Crew
from shards import halving
from shards.measures import Measured
from shards.spec import Findings
from shards.stitching import Origins
from shards.tensors import Reader

OVERFLOW = 1.01 * halving.FP16_MAX  # a masked score is the lowest fp16 value, give or take


@dataclass(kw_only=True)
class Builder:
    job: Job
    source: Source
    planner: Planner
    samples: Samples
    naming: Naming
    stored: Checkpoints
    tuner: tuning.Tuner
    load: Workload
    shard_memory: int  # what shards are cut to fit
    crew: Crew
    _solved: dict[range, Solution] = field(init=False, default_factory=dict)
    _staged: Stitched | None = field(init=False, default=None)  # the one model that the staging folder holds
    _staged_widths: Widths | None = field(init=False, default=None)  # if that is a mix of the candidates

    def build(self, plan: Plan, resumed: Collection[range], started: float) -> Report:
        """Leaves the model in the staging folder. The report lists its files, but not yet their companions."""
        job, stored, mix, tuned, validation = self.job, self.stored, None, None, None
        self._solve(plan)
        if mixer := self.planner.mixer:
            stitched, widths, total = self._mix(mixer, plan)
            mix = mixer.mix(widths, finite(total.mean_kl))
            if unmet := mixer.failure_of(total.mean_kl):
                validation = gate.not_reached(job, self.samples, stitched, total, unmet)
        else:
            tuned = self._tune() if job.tuned else None
            if self.planner.scheme:
                plan = self._plan(measured=self._measured(tuned.returned if tuned else ()))
            stitched = self._stitch(plan)
            if tuned and (unmet := tuning.failure_of(tuned)):
                validation = gate.not_reached(job, self.samples, stitched, self._try_out(stitched), unmet)
        if job.validate and validation is None:
            validation = gate.validate(job, self.samples, stitched, stored, self._solved, self.crew)
        findings = self._findings()
        peaks = {} if self.planner.halves else findings.peaks
        return Report(
            shardquant=__version__,
            job_key=stored.job_key,
            status="unvalidated" if validation is None else "passed" if validation.passed else "failed",
            settings=reporting.settings_of(job),
            source_bytes=self.source.size,
            output_bytes=stitched.size,
            seconds=round(time.monotonic() - started, 3),
            calibration=reporting.tokens_of(self.samples.calibration, self.samples.sources),
            tuning=reporting.tokens_of(self.samples.tuning),
            validation=validation,
            shards=reporting.shard_results(stitched.plan, self._solved, resumed),
            float_weights=stitched.plan.float_weights,
            activations=reporting.activations_of(job, stitched.plan, findings),
            mix=mix,
            accuracy_tuning=tuned,
            timeline=self.crew.timeline.shifts,
            kept_in_fp32=stitched.kept_in_fp32,
            fp16_overflows={name: peak for name, peak in peaks.items() if peak and peak > OVERFLOW},
            files=dict(stitched.files) if validation is None or validation.passed else {},
        )

    def _mix(self, mixer: Mixer, plan: Plan) -> tuple[Stitched, Widths, Divergence]:
        """The chosen model, and how it does on the tuning rows. Those are only run if there is a target to meet."""
        trials: dict[str, Divergence] = {}

        def trial(widths: Widths) -> float:
            total = trials[key_of(widths)] = self._try_out(self._stitch_candidates(widths))
            self.crew.progress.say(f"Trial: {mixer.mix(widths).mean_bits:.2f} bits give a KL of {total.mean_kl:.4g}")
            return float(total.mean_kl)

        widths = mixer.choose(losses_of(self._weigher(plan), self.samples.tuning or self.samples.calibration), trial)
        if self.job.schedule == "sequential":
            self.stored.turn_to(widths)
            sequential = self._plan(widths)
            self._solve(sequential)
            stitched = self._stitch(sequential)
            total = self._try_out(stitched) if self.job.target_kl else Divergence()
            if not mixer.failure_of(total.mean_kl):
                return stitched, widths, total
            # The trials were of the parallel candidates, which stand in if solving again misses the target.
            self.stored.turn_to(None)
            self._solve(plan)
        return self._stitch_candidates(widths), widths, trials.get(key_of(widths), Divergence())

    def _stitch_candidates(self, widths: Widths) -> Stitched:
        if self._staged and self._staged_widths == widths:
            return self._staged
        stitched = self._stitch(self._plan(widths, is_parallel=True))
        self._staged_widths = widths
        return stitched

    def _try_out(self, stitched: Stitched) -> Any:
        return compare_with(self.stored.tuning, stitched, self.crew, "Tuning")

    def _plan(self, widths: Widths | None = None, measured: Measured | None = None, is_parallel: bool = False) -> Plan:
        planner = Planner(replace(self.job, schedule="parallel") if is_parallel else self.job, self.source, widths)
        return planner.plan(self.load, self.shard_memory, self.stored.solutions.spans(), measured)

    def _measured(self, floats: Collection[str] = ()) -> Measured:
        """What the rewrite of activations needs, with the nodes or weights named in `floats` left in float."""
        tensors = {key: tensor for solution in self._solved.values() for key, tensor in solution.tensors.items()}
        return Measured(self._findings(), tensors, self._origins(), floats)

    def _findings(self) -> Findings:
        findings = Findings()
        for solution in self._solved.values():
            findings.update(solution.findings)
        return findings

    def _origins(self) -> Origins:
        return Origins(Reader(self.source.folder), Reader(self.stored.solutions))

    def _solve(self, plan: Plan) -> None:
        stored = self.stored
        if plan.parts[0].steps:
            Corrector(
                plan, self.source, stored.solutions, stored.calibration, stored.staging / "steps", self.crew
            ).solve()
        solve_shards(
            plan, self.source, stored.solutions, stored.calibration, [stored.reference, stored.tuning], self.crew
        )
        stored.calibration.lane.folder.remove_all()
        self._solved = {part.span: stored.solutions.get(part.span) for part in plan.parts if part.shard.has_results}

    def _tune(self) -> Tuning:
        def harms() -> dict[str, float]:
            weigher = self._weigher(self._plan(measured=self._measured()))
            return operators_by_harm(weigher, self.samples.calibration, self._findings().ranges)

        def build(floats: Collection[str]) -> Stitched:
            return self._stitch(self._plan(measured=self._measured(floats)))

        return self.tuner.tune(build, harms, self.stored.tuning, self.crew)

    def _weigher(self, plan: Plan) -> Weigher:
        return Weigher(
            plan=plan,
            weights=self.source.folder,
            solutions=self.stored.solutions,
            solved=self._solved,
            scratch=self.stored.staging / "weighing",
            crew=self.crew,
        )

    def _stitch(self, plan: Plan) -> Stitched:
        """In place of any model before it, since the work store is sized for one."""
        folder, peaks = self.stored.staging, self._findings().peaks
        if self._staged:
            folder.remove(self._staged.files)
        narrowed, kept = halving.halve(plan.quantized[0], peaks) if self.planner.halves else (set(), [])
        files = stitch(plan, self._origins(), self._solved.values(), narrowed, self.naming, folder, self.crew)
        self._staged_widths = None
        self._staged = Stitched(
            plan=plan,
            source=self.source,
            folder=folder,
            files=files,
            graphs=self.naming.graphs,
            qdq_level=self.job.accuracy_level or 1,
            is_bf16=self.planner.float_type == ir.DataType.BFLOAT16,
            kept_in_fp32=kept,
        )
        return self._staged
