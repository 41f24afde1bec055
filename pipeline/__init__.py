"""Quantize ONNX language models shard by shard: `quantize(Job(model=..., output=..., calibration=...))`."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pipeline.errors import GateError, JobError
from pipeline.job import Job
from pipeline.report import Report
from pipeline.version import __version__
from shards.errors import InputError

if TYPE_CHECKING:
    from pipeline.evaluation.comparison import evaluate
    from pipeline.publishing.to_hub import Publication

__all__ = [
    "GateError",
    "InputError",
    "Job",
    "JobError",
    "Report",
    "__version__",
    "evaluate",
    "package",
    "publish",
    "quantize",
]

# Both are read as their libraries are imported. `shards` does the same for ONNX Runtime.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"


def __getattr__(name: str) -> Any:
    if name != "evaluate":
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    from pipeline.evaluation.comparison import evaluate

    return evaluate


def quantize(job: Job, quiet: bool = False) -> Report:
    """Run `job`, or resume it, and publish it if it asks for that. Progress goes to standard error unless `quiet`.

    Raises `InputError` for an unusable model, data or setting, `GateError` if the result is too far from the
    original, and `JobError` if storage, workers or the Hub keep failing.
    """
    # Imported late, here and below, to keep `--help` quick.
    from pipeline import quantization as stages

    if job.publish is not None:
        from pipeline.publishing import to_hub

        finish = to_hub.prepare(job, quiet)
    report = stages.run(job, quiet)
    if job.publish is not None:
        finish()
    return report


def publish(
    output: str | os.PathLike[str],
    repo_id: str,
    *,
    revision: str = "main",
    public: bool = False,
    base_model: str | None = None,
    license: str | None = None,
    allow_unvalidated: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
) -> "Publication":
    """Make the Hub repository `repo_id` hold the model in `output` and its card, in one commit or none.

    Raises `GateError` if the model failed validation, had none or has changed since, `InputError` for an unusable
    name or token, and `JobError` if storage or the Hub keep failing.
    """
    from pipeline.progress import Progress
    from pipeline.publishing import to_hub
    from pipeline.publishing.release import Release

    release = Release(os.fspath(output), allow_unvalidated)
    release.check_data()
    return to_hub.publish(release, repo_id, Progress(quiet), revision, public, dry_run, base_model, license)


def package(
    outputs: Iterable[str | os.PathLike[str]], archive: str | os.PathLike[str], *, allow_unvalidated: bool = False
) -> dict[str, Any]:
    """Zip the models in `outputs` into `archive`, and return the content of its ranking.json. Raises as `publish`."""
    from pipeline.publishing import to_zip

    return to_zip.package([os.fspath(output) for output in outputs], os.fspath(archive), allow_unvalidated)
