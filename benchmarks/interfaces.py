"""Time each feature through the command line, Python and `ray job submit`, on disk and on a local S3 server."""

import os
import re
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pipeline
from benchmarks.measure import SHARDQUANT, measure
from benchmarks.record import record
from pipeline.storage import open_folder
from tests.hub import hub_server
from tests.services import ray_cluster, s3_server

# Each goes on from the one before it, on one OUTPUT.
JOBS: dict[str, dict[str, Any]] = {
    "gptq, not validated": {"validate": "false"},
    "stitching and validating that": {},
    "a job that has finished": {},
    "rtn, not validated": {"method": "rtn", "validate": "false"},
}
ORDER = ["--help", "plan", *JOBS, "evaluate", "publish"]
SUBMIT = [Path(sys.executable).with_name("ray"), "job", "submit", "--", "python", "-m", "pipeline"]


def _seconds(way: str, model: str, data: str, output: str) -> Iterator[tuple[str, float]]:
    program = SUBMIT if "ray" in way else SHARDQUANT
    if way == "Command line":
        yield "--help", measure([*program, "--help"]).seconds
    if "line" in way:
        yield "plan", measure([*program, "plan", model]).seconds
    for label, settings in JOBS.items():
        started = time.perf_counter()
        if way == "Python":
            pipeline.quantize(pipeline.Job(model, output, data, samples=16, **settings), quiet=True)
        else:
            flags = ["--no-validate" if name == "validate" else f"--{name}={value}" for name, value in settings.items()]
            measure([*program, "quantize", model, output, "--calibration", data, "--samples=16", *flags])
        yield label, time.perf_counter() - started
    if "line" in way:
        yield "evaluate", measure([*program, "evaluate", model, output, "--data", data, "--samples=8"]).seconds
        yield (
            "publish",
            measure([*program, "publish", output, f"me/m{uuid.uuid4().hex}", "--allow-unvalidated"]).seconds,
        )
    for folder in (output, f"{output}.work"):
        open_folder(folder).remove_all()


def run(model: Path, data: Path, only: str) -> None:
    rows: dict[str, dict[str, str]] = {}

    def time_way(way: str, *places: str) -> None:
        for label, seconds in _seconds(way, *places) if re.search(only, way) else ():
            rows.setdefault(label, {})[way] = f"{seconds:.1f}"
            record("interfaces", label, rows[label], ORDER)

    with (
        tempfile.TemporaryDirectory(dir=model.parent) as scratch,
        s3_server(Path(scratch)) as s3,
        hub_server(Path(scratch, "hub")) as hub,
    ):
        os.environ.update(s3.environment | hub.environment)
        url = s3.folder(model=model, data=data)
        on_disk, on_s3 = (str(model), str(data), f"{scratch}/out"), (f"{url}/model", f"{url}/data", f"{url}/out")
        time_way("Command line", *on_disk)
        time_way("Python", *on_disk)
        time_way("Command line, S3", *on_s3)
        with ray_cluster(Path(scratch), s3.environment) as cluster:
            cluster.add_node(num_cpus=2)
            os.environ.update(cluster.environment | {"RAY_ADDRESS": cluster.dashboard})
            time_way("`ray job submit`", *on_disk)
            time_way("`ray job submit`, S3", *on_s3)
