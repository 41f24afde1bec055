"""One attempt at a model, from what the work store holds: solve, choose, stitch, validate."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace

import onnx_ir as ir

from pipeline import gate, reporting, tuning
from pipeline.checkpoints import Checkpoints
from pipeline.comparison import compare_with
from pipeline.costs import Workload
from pipeline.mixing import Mixer, Widths
from pipeline.naming import Naming
from pipeline.operator_sensitivity import operators_by_harm
from pipeline.plan import Plan, Planner
from pipeline.report import Mix, Report, Tuning, Validation, finite
from pipeline.samples import Samples
from pipeline.sensitivity import losses_of
from pipeline.sequential import Corrector
from pipeline.settings import Job
from pipeline.source import Source
from pipeline.stage import Crew
from pipeline.stitch import stitch
from pipeline.stitched import Stitched
from pipeline.storage import Folder
from pipeline.version import __version__
from pipeline.wave import solve_shards
from pipeline.weighing import Weigher
from shards import halving
from shards.measures import Measured
from shards.spec import Findings
from shards.stitching import Origins
from shards.tensors import Reader

OVERFLOW = 1.01 * halving.FP16_MAX  # a masked score is the lowest fp16 value, give or take


@dataclass
class Builder:
    job: Job
    source: Source
    planner: Planner
    samples: Samples
    naming: Naming
    stored: Checkpoints
    tuner: tuning.Tuner
    load: Workload
    limit: int  # the memory that shards are cut to
    crew: Crew

    def build(self, plan: Plan, resumed: Collection[range], started: float) -> Report:
        """Leaves the model in the staging folder. The report lists its files, but not yet their companions."""
        job, stored, mix, validation = self.job, self.stored, None, None
        self._solve(plan)
        tuned = self._tune() if job.tuned else None
        if self.planner.mixer:
            stitched, mix, validation = self._mix(self.planner.mixer, plan)
        else:
            if self.planner.scheme:
                plan = self._plan(measured=self._measured(tuned.returned if tuned else ()))
            stitched = self._stitch(plan, stored.staging)
        if tuned and (unmet := tuning.failure_of(tuned)):
            total = compare_with(stored.tuning, stitched, self.crew, "Tuning")
            validation = gate.not_reached(job, self.samples, stitched, total, unmet)
        if job.validate and validation is None:
            validation = gate.validate(job, self.samples, stitched, stored, self.solved, self.crew)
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
            calibration=reporting.tokens_of(self.samples.calibration),
            tuning=reporting.tokens_of(self.samples.tuning),
            validation=validation,
            shards=reporting.shard_results(stitched.plan, self.solved, resumed),
            float_weights=stitched.plan.float_weights,
            activations=reporting.activations_of(job, stitched.plan, findings),
            mix=mix,
            accuracy_tuning=tuned,
            timeline=self.crew.timeline.shifts,
            kept_in_fp32=stitched.kept_in_fp32,
            fp16_overflows={name: peak for name, peak in peaks.items() if peak and peak > OVERFLOW},
            files=dict(stitched.files) if validation is None or validation.passed else {},
        )

    def _mix(self, mixer: Mixer, plan: Plan) -> tuple[Stitched, Mix, Validation | None]:
        """As `_stitch`, with what was chosen, and the failure if no mix meets the target."""
        job, stored, widths = self.job, self.stored, self._choose(mixer, plan)
        # The trials were of the parallel candidates, which stand in if solving again misses the target.
        for schedule in dict.fromkeys([job.schedule, "parallel"]):
            stored.turn_to(widths if schedule == "sequential" else None)
            plan = self._plan(widths, is_parallel=schedule == "parallel")
            self._solve(plan)
            stitched = self._stitch(plan, stored.staging)
            if job.target_kl is None:
                return stitched, mixer.mix(widths), None
            total = compare_with(stored.tuning, stitched, self.crew, "Tuning")
            mix = mixer.mix(widths, finite(total.mean_kl))
            if total.mean_kl <= job.target_kl:
                return stitched, mix, None
        failure = (
            f"no mix of widths meets --target-kl {job.target_kl:g}: the widest gives {total.mean_kl:.4g} on the tuning "
            "rows. Raise it, or try --head-bits float and --accuracy-level 0"
        )
        return stitched, mix, gate.not_reached(job, self.samples, stitched, total, failure)

    def _plan(self, widths: Widths | None = None, measured: Measured | None = None, is_parallel: bool = False) -> Plan:
        planner = Planner(replace(self.job, schedule="parallel") if is_parallel else self.job, self.source, widths)
        return planner.plan(self.load, self.limit, self.stored.solutions.spans(), measured)

    def _measured(self, floats: Collection[str] = ()) -> Measured:
        """What the rewrite of activations needs, with the nodes or weights named in `floats` left in float."""
        tensors = {key: tensor for solution in self.solved.values() for key, tensor in solution.tensors.items()}
        return Measured(self._findings(), tensors, self._origins(), floats)

    def _findings(self) -> Findings:
        findings = Findings()
        for solution in self.solved.values():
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
        self.solved = {part.span: stored.solutions.get(part.span) for part in plan.parts if part.shard.has_results}

    def _choose(self, mixer: Mixer, plan: Plan) -> Widths:
        stored, rows = self.stored, self.samples.tuning or self.samples.calibration
        losses = losses_of(self._weigher(plan), rows)

        def trial(widths: Widths) -> float:
            stitched = self._stitch(self._plan(widths, is_parallel=True), stored.staging / "trial")
            kl = compare_with(stored.tuning, stitched, self.crew, "Tuning").mean_kl
            stitched.folder.remove_all()
            self.crew.progress.say(f"Trial: {mixer.mix(widths).mean_bits:.2f} bits give a KL of {kl:.4g}")
            return kl

        return mixer.choose(losses, trial)

    def _tune(self) -> Tuning:
        stored = self.stored

        def plan_with(floats: Collection[str]) -> Plan:
            return self._plan(measured=self._measured(floats))

        def harms() -> dict[str, float]:
            return operators_by_harm(self._weigher(plan_with(())), self.samples.calibration, self._findings().ranges)

        def build(floats: Collection[str]) -> Stitched:
            return self._stitch(plan_with(floats), stored.staging / "trial")

        return self.tuner.tune(build, harms, stored.tuning, self.crew)

    def _weigher(self, plan: Plan) -> Weigher:
        return Weigher(
            plan=plan,
            weights=self.source.folder,
            solutions=self.stored.solutions,
            solved=self.solved,
            scratch=self.stored.staging / "weighing",
            crew=self.crew,
        )

    def _stitch(self, plan: Plan, folder: Folder) -> Stitched:
        peaks = self._findings().peaks
        narrowed, kept = halving.halve(plan.quantized[0], peaks) if self.planner.halves else (set(), [])
        files = stitch(plan, self._origins(), self.solved.values(), narrowed, self.naming, folder, self.crew)
        return Stitched(
            plan=plan,
            source=self.source,
            folder=folder,
            files=files,
            graphs=self.naming.graphs,
            qdq_level=self.job.accuracy_level or 1,
            is_bf16=self.planner.float_type == ir.DataType.BFLOAT16,
            kept_in_fp32=kept,
        )
