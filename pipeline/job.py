"""One job from start to end: check, plan, solve, stitch, validate, deliver."""

import math
import random
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from pipeline import estimate, gate, reporting, tuning, units
from pipeline.adapting import adapted
from pipeline.checkpoints import (
    Checkpoints,
)
from pipeline.costs import PROCESS_BYTES, Workload
from pipeline.delivery import Output, described
from pipeline.errors import GateError, JobError
from pipeline.export import exported
from pipeline.finding import find_graphs
from pipeline.mixing import Mixer, Widths
from pipeline.naming import Naming
from pipeline.operator_sensitivity import operators_by_harm
from pipeline.plan import Plan, Planner
from pipeline.progress import Progress
from pipeline.report import File, Report, Tuning, Validation
from pipeline.samples import Samples, are_tensors, choose_samples, count_tokens
from pipeline.scheduler import OutOfMemoryError
from pipeline.sensitivity import losses_of
from pipeline.sequential import Corrector
from pipeline.settings import Job
from pipeline.shard_task import ShardTask
from pipeline.source import GRAPH_FILE, Source, open_source
from pipeline.stage import Crew, OvertakenError, Timeline
from pipeline.stitch import stitch
from pipeline.storage import Folder, open_folder
from pipeline.store import Solution, WorkStore
from pipeline.venue import check_lasting, open_venue
from pipeline.version import __version__
from pipeline.wave import solve_shards
from pipeline.weighing import Scales
from shards import halving
from shards.errors import DamagedError, InputError, RefusedError
from shards.measures import Measured
from shards.spec import Findings
from shards.stitching import Origins
from shards.tensors import Reader

FRUITLESS_RESTARTS_ALLOWED = 5
OVERFLOW = 1.01 * halving.FP16_MAX  # a masked score is the lowest fp16 value, give or take
PRESENCE_FILE = "present"


def run(job: Job, quiet: bool) -> Report:
    started, progress = time.monotonic(), Progress(quiet)
    if job.calibrated and not job.calibration:
        raise InputError(f"--method {job.method} needs data. Pass --calibration DATA, or use --method rtn.")
    if job.mixed and not job.calibration:
        raise InputError("Mixed precision needs data, to see where bits matter. Pass --calibration DATA.")
    if job.output.lower().endswith(".onnx"):
        raise InputError("OUTPUT is a folder, which gets model.onnx and its companions. Leave out the .onnx.")
    store, output = WorkStore.of(job.output, job.work), Output(open_folder(job.output))
    for folder in (output.folder, store.home):
        check_lasting(folder)
        folder.check_writable()
    folder, names = find_graphs(job.model)
    source = open_source(folder, names) if names else open_source(exported(folder, store, progress), [GRAPH_FILE])
    source = adapted(source, job)
    planner = Planner(job, source)
    if planner.halves and not job.calibration:
        raise InputError("--dtype fp16 needs data, to see what would overflow. Pass --calibration DATA.")
    samples = Samples([], [], "seeded random tokens")
    if planner.decoder:
        samples = choose_samples(job, source, planner.decoder, planner.vocabulary, planner.reads_rows)
    if job.calibrated or job.mixed:
        samples = samples.with_tuning(job)
    return _Run(job, source, planner, samples, store, output, progress, started).to_the_end()


