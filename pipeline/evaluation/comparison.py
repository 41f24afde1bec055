"""Compare ONNX decoders, from any tool, with their float original. One model is in memory at a time."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from algorithms.compute.device import Device
from algorithms.metrics.divergence import Divergence
from pipeline.checkpoints.opening import open_checkpoint
from pipeline.data.samples import Rows, count_tokens, cut_into_rows, row_length, take_tokens
from pipeline.data.tokens import Tokenization
from pipeline.evaluation import measurements
from pipeline.evaluation.exam import Exam, set_exam
from pipeline.evaluation.measurements import Profile
from pipeline.evaluation.ranking import Evaluation, Score, ranked
from pipeline.isolation import isolated
from pipeline.job import GATE_TOKENS, Job
from pipeline.models.feeders import token_feeder_of
from pipeline.models.finding import find_model
from pipeline.models.source import Source, open_source
from pipeline.progress import Progress
from pipeline.redaction import redacted
from pipeline.report import finite
from pipeline.validation.whole_tasks import ChainedModel, whole_source
from pipeline.version import __version__
from pipeline.workers import machine
from shards import views
from shards.errors import InputError
from shards.inference.whole_model import WholeModel
from shards.inputs.detect import main_output
from shards.inputs.token_feeder import TokenFeeder, token_ids

SAVED_LOGITS_BYTES = 2**32  # the float model's wait on disk; with more data, the models take several turns
Run = Callable[..., list[Any]]  # a measurement, on a model that is loaded
Location = str | os.PathLike[str]


@dataclass(frozen=True)
class ComparedModel:
    name: str
    source: Source
    feeder: TokenFeeder
    vocabulary: int | None  # if the graph declares it


def evaluate(
    original: Location,
    quantized: Location | Sequence[Location],
    data: Location | None = None,
    *,
    samples: int | None = None,
    seq_len: int | None = None,
    column: str | None = None,
    questions: Location | None = None,
    shots: int | None = None,
    per_subject: int | None = None,
    accuracy_level: int = 0,
    threads: int | None = None,
    quiet: bool = False,
) -> Evaluation:
    """Rank `quantized` by closeness to `original` on the text in `data`, the multiple-choice `questions`, or both.

    The arguments are the flags of `shardquant evaluate`. Raises `InputError` for an unusable model, data or setting,
    and `JobError` if storage fails or a model's process dies.
    """
    urls = [original, *([quantized] if isinstance(quantized, str | os.PathLike) else quantized)]
    if len(urls) < 2 or not (data or questions):
        raise InputError("Pass the float model, at least one other, and --data DATA, --questions FILE or both.")
    if not questions and (shots is not None or per_subject is not None):
        raise InputError("--shots and --per-subject are for multiple choice. Pass --questions FILE.")
    # `Job` checks the settings that the two commands share.
    given: dict[str, Any] = {"column": column, "samples": samples, "seq_len": seq_len, "threads": threads}
    given["accuracy_level"] = accuracy_level
    job = Job(os.fspath(original), "unused", os.fspath(data) if data else None, **given)
    models = [_enter(urls[0], None)]
    models += [_enter(url, models[0].source) for url in urls[1:]]
    vocabulary = _one_vocabulary(models, [model.vocabulary for model in models])
    feeder = _strictest(models)
    tokenization = Tokenization(models[0].source, feeder, vocabulary, job.column)
    rows = _rows(job, os.fspath(data), tokenization, feeder) if data else []
    exam = set_exam(os.fspath(questions), shots, per_subject, tokenization, feeder) if questions else None

    device = Device(job.threads or machine.cores())
    with ExitStack() as downloads:
        bench = _Bench(models, Progress(quiet), downloads, device, job.qdq_level)
        first, *others = bench.scores(rows, exam)
    return Evaluation(
        shardquant=__version__,
        onnxruntime=onnxruntime.__version__,
        processor=machine.processor(),
        threads=device.threads,
        rows=len(rows),
        tokens=count_tokens(rows),
        shots=exam.shots if exam else None,
        shortened_prompts=exam.shortened if exam else 0,
        original=first,
        ranking=ranked(others, by_kl=bool(rows)),
    )


def _enter(url: Location, original: Source | None) -> ComparedModel:
    name = redacted(os.fspath(url))
    folder, graphs, _ = find_model(os.fspath(url))
    if graphs:
        source = open_source(folder, graphs)
    else:  # for the CPU, and taking token ids
        job = Job(os.fspath(url), "unused", layout="transformers.js")  # that layout's decoder takes tokens
        source = open_checkpoint(folder, job, None, Progress(quiet=True))
    if original:  # other tools often write the graph alone, and the configs say how to feed it
        source = replace(source, companions=original.companions | source.companions)
    view = views.flat_view(source.load())
    with _naming(name):
        feeder = token_feeder_of(view, source)
    shape = main_output(view.graph).shape
    width = shape[-1] if shape else None
    return ComparedModel(name, source, feeder, width if isinstance(width, int) else None)


def _one_vocabulary(models: Sequence[ComparedModel], sizes: Sequence[int | None]) -> int | None:
    for model, size in zip(models, sizes, strict=True):
        if sizes[0] and size and size != sizes[0]:
            raise InputError(
                f"{model.name} predicts {size:,} tokens, and {models[0].name} {sizes[0]:,}. "
                "Pass models that were made from the first."
            )
    return sizes[0]


def _strictest(models: Sequence[ComparedModel]) -> TokenFeeder:
    """The float model's inputs, with the limits of all."""
    feeders = [model.feeder for model in models]
    fixed = {feeder.fixed_length for feeder in feeders if feeder.fixed_length}
    if len(fixed) > 1:
        raise InputError(
            f"The models only take rows of fixed lengths, which differ: {sorted(fixed)}. Export them alike."
        )
    if len({len(model.source.graphs) for model in models}) > 1:
        raise InputError(
            "Some of the models have an encoder, and some do not. Pass models that were made from the first."
        )
    context = min((feeder.context_length for feeder in feeders if feeder.context_length), default=None)
    return replace(feeders[0], fixed_length=min(fixed, default=None), context_length=context)


