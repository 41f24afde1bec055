"""Quantize ONNX language models shard by shard: `quantize(Job(model=..., output=..., calibration=...))`."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipeline.errors import GateError, JobError
from pipeline.job import Job
from pipeline.report import Report
from pipeline.version import __version__
from shards.errors import InputError

if TYPE_CHECKING:
    from pipeline.evaluation.comparison import evaluate
    from pipeline.publishing.to_hub import publish
    from pipeline.publishing.to_zip import package
    from pipeline.quantization import quantize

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

# Each function is imported when it is first used, to keep `--help` quick.
IMPORTED_LATE = {
    "evaluate": "pipeline.evaluation.comparison",
    "package": "pipeline.publishing.to_zip",
    "publish": "pipeline.publishing.to_hub",
    "quantize": "pipeline.quantization",
}

# Both are read as their libraries are imported. `shards` does the same for ONNX Runtime.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"


def __getattr__(name: str) -> Any:
    if name not in IMPORTED_LATE:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module(IMPORTED_LATE[name]), name)
