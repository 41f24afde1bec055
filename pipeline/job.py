"""One job from start to end: check, plan, solve, stitch, validate, deliver."""

import random
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from pipeline import estimate, gate, units
from pipeline.checkpoints import OUTPUT_SETTINGS, Checkpoints, settings_of
from pipeline.costs import PROCESS_BYTES, Workload
from pipeline.delivery import Output, described
from pipeline.errors import GateError, JobError
from pipeline.export import exported
from pipeline.finding import find_graphs
from pipeline.naming import Naming
from pipeline.plan import Plan, Planner
from pipeline.progress import Progress
from pipeline.report import File, Report, ShardResult, Tokens, Validation
from pipeline.samples import Samples, choose_samples, count_tokens
from pipeline.scheduler import OutOfMemoryError
from pipeline.settings import Job
from pipeline.shard_task import ShardTask
from pipeline.source import GRAPH_FILE, Source, open_source
from pipeline.stage import Crew, OvertakenError
from pipeline.stitch import stitch
from pipeline.storage import open_folder
from pipeline.store import Solution, WorkStore
from pipeline.venue import check_lasting, open_venue
from pipeline.version import __version__
from pipeline.wave import solve_shards
from shards import halving
from shards.errors import DamagedError, InputError, RefusedError
from shards.stitching import Origins
from shards.tensors import Reader

FRUITLESS_RESTARTS_ALLOWED = 5
OVERFLOW = 1.01 * halving.FP16_MAX  # a masked score is the lowest fp16 value, give or take
PRESENCE_FILE = "present"


def run(job: Job, quiet: bool) -> Report:
    started, progress = time.monotonic(), Progress(quiet)
    if job.calibrated and not job.calibration:
        raise InputError(f"--method {job.method} needs data. Pass --calibration DATA, or use --method rtn.")
    if job.output.lower().endswith(".onnx"):
        raise InputError("OUTPUT is a folder, which gets model.onnx and its companions. Leave out the .onnx.")
    store, output = WorkStore.of(job.output, job.work), Output(open_folder(job.output))
    for folder in (output.folder, store.home):
        check_lasting(folder)
        folder.check_writable()
    folder, names = find_graphs(job.model)
    source = open_source(folder, names) if names else open_source(exported(folder, store, progress), [GRAPH_FILE])
    planner = Planner(job, source)
    if planner.halves and not job.calibration:
        raise InputError("--dtype fp16 needs data, to see what would overflow. Pass --calibration DATA.")
    samples = Samples([], [], "seeded random tokens")
    if planner.decoder:
        samples = choose_samples(job, source, planner.decoder, planner.vocabulary, planner.reads_rows)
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

    def to_the_end(self) -> Report:
        if report := self.output.finished(self.stored.job_key):
            self.progress.say("Nothing to do: OUTPUT already holds this job's model")
            return report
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
                    report = self._persist(plan, Crew(pool, self.progress, most), limit)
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
            try:
                return self._attempt(plan, crew)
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
            plan = Planner(self.job, self.source).plan(self._load, limit, self.stored.solutions.spans())

    def _attempt(self, plan: Plan, crew: Crew) -> Report:
        solve_shards(plan, self.source, self.stored.solutions, self.stored.calibration, self.stored.reference, crew)
        self.stored.calibration.lane.folder.remove_all()
        solved = {part.span: self.stored.solutions.get(part.span) for part in plan.parts if part.shard.has_results}
        peaks = {name: peak for solution in solved.values() for name, peak in solution.peaks.items()}
        narrowed, kept = halving.halve(plan.quantized[0], peaks) if self.planner.halves else (set(), [])
        origins = Origins(Reader(self.source.folder), Reader(self.stored.solutions))
        files = stitch(plan, origins, solved.values(), narrowed, self.naming, self.stored.staging, crew)
        validation = None
        if self.job.validate:
            stitched = gate.Stitched(
                self.stored.staging, list(files), self.naming.graphs, self.planner.float_type == ir.DataType.BFLOAT16
            )
            validation = gate.validate(
                self.job, plan, self.samples, self.source, self.stored.reference.lane, stitched, crew
            )
        self.stored.check_source()
        companions = self.naming.companions(files)
        report = self._report(plan, solved, files, companions, validation)
        report.kept_in_fp32 = kept
        if not self.planner.halves:
            report.fp16_overflows = {name: peak for name, peak in peaks.items() if peak and peak > OVERFLOW}
        if validation and validation.failure:
            where = self.output.record_failure(report)
            raise GateError(f"Validation failed: {validation.failure}. No model was written; see {where}.", report)
        self.output.deliver(self.stored.staging, companions, report)
        return report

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
            self.progress.say(f"Calibration: {self._load.calibration_tokens:,} tokens in {rows} rows{shortfall}")

    def _report(
        self,
        plan: Plan,
        solved: dict[range, Solution],
        files: dict[str, File],
        companions: dict[str, bytes],
        validation: Validation | None,
    ) -> Report:
        failed = validation is not None and not validation.passed
        shards = [
            ShardResult(
                weights=[weight.name for weight in part.shard.weights],
                tokens=solution.tokens,
                rounded=solution.rounded,
                seconds=round(solution.seconds, 3),
                resumed=part.span in self.solved_before,
            )
            for part in plan.parts
            if part.shard.weights and (solution := solved[part.span])
        ]
        rows = self.samples.calibration
        return Report(
            shardquant=__version__,
            job_key=self.stored.job_key,
            status="failed" if failed else "passed" if validation else "unvalidated",
            settings=settings_of(self.job, (*OUTPUT_SETTINGS, "samples", "seq_len", "shuffle")),
            source_bytes=self.source.size,
            output_bytes=sum(file.bytes for file in files.values()),
            seconds=round(time.monotonic() - self.started, 3),
            calibration=Tokens(rows=len(rows), tokens=count_tokens(rows)) if rows else None,
            validation=validation,
            shards=shards,
            float_weights=plan.float_weights,
            files={} if failed else files | {name: described(content) for name, content in companions.items()},
        )