def _rows(job: Job, url: str, tokenization: Tokenization, feeder: TokenFeeder) -> Rows:
    rows = cut_into_rows(tokenization, url, feeder, row_length(job, feeder))
    return list(islice(rows, job.samples)) if job.samples else take_tokens(rows, GATE_TOKENS)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name} cannot be evaluated. {error.problem}") from None


class _Bench:
    """Measures the models, of which the first is the float one."""

    def __init__(
        self, models: Sequence[ComparedModel], progress: Progress, downloads: ExitStack, device: Device, qdq_level: int
    ) -> None:
        self._models = models
        self._progress = progress
        self._threads = device.threads
        self._loaders: list[Callable[[], WholeModel]] = []
        for model in models:
            whole = whole_source(model.source, model.feeder, qdq_level)
            if isinstance(whole, ChainedModel):
                self._loaders.append(partial(whole.load, device))
            else:
                graphs = downloads.enter_context(whole.files.graphs_on_disk())
                self._loaders.append(partial(WholeModel.load, graphs, model.feeder, device, qdq_level))

    def scores(self, rows: Rows, exam: Exam | None) -> list[Score]:
        everyone = range(len(self._models))
        texts = [*rows, *(prompt.context for prompts in (exam.prompts if exam else ()) for prompt in prompts)]
        profiles, totals = self._compare(rows, max(texts, key=len))
        scores = list(map(_score, self._models, profiles, strict=True))
        if rows:
            scores[0].perplexity = finite(totals[0].reference_perplexity)
            for score, total in zip(scores[1:], totals, strict=True):
                score.kl, score.kl_standard_error = finite(total.mean_kl), finite(total.kl_standard_error)
                score.kl_p99, score.perplexity = finite(total.kl_p99), finite(total.perplexity)
                score.top1_agreement = total.top1_agreement
        if exam:
            answers = []
            with self._progress.stage("Answering", [1] * len(everyone) * sum(map(len, exam.prompts))) as advance:
                for index in everyone:
                    with self._loaded(index, advance) as run:
                        answers.append(run(measurements.answer, exam.prompts))
            for score, given in zip(scores, answers, strict=True):
                score.choices, score.subjects = exam.mark(given, answers[0])
        return scores

    def _compare(self, rows: Rows, timed_on: np.ndarray) -> tuple[list[Profile], list[Divergence]]:
        """Each model is timed when it is first loaded. So one that cannot run is found in the first turn."""
        profiles, totals = list[Profile](), [Divergence() for _ in self._models[1:]]
        with self._progress.stage("Comparing", [1] * len(self._models) * (1 + len(rows))) as advance:

            @contextmanager
            def timed(index: int) -> Iterator[Run]:
                with self._loaded(index, advance) as run:
                    if index == len(profiles):
                        profiles.extend(run(measurements.profile, timed_on))
                    _one_vocabulary(self._models[: len(profiles)], [profile.vocabulary for profile in profiles])
                    yield run

            while rows or not profiles:
                with tempfile.TemporaryDirectory(prefix="shardquant-") as folder:
                    with timed(0) as run:
                        turn, rows = _next_turn(rows, profiles[0].vocabulary)
                        run(measurements.save_logits, turn, Path(folder))
                    for index, total in enumerate(totals):
                        with timed(index + 1) as run:
                            parts = run(measurements.compare_logits, turn, Path(folder), self._threads)
                        totals[index] = sum(parts, total)
        return profiles, totals

    @contextmanager
    def _loaded(self, index: int, advance: Callable[[int], None]) -> Iterator[Run]:
        """Each item that a measurement yields is a step of progress."""
        name = self._models[index].name
        with isolated(self._loaders[index], name) as ask:

            def run(measurement: Callable[..., Iterator[Any]], *arguments: Any) -> list[Any]:
                results = []
                with _naming(name):
                    for result in ask(measurement, *arguments):
                        results.append(result)
                        advance(0)
                return results

            yield run


def _next_turn(rows: Rows, vocabulary: int) -> tuple[Rows, Rows]:
    """As many rows as there is room to save the logits of, and the rest."""
    if (highest := max((token_ids(row).max() for row in rows), default=0)) >= vocabulary:
        raise InputError(f"The data has the token id {highest}, outside the vocabulary of {vocabulary}.")
    count = max(1, SAVED_LOGITS_BYTES // (np.float32().nbytes * vocabulary * max(map(len, rows), default=1)))
    return rows[:count], rows[count:]


def _score(model: ComparedModel, profile: Profile) -> Score:
    return Score(
        model=model.name,
        bytes=sum(model.source.folder.size(name) or 0 for name in model.source.files),
        peak_memory_bytes=profile.peak_memory,
        prompt_tokens_per_second=profile.prompt_speed,
        decode_tokens_per_second=profile.decode_speed,
        decode_kl=finite(profile.steps.mean_kl),
    )
