"""One job from start to end: check the inputs, find workers, build until it succeeds, and deliver."""

import random
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from deploy.text import calibration_summary
from pipeline import preflight, units
from pipeline.building import Builder
from pipeline.choices import accuracy_tuning
from pipeline.data.embedding import embedded
from pipeline.display import copying_lines
from pipeline.errors import GateError, JobError
from pipeline.job import Job
from pipeline.models.finding import find_model
from pipeline.models.source import MADE_FILE
from pipeline.output import reporting
from pipeline.output.delivery import Output
from pipeline.placement import check_placement, open_placement
from pipeline.planning import estimate, work_store
from pipeline.planning.costs import PROCESS_BYTES
from pipeline.planning.plan import Plan, make_plan
from pipeline.progress import Progress
from pipeline.report import Report
from pipeline.schedules.job_store import JobStore
from pipeline.schedules.shard_tasks import can_be_cut_smaller
from pipeline.storage.store import WorkStore
from pipeline.workers.executor import Executor, OvertakenError, Timeline
from pipeline.workers.scheduler import OutOfMemoryError
from shards.errors import DamagedError, InputError, NotFiniteError, RefusedError

FRUITLESS_RESTARTS_ALLOWED = 5
PRESENCE_FILE = "present"


def quantize(job: Job, quiet: bool = False) -> Report:
    """Run `job`, or resume it, and publish it if it asks for that. Progress goes to standard error unless `quiet`.

    Raises `InputError` for an unusable model, data or setting, `GateError` if the result is too far from the
    original, and `JobError` if storage, workers or the Hub keep failing.
    """
    if job.publish is None:
        return _run(job, quiet)
    from pipeline.publishing import to_hub  # the Hub's client is slow to import

    to_hub.check_publishing(job)
    report = _run(job, quiet)
    to_hub.publish(job.output, job.publish, quiet=quiet)
    return report


def _run(job: Job, quiet: bool) -> Report:
    started, progress = time.monotonic(), Progress(quiet)
    check_placement(job)
    places = preflight.open_places(job)
    data = preflight.check_data(job, places)
    found = find_model(job.model)
    source = preflight.open_model(job, found, places, progress)
    inputs = preflight.read_inputs(job, found, source, data, places)
    if inputs.analysis.predicts_tokens and inputs.analysis.feeder.named("embeddings"):
        inputs = replace(inputs, samples=embedded(inputs.samples, inputs.source))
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
        self.source, self.samples, self.naming = self.inputs.source, self.inputs.samples, self.inputs.naming
        rare_forms = self.inputs.analysis.rare_forms
        self.job_store = JobStore(self.store, self.job, self.source, self.samples, self.naming, rare_forms)
        self.tuner = accuracy_tuning.Tuner(self.job, self.source)
        if built := self.source.built:
            source = replace(self.source, built=replace(built, home=self.job_store.staging))
            self.inputs = replace(self.inputs, source=source)

    def to_the_end(self) -> Report:
        if report := self.output.finished(self.job_store.job_key):
            self.progress.say("Nothing to do: OUTPUT already holds this job's model")
            return self._done(report)
        if failed := self.output.failure(self.job_store.job_key):
            report, where = failed
            cause = report.validation and report.validation.failure
            raise GateError(f"Validation failed before: {cause}. To try the same job again, delete {where}.", report)
        self.output.check(self.naming.coming(self.output.folder), may_fail=self.job.may_fail)
        self.solved_before = self.job_store.solutions.spans()
        with open_placement(self.job, self.progress) as placement:
            _, most = estimate.memory_limits(self.job, placement.nodes)
            plan = preflight.checked_plan(self.inputs, placement.nodes, self.solved_before)
            work_bytes = work_store.fullest(self.job, plan, placement.worker_count(plan))
            estimate.check_disk(plan, work_bytes, self.store.home, self.output.folder, self.job_store.stored_bytes())
            self._announce(plan)
            # A node sees the same store only if it finds a file that this run has just written.
            self.job_store.staging.write(PRESENCE_FILE, [b"."])
            visible = [
                (self.source.folder, self.job_store.quick_digests),
                (self.job_store.staging, {PRESENCE_FILE: self.job_store.staging.quick_digest(PRESENCE_FILE)}),
            ]
            try:
                with placement.pool(plan, visible) as pool:
                    report = self._persist(plan, Executor(pool, self.progress, most, Timeline(self.started)))
            except Exception:
                # A run of the same job that ends first clears the store under this one.
                if not (report := self.output.finished(self.job_store.job_key)):
                    raise
            finally:
                with suppress(JobError):
                    self.job_store.staging.remove_all()
        if not self.job.work:  # then no other OUTPUT shares the store, and what stopped jobs left is of no more use
            self.store.forget_rows()
        return self._done(report)

    def _done(self, report: Report) -> Report:
        self.output.tidy()
        self.job_store.forget_rows()
        self.job_store.all_staging.remove_all()
        return report

    def _persist(self, plan: Plan, executor: Executor) -> Report:
        """Attempt the job until it ends, looking at the store afresh after each setback that this can repair."""
        fruitless, stacked, limit = 0, self.samples.stackable, plan.shard_memory
        while True:
            solved = self.job_store.solutions.spans()
            if done := sum(part.span in solved for part in plan.parts):
                wanted = sum(part.shard.has_results for part in plan.parts)
                self.progress.say(f"Resuming: {done} of {wanted} shards are already solved")
            try:
                return self._attempt(plan, executor, stacked)
            except OutOfMemoryError as error:
                task = error.task
                if not can_be_cut_smaller(task):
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
                self.job_store.forget_rows()
            except (OvertakenError, DamagedError, FileNotFoundError) as error:
                if report := self.output.finished(self.job_store.job_key):
                    return report
                self.job_store.check_source()
                fruitless = 0 if self.job_store.solutions.spans() - solved else fruitless + 1
                if fruitless > FRUITLESS_RESTARTS_ALLOWED:
                    raise JobError(
                        f"Files keep vanishing from the work store or OUTPUT ({error}). Run again."
                    ) from None
                if isinstance(error, DamagedError):
                    self.job_store.forget_damaged(error.args[0])
                self.progress.say(f"A stored file is gone or damaged ({error}); going on from what is stored")
                time.sleep(random.uniform(0, fruitless))
            plan = make_plan(plan.analysis, plan.load, limit, self.job_store.solutions.spans())

    def _attempt(self, plan: Plan, executor: Executor, stacked: bool) -> Report:
        if self.source.built:
            self.job_store.staging.write(MADE_FILE, [self.source.built.made])
        builder = Builder(self.inputs, plan, self.job_store, self.tuner, executor, stacked)
        report = builder.build(self.solved_before, self.started)
        self.job_store.check_source()
        if report.validation and (failure := report.validation.failure):
            where = self.output.record_failure(report)
            self.job_store.forget_rows()
            raise GateError(f"Validation failed: {failure}. No model was written; see {where}.", report)
        staging = self.job_store.staging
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
