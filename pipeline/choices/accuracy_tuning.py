"""Return the most harmful operators to float, until a score is within the tolerated loss."""

import math
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

from pipeline.job import Job
from pipeline.models.source import GRAPH_FILE, ModelFiles, Source
from pipeline.output.stitch import Stitched
from pipeline.report import AccuracyTuning, Trial, finite
from pipeline.schedules.wave import LaneInput
from pipeline.storage.folders import LocalFolder
from pipeline.validation.comparison import compare_with
from pipeline.workers.executor import Executor
from shards import stitching
from shards.errors import InputError
from shards.tensors import Reader

TOLERANCE = 1e-9  # 99 of 100 is within 1%, whatever floating point says


def metric_of(job: Job, model: ModelFiles) -> float:
    """The user's score for a model. It gets the graph's path or, for an encoder and its decoder, their folder's."""
    assert job.metric is not None
    with model.graphs_on_disk() as graphs:
        score = job.metric(str(graphs[0] if len(graphs) == 1 else graphs[0].parent))
    try:
        return float(score)
    except TypeError, ValueError:
        raise InputError(f"The metric returned a {type(score).__name__}. Return a number; higher is better.") from None


def _float_metric(job: Job, source: Source) -> float:
    """A metric takes a file. So for it alone, a checkpoint is written out in float, until it has been scored."""
    if not source.built:
        return metric_of(job, source.saved)
    with tempfile.TemporaryDirectory(prefix="shardquant-") as directory:
        folder, (model,) = LocalFolder(Path(directory)), source.load()
        origins = stitching.Origins(Reader(source.weights), Reader(source.weights))
        data_files = list(zip(["model.onnx.data"], stitching.lay_out(model, {}, (), origins, sys.maxsize), strict=True))
        for name, pieces in data_files:
            folder.write(name, stitching.file_content(pieces, origins))
        for name, content in (source.companions | {GRAPH_FILE: stitching.graph_content(model, data_files)}).items():
            folder.write(name, [content])
        return metric_of(job, ModelFiles(folder, [], [GRAPH_FILE]))


class Tuner:
    def __init__(self, job: Job, source: Source) -> None:
        """A metric that cannot score the float model is refused before any work."""
        self._job = job
        self._float_score = _float_metric(job, source) if job.metric else 0.0
        if not math.isfinite(self._float_score):
            raise InputError(f"The metric gives the float model {self._float_score}. It must give a finite number.")

    def tune(
        self,
        build: Callable[[list[str]], Stitched],
        harms_of: Callable[[], Mapping[str, float]],
        rows: LaneInput,
        executor: Executor,
    ) -> AccuracyTuning:
        """`build` stitches a model with some operators in float. `harms_of` ranks them, the worst first."""
        job, ranked, trials = self._job, cache(harms_of), dict[int, Trial]()

        def is_enough(count: int) -> bool:
            stitched = build(list(ranked())[:count] if count else [])
            score = self._score(stitched, rows, executor)
            loss = (self._float_score - score) / (abs(self._float_score) or 1)
            trials[count] = Trial(
                number=len(trials) + 1,
                float_operators=count,
                score=finite(score),
                loss=finite(loss),
                bytes=stitched.size,
                met=math.isfinite(loss) and loss <= job.max_loss + TOLERANCE,
            )
            executor.progress.say(
                f"Trial {len(trials)}: {count} operators in float give {score:.4g}, a loss of {loss:.2%}"
            )
            return trials[count].met

        if not is_enough(0) and job.max_trials > 1:
            fewest(len(ranked()) - 1, job.max_trials - 1, is_enough)  # for the trials that it leaves behind
        by_merit = sorted(trials.values(), key=_merit)
        count = by_merit[0].float_operators
        return AccuracyTuning(
            measure="metric" if job.metric else "accuracy",
            float_score=self._float_score,
            max_loss=job.max_loss,
            returned=dict(list(ranked().items())[:count]) if count else {},
            trials=by_merit,
        )

    def _score(self, stitched: Stitched, rows: LaneInput, executor: Executor) -> float:
        if self._job.metric:
            return metric_of(self._job, stitched.saved)
        found = compare_with(rows, stitched, executor, "Tuning")
        if not found.labels:
            raise InputError(f"No sample has a label of 0 or more in {self._job.labels!r}. Check --labels.")
        self._float_score = found.reference_accuracy
        return float(found.accuracy)


def fewest(most: int, trials: int, is_enough: Callable[[int], bool]) -> int | None:
    """The smallest count up to `most` that `trials` can show to be enough, if 0 is not.

    Harm is usually in a few operators, so counts grow from 1, fast enough to reach `most`; then the gap is halved.
    """
    low, high = 0, None
    for left in range(trials, 0, -1):
        if high is not None:
            count = (low + high) // 2
        elif low == 0:
            count = min(most, 1) if left > 1 else most
        else:
            count = min(most, math.ceil(low * max(2, (most / low) ** (1 / left))))
        if count <= low:
            break
        low, high = (low, count) if is_enough(count) else (count, high)
    return high


def failure_of(tuning: AccuracyTuning) -> str | None:
    if (best := tuning.trials[0]).met:
        return None
    loss = "is not finite" if best.loss is None else f"loses {best.loss:.2%}"
    return (
        f"no trial of {len(tuning.trials)} keeps the {tuning.measure} within {tuning.max_loss:.2%} of the float "
        f"model's: the best, with {best.float_operators} operators in float, {loss}. Raise --max-loss or --max-trials, "
        "or try another method"
    )


def _merit(trial: Trial) -> tuple[bool, float, int]:
    """Those that meet the target come first, the most quantized leading; then the others, the closest leading."""
    if trial.met:
        return False, 0, trial.float_operators
    return True, math.inf if trial.loss is None else trial.loss, trial.float_operators
