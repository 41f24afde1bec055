"""Everything that is refused before the work, the cheapest checks first. `quantize` and `plan` both pass through it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.checkpoints.opening import open_checkpoint
from pipeline.data.embedding import with_embedding_graph
from pipeline.data.samples import Samples, choose_samples, count_tokens, row_length
from pipeline.job import Job
from pipeline.models.adapting import adapted
from pipeline.models.companions import with_attachments
from pipeline.models.finding import Found
from pipeline.models.origin import with_origin
from pipeline.models.source import GRAPH_FILE, Source, open_source, read_companions
from pipeline.output.delivery import REPORTS, Output
from pipeline.placement import check_lasting
from pipeline.planning import estimate
from pipeline.planning.analysis import Analysis, analyse, check_limits
from pipeline.planning.costs import Workload
from pipeline.planning.naming import Naming
from pipeline.planning.plan import Plan, make_plan
from pipeline.progress import Progress
from pipeline.storage.folders import Folder
from pipeline.storage.locations import open_folder
from pipeline.storage.store import WorkStore
from pipeline.workers.resources import Node
from shards.errors import InputError
from shards.inputs.feeder import Input
from shards.inputs.token_feeder import TokenFeeder


@dataclass(frozen=True)
class Places:
    output: Output
    store: WorkStore

    @property
    def folders(self) -> list[Folder]:
        return [self.output.folder, self.store.home]


@dataclass(frozen=True)
class Inputs:
    source: Source
    analysis: Analysis
    samples: Samples
    naming: Naming
    load: Workload


def open_places(job: Job) -> Places:
    if job.output.lower().endswith(".onnx"):
        raise InputError("OUTPUT is a folder, which gets model.onnx and its companions. Leave out the .onnx.")
    store, folder = WorkStore.of(job.output, job.work), open_folder(job.output)
    for place in (folder, store.home):
        check_lasting(place)
        place.check_writable()
    if store.root.contains(folder):
        raise InputError(f"OUTPUT is inside the work store, {store.root.label()}, which `clean` removes. Move either.")
    return Places(Output(folder), store)


def check_data(job: Job, places: Places | None) -> list[Folder]:
    """That it is there, and that the job will not write into it. Returns where it and its files are."""
    found = []
    for url in _data_urls(job):
        from pipeline.data.datafiles import READERS, find_files, would_read  # Arrow is slow to import

        folder, names = find_files(url, READERS)
        found += [open_folder(url), *(folder / name for name in names)]
        if places and would_read(url, places.output.folder / REPORTS[0]):
            raise InputError(
                f"OUTPUT is in the data, {open_folder(url).label()}, so the next run would read its files as rows. "
                "Choose another OUTPUT, or name the data's files."
            )
    return found


def _check_apart(found: Found, output: Output) -> None:
    if found.folder.address in (output.folder.address, (output.folder / "onnx").address):
        raise InputError(
            f"OUTPUT is the model's own folder, {output.folder.label()}. Choose another, so the original is kept."
        )


def open_model(
    job: Job, found: Found, places: Places | None, progress: Progress, weights_needed: bool = True
) -> Source:
    if places:
        _check_apart(found, places.output)
    if found.graphs:
        return open_source(found.folder, found.graphs, weights_needed)
    _check_before_building(job, found.folder, places)
    return open_checkpoint(found.folder, job, places.store if places else None, progress, weights_needed)


def _check_before_building(job: Job, checkpoint: Folder, places: Places | None) -> None:
    """What a checkpoint's configs already show. It is always a language model."""
    configs = Source(checkpoint, {}, {}, dict(read_companions(checkpoint, "config.json")))
    tokens = Input("input_ids", "tokens", np.dtype(np.int64))
    feeder = TokenFeeder((tokens,), "logits", configs.setting("max_position_embeddings"))
    check_limits(job, predicts_tokens=True)
    if job.calibrated or job.validate:
        row_length(job, feeder)
        for url in _data_urls(job):
            from pipeline.data.datafiles import read_records  # Arrow is slow to import
            from pipeline.data.records import Columns

            next(read_records(url, Columns(named=job.column)), None)
    if places and job.layout == "plain":
        places.output.check({GRAPH_FILE: None}, may_fail=False)


def read_inputs(job: Job, found: Found, source: Source, data: list[Folder], places: Places | None) -> Inputs:
    excluded = [*data, *(places.folders if places else ())]
    source = with_attachments(source, found.folder, found.is_loose, excluded)
    source = with_origin(adapted(source, job), found)
    source = with_embedding_graph(source, job)
    analysis = analyse(job, source)
    naming = Naming(job, source, analysis.is_fp16)
    samples = Samples()
    if analysis.runs_model:
        samples = choose_samples(job, source, analysis.feeder, analysis.inventory.vocabulary, analysis.reads_rows)
    if job.calibrated or job.mixed:
        samples = samples.with_tuning(job)
    return Inputs(source, analysis, samples, naming, _workload(job, samples))


def checked_plan(inputs: Inputs, nodes: Sequence[Node], solved: Collection[range] = ()) -> Plan:
    """Cut to fit the `nodes`, or refused if it cannot be."""
    usual, most = estimate.memory_limits(inputs.analysis.job, nodes)
    plan = make_plan(inputs.analysis, inputs.load, usual, solved)
    estimate.check_memory(plan, most)
    inputs.naming.check_size(plan.output_bytes)
    return plan


def _workload(job: Job, samples: Samples) -> Workload:
    rows = samples.calibration + samples.gate
    size = sum(row.nbytes if isinstance(row, np.ndarray) else row.dtype.itemsize for row in rows)
    return Workload(
        calibration_tokens=count_tokens(samples.calibration),
        gate_tokens=count_tokens(samples.gate),
        row_length=max(map(len, rows), default=0),
        tuning_tokens=count_tokens(samples.tuning or samples.calibration),
        tried_tokens=count_tokens(samples.tried_on(job)),
        holds_experts=job.mixed or job.tuned or job.schedule == "sequential",
        token_bytes=size // max(1, count_tokens(rows)),
    )


def _data_urls(job: Job) -> Iterable[str]:
    return [data for data in (job.calibration, job.validation) if isinstance(data, str)]