@dataclass
class _Run:
    job: Job
    source: Source
    planner: Planner
    samples: Samples
    store: WorkStore
    output: Output
    progress: Progress
    started: float

    def __post_init__(self) -> None:
        self.naming = Naming(self.job, self.source, self.planner.is_half)
        self.stored = Checkpoints(self.store, self.job, self.source, self.samples, self.naming.companions())
        self.tuner = tuning.Tuner(self.job, self.source.whole)
        self.solved: dict[range, Solution] = {}

    def to_the_end(self) -> Report:
        if report := self.output.finished(self.stored.job_key):
            self.progress.say("Nothing to do: OUTPUT already holds this job's model")
            return report
        if failed := self.output.failure(self.stored.job_key):
            report, where = failed
            cause = report.validation and report.validation.failure
            raise GateError(f"Validation failed before: {cause}. To try the same job again, delete {where}.", report)
        self.output.check(self.source, self.naming)
        self.solved_before = self.stored.solutions.spans()
        with open_venue(self.job, self.progress) as venue:
            limit, most = estimate.memory_limits(self.job, venue.nodes)
            plan = self.planner.plan(self._load, limit, self.solved_before)
            estimate.check_memory(plan, most)
            self.naming.check_size(plan.output_bytes)
            estimate.check_disk(
                plan, venue.worker_count(plan), self.store.home, self.output.folder, self.stored.stored_bytes()
            )
            self._announce(plan)
            # A node sees the same store only if it finds a file that this run has just written.
            self.stored.staging.write(PRESENCE_FILE, [b"."])
            visible = [
                (self.source.folder, self.stored.glimpses),
                (self.stored.staging, {PRESENCE_FILE: self.stored.staging.glimpse(PRESENCE_FILE)}),
            ]
            try:
                with venue.pool(plan, visible) as pool:
                    report = self._persist(plan, Crew(pool, self.progress, most, Timeline(self.started)), limit)
            except Exception:
                # A run of the same job that ends first clears the store under this one.
                if not (report := self.output.finished(self.stored.job_key)):
                    raise
            finally:
                with suppress(JobError):
                    self.stored.staging.remove_all()
        self.stored.all_staging.remove_all()
        return report

    def _persist(self, plan: Plan, crew: Crew, limit: int) -> Report:
        """Attempt the job until it ends, looking at the store afresh after each setback that this can repair."""
        fruitless = 0
        while True:
            solved = self.stored.solutions.spans()
            if done := sum(part.span in solved for part in plan.parts):
                wanted = sum(part.shard.has_results for part in plan.parts)
                self.progress.say(f"Resuming: {done} of {wanted} shards are already solved")
            try:
                return self._attempt(plan, crew, limit)
            except OutOfMemoryError as error:
                task = error.task
                if not (isinstance(task, ShardTask) and len(task.span) > 1 and (task.solutions or task.statistics)):
                    raise InputError(
                        f"The work on {task.label} {error}, and cannot be cut smaller. It needs about "
                        f"{units.size(task.cost.memory)}. Use larger machines, fewer --workers or a shorter --seq-len."
                    ) from None
                self.progress.say(f"The work on {task.label} {error}; cutting shards of its size in two")
                limit = min(limit, PROCESS_BYTES + int(0.9 * (task.cost.memory - PROCESS_BYTES)))
            except RefusedError:
                # Some exports declare a batch dimension, and only work when it is 1.
                if not self.stored.stop_stacking():
                    raise
            except (OvertakenError, DamagedError, FileNotFoundError) as error:
                if report := self.output.finished(self.stored.job_key):
                    return report
                self.stored.check_source()
                fruitless = 0 if self.stored.solutions.spans() - solved else fruitless + 1
                if fruitless > FRUITLESS_RESTARTS_ALLOWED:
                    raise JobError(
                        f"Files keep vanishing from the work store or OUTPUT ({error}). Run again."
                    ) from None
                if isinstance(error, DamagedError):
                    self.stored.solutions.forget(error.args[0])
                self.progress.say(f"A checkpoint is gone or damaged ({error}); going on from what is stored")
                time.sleep(random.uniform(0, fruitless))
            self.stored.turn_to(None)
            plan = self._plan(limit)

    def _attempt(self, plan: Plan, crew: Crew, limit: int) -> Report:
        job, mix = self.job, None
        self._solve(plan, crew)
        if mixer := self.planner.mixer:
            widths = self._choose(mixer, plan, crew, limit)
            if job.schedule == "sequential":
                self.stored.turn_to(widths)
            plan, mix = self._plan(limit, widths), mixer.mix(widths)
            self._solve(plan, crew)
        tuned = self._tune(crew, limit) if job.tuned else None
        if self.planner.scheme:
            plan = self._plan(limit, measured=self._measured(tuned.returned if tuned else ()))
        stitched, kept = self._stitch(plan, self.stored.staging, crew)
        validation = None
        if mix and job.target_kl:
            total = gate.compare_with(self.stored.tuning, stitched, crew, "Tuning")
            mix.tuning_kl = total.mean_kl if math.isfinite(total.mean_kl) else None
            if not total.mean_kl <= job.target_kl:
                failure = (
                    f"no mix of widths meets --target-kl {job.target_kl:g}: the widest gives {total.mean_kl:.4g} on "
                    "the tuning rows. Raise it, or try --head-bits float and --accuracy-level 0"
                )
                validation = gate.figures(total, self.samples.tuning, "tuning rows", job.target_kl, failure)
        if tuned and (unmet := tuning.failure_of(tuned)):
            validation = gate.failed_tuning(job, self.samples.tried_on(job), self.stored.tuning, stitched, crew, unmet)
        if job.validate and validation is None:
            validation = gate.validate(job, self.samples, self.stored.reference, stitched, self.stored.solutions, crew)
        self.stored.check_source()
        companions = self.naming.companions(stitched.files)
        report = self._report(plan, dict(stitched.files), companions, validation)
        report.kept_in_fp32, report.mix, report.timeline = kept, mix, crew.timeline.shifts
        report.accuracy_tuning = tuned
        if not self.planner.halves:
            report.fp16_overflows = {name: peak for name, peak in self._peaks().items() if peak and peak > OVERFLOW}
        if validation and validation.failure:
            where = self.output.record_failure(report)
            raise GateError(f"Validation failed: {validation.failure}. No model was written; see {where}.", report)
        self.output.deliver(self.stored.staging, companions, report)
        return report

    def _plan(self, limit: int, widths: Widths | None = None, measured: Measured | None = None) -> Plan:
        return Planner(self.job, self.source, widths).plan(self._load, limit, self.stored.solutions.spans(), measured)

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

    def _solve(self, plan: Plan, crew: Crew) -> None:
        stored = self.stored
        if plan.parts[0].steps:
            Corrector(plan, self.source, stored.solutions, stored.calibration, stored.staging / "steps", crew).solve()
        solve_shards(plan, self.source, stored.solutions, stored.calibration, [stored.reference, stored.tuning], crew)
        stored.calibration.lane.folder.remove_all()
        self.solved = {part.span: stored.solutions.get(part.span) for part in plan.parts if part.shard.has_results}

    def _choose(self, mixer: Mixer, plan: Plan, crew: Crew, limit: int) -> Widths:
        stored, rows = self.stored, self.samples.tuning or self.samples.calibration
        losses = losses_of(plan, rows, self.source.folder, stored.solutions, stored.staging / "weighing", crew)

        def trial(widths: Widths) -> float:
            candidate = Planner(replace(self.job, schedule="parallel"), self.source, widths)
            stitched, _ = self._stitch(
                candidate.plan(self._load, limit, set(self.solved)), stored.staging / "trial", crew
            )
            kl = gate.compare_with(stored.tuning, stitched, crew, "Tuning").mean_kl
            stitched.folder.remove_all()
            self.progress.say(f"Trial: {mixer.mix(widths).mean_bits:.2f} bits give a KL of {kl:.4g}")
            return kl

        return mixer.choose(losses, trial)

    def _tune(self, crew: Crew, limit: int) -> Tuning:
        stored = self.stored

        def plan_with(floats: Collection[str]) -> Plan:
            return self._plan(limit, measured=self._measured(floats))

        def harms() -> dict[str, float]:
            scales = Scales(plan_with(()), self.source.folder, stored.solutions, stored.staging / "weighing", crew)
            return operators_by_harm(scales, self.samples.calibration, self._findings().ranges)

        def build(floats: Collection[str]) -> gate.Stitched:
            return self._stitch(plan_with(floats), stored.staging / "trial", crew)[0]

        return self.tuner.tune(build, harms, stored.tuning, crew)

    def _stitch(self, plan: Plan, folder: Folder, crew: Crew) -> tuple[gate.Stitched, list[str]]:
        """Also returns the values that had to stay fp32."""
        narrowed, kept = halving.halve(plan.quantized[0], self._peaks()) if self.planner.halves else (set(), [])
        files = stitch(plan, self._origins(), self.solved.values(), narrowed, self.naming, folder, crew)
        is_bf16 = self.planner.float_type == ir.DataType.BFLOAT16
        return gate.Stitched(self.job, plan, self.source, folder, files, self.naming.graphs, is_bf16), kept

    def _peaks(self) -> dict[str, float | None]:
        return {name: peak for solution in self.solved.values() for name, peak in solution.findings.peaks.items()}

    @cached_property
    def _load(self) -> Workload:
        calibration, held_out = self.samples.calibration, self.samples.gate
        return Workload(
            count_tokens(calibration), count_tokens(held_out), max(map(len, calibration + held_out), default=0)
        )

    def _announce(self, plan: Plan) -> None:
        sizes = f"{units.size(self.source.size)} to {units.size(plan.output_bytes)}"
        self.progress.say(f"Plan: {len(plan.parts)} shards, {sizes}, about {units.size(plan.worker_bytes)} a worker")
        if rows := len(self.samples.calibration):
            shortfall = f" (the data has no more; --samples is {self.job.samples})" * (rows < (self.job.samples or 0))
            amount = f"{self._load.calibration_tokens:,} tokens in {rows} rows"
            self.progress.say(
                f"Calibration: {f'{rows} samples' if are_tensors(self.samples.calibration) else amount}{shortfall}"
            )

    def _report(
        self,
        plan: Plan,
        files: dict[str, File],
        companions: dict[str, bytes],
        validation: Validation | None,
    ) -> Report:
        failed = validation is not None and not validation.passed
        return Report(
            shardquant=__version__,
            job_key=self.stored.job_key,
            status="failed" if failed else "passed" if validation else "unvalidated",
            settings=reporting.settings_of(self.job),
            source_bytes=self.source.size,
            output_bytes=sum(file.bytes for file in files.values()),
            seconds=round(time.monotonic() - self.started, 3),
            calibration=reporting.tokens_of(self.samples.calibration),
            tuning=reporting.tokens_of(self.samples.tuning),
            validation=validation,
            shards=reporting.shard_results(plan, self.solved, self.solved_before),
            float_weights=plan.float_weights,
            activations=reporting.activations_of(self.job, plan, self._findings()),
            files={} if failed else files | {name: described(content) for name, content in companions.items()},
        )
