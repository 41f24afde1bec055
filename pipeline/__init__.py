"""Quantize ONNX language models shard by shard: `quantize(Job(model=..., output=..., calibration=...))`."""

import os

from pipeline.errors import GateError, JobError
from pipeline.report import Report
from pipeline.settings import Job
from pipeline.version import __version__
from shards.errors import InputError

__all__ = ["GateError", "InputError", "Job", "JobError", "Report", "__version__", "quantize"]

# Both are read as their libraries are imported. `shards` does the same for ONNX Runtime.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"


def quantize(job: Job, quiet: bool = False) -> Report:
    """Run `job`, or resume it. Progress goes to standard error unless `quiet`.

    Raises `InputError` for an unusable model, data or setting, `GateError` if the result is too far from the
    original, and `JobError` if storage or workers keep failing.
    """
    from pipeline import job as stages  # imported late to keep `--help` quick

    return stages.run(job, quiet)
