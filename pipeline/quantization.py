"""One job from start to end: check the inputs, find workers, build until it succeeds, and deliver."""

import random
import time
from contextlib import suppress
from dataclasses import dataclass

from deploy.text import calibration_summary
from pipeline import preflight, units
from pipeline.building import Builder
from pipeline.choices import accuracy_tuning
from pipeline.data.embedding import embedded
from pipeline.display import copying_lines
from pipeline.errors import GateError, JobError
from pipeline.job import Job
from pipeline.models.export import open_checkpoint
from pipeline.models.finding import find_model
from pipeline.models.source import open_source
from pipeline.output import reporting
from pipeline.output.delivery import Output
from pipeline.placement import check_placement, open_placement
from pipeline.planning import estimate, work_store
from pipeline.planning.costs import PROCESS_BYTES
from pipeline.planning.plan import Plan, Planner
from pipeline.progress import Progress
from pipeline.report import Report
from pipeline.schedules.checkpoints import Checkpoints
from pipeline.schedules.shard_task import ShardTask
from pipeline.storage.store import WorkStore
from pipeline.workers.executor import Executor, OvertakenError, Timeline
from pipeline.workers.scheduler import OutOfMemoryError
from shards.errors import DamagedError, InputError, NotFiniteError, RefusedError

FRUITLESS_RESTARTS_ALLOWED = 5
PRESENCE_FILE = "present"


def run(job: Job, quiet: bool) -> Report:
    started, progress = time.monotonic(), Progress(quiet)
    check_placement(job)
    places = preflight.open_places(job)
    data = preflight.check_data(job, places)
    found = find_model(job.model)
    preflight.check_apart(found, places.output)
    if found.graphs:
        source = open_source(found.folder, found.graphs)
    else:
        preflight.check_before_converting(job, found.folder, places.output)
        source = open_checkpoint(found.folder, places.store, progress)
    inputs = preflight.read_inputs(job, found, source, data, places)
    return _Run(job, inputs, places.store, places.output, progress, started).to_the_end()


@dataclass
class _Run:
    job: Job
    inputs: preflight.Inputs
    store: WorkStore
    output: Output
    progress: Progress
    started: float

    def __post_init__(self) -> None:
        inputs = self.inputs
        self.source, self.planner, self.samples = inputs.source, inputs.planner, inputs.samples
        if self.planner.decoder and self.planner.predicts and self.planner.decoder.named("embeddings"):
            self.samples = embedded(self.samples, self.source)
        self.naming, self._load = inputs.naming, inputs.load
        self.stored = Checkpoints(self.store, self.job, self.source, self.samples, self.naming, self.planner.rare_forms)
        self.tuner = accuracy_tuning.Tuner(self.job, self.source.whole)

    def to_the_end(self) -> Report:
        if report := self.output.finished(self.stored.job_key):
            self.progress.say("Nothing to do: OUTPUT already holds this job's model")
            return self._done(report)
        if failed := self.output.failure(self.stored.job_key):
            report, where = failed
            cause = report.validation and report.validation.failure
            raise GateError(f"Validation failed before: {cause}. To try the same job again, delete {where}.", report)
        self.output.check(self.naming.coming(self.output.folder), may_fail=self.job.may_fail)
        self.solved_before = self.stored.solutions.spans()
        with open_placement(self.job, self.progress) as placement:
            limit, most = estimate.memory_limits(self.job, placement.nodes)
            plan = self.planner.plan(self._load, limit, self.solved_before)
            estimate.check_memory(plan, most)
            self.naming.check_size(plan.output_bytes)
            work_bytes = work_store.fullest(self.job, plan, placement.worker_count(plan))
            estimate.check_disk(plan, work_bytes, self.store.home, self.output.folder, self.stored.stored_bytes())
            self._announce(plan)
            # A node sees the same store only if it finds a file that this run has just written.
            self.stored.staging.write(PRESENCE_FILE, [b"."])
            visible = [
                (self.source.folder, self.stored.quick_digests),
                (self.stored.staging, {PRESENCE_FILE: self.stored.staging.quick_digest(PRESENCE_FILE)}),
            ]
            try:
                with placement.pool(plan, visible) as pool:
                    report = self._persist(plan, Executor(pool, self.progress, most, Timeline(self.started)), limit)
            except Exception:
                # A run of the same job that ends first clears the store under this one.
                if not (report := self.output.finished(self.stored.job_key)):
                    raise
            finally:
                with suppress(JobError):
                    self.stored.staging.remove_all()
        if not self.job.work:  # then no other OUTPUT shares the store, and what stopped jobs left is of no more use
            self.store.forget_rows()
        return self._done(report)

    def _done(self, report: Report) -> Report:
        self.output.tidy()
        self.stored.forget_rows()
        self.stored.all_staging.remove_all()
        return report

    def _persist(self, plan: Plan, executor: Executor, limit: int) -> Report:
        """Attempt the job until it ends, looking at the store afresh after each setback that this can repair."""
        fruitless, stacked = 0, self.samples.stackable
        while True:
            solved = self.stored.solutions.spans()
            if done := sum(part.span in solved for part in plan.parts):
                wanted = sum(part.shard.has_results for part in plan.parts)
                self.progress.say(f"Resuming: {done} of {wanted} shards are already solved")
            try:
                return self._attempt(plan, executor, limit, stacked)
            except OutOfMemoryError as error:
                task = error.task
                if not (isinstance(task, ShardTask) and len(task.span) > 1 and (task.solutions or task.statistics)):
                    raise InputError(
                        f"The work on {task.label} {error}, and cannot be cut smaller. It needs about "
                        f"{units.size(task.cost.memory)}. Use larger machines, fewer --workers or a shorter --seq-len."
                    ) from None
                self.progress.say(f"The work on {task.label} {error}; cutting shards of its size in two")
                limit = min(limit, PROCESS_BYTES + int(0.9 * (task.cost.memory - PROCESS_BYTES)))
            except NotFiniteError as error:
                if weight := self.source.first_not_finite():
                    cause = f"The weight {weight!r} holds NaN or infinite values, and so calibration {error}"
                    raise InputError(f"{cause}. Export the model again.") from None
                raise InputError(f"Calibration {error}. Remove that sample, or check the model.") from None
            except RefusedError:
                # Some exports declare a batch dimension, and only work when it is 1.
                if not stacked:
                    raise
                stacked = False
                self.stored.forget_rows()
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
                    self.stored.forget_damaged(error.args[0])
                self.progress.say(f"A checkpoint is gone or damaged ({error}); going on from what is stored")
                time.sleep(random.uniform(0, fruitless))
            plan = Planner(self.job, self.source).plan(self._load, limit, self.stored.solutions.spans())

    def _attempt(self, plan: Plan, executor: Executor, limit: int, stacked: bool) -> Report:
        builder = Builder(
            job=self.job,
            source=self.source,
            planner=self.planner,
            samples=self.samples,
            naming=self.naming,
            stored=self.stored,
            tuner=self.tuner,
            load=self._load,
            shard_memory=limit,
            stacked=stacked,
            executor=executor,
        )
        report = builder.build(plan, self.solved_before, self.started)
        self.stored.check_source()
        if report.validation and (failure := report.validation.failure):
            where = self.output.record_failure(report)
            self.stored.forget_rows()
            raise GateError(f"Validation failed: {failure}. No model was written; see {where}.", report)
        staging = self.stored.staging
        for name, content in self.naming.companions(report.files).items():
            report.files.update([staging.write(name, [content])])
        for name, attachment in self.naming.attachments.items():
            report.files.update([staging.write(name, attachment.folder.chunks(attachment.name))])
        self.output.deliver(staging, report)
        return report

    def _announce(self, plan: Plan) -> None:
        sizes = f"{units.size(self.source.size)} to {units.size(plan.output_bytes)}"
        self.progress.say(f"Plan: {len(plan.parts)} shards, {sizes}, about {units.size(plan.worker_bytes)} a worker")
        if used := reporting.tokens_of(self.samples.calibration, self.samples.sources):
            is_short = used.rows < (self.job.samples or 0)
            shortfall = f" (there is no more; --samples is {self.job.samples})" if is_short else ""
            self.progress.say(f"Calibration: {calibration_summary(used.model_dump())}{shortfall}")
        elif self.job.calibration and not self.job.validate:
            self.progress.say(f"Calibration: none, since --method {self.job.method} needs no data")
        for line in copying_lines([*self.source.companions, *self.naming.attachments], self.source.left_behind):
            self.progress.say(line)
