"""Time each feature through the command line, Python and `ray job submit`, on disk and on a local S3 server."""

import argparse
import os
import re
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from algorithms.methods.registry import METHODS
from benchmarks.measure import SHARDQUANT, measure
from benchmarks.record import record
from pipeline.storage.locations import open_folder
from tests.support.hub import hub_server
from tests.support.services import ray_cluster, s3_server

Command = list[object]
Way = Callable[..., Command | None]
TOOLS = Path(sys.executable).parent
WEIGHTS_ALONE = {"head_bits": "float", "accuracy_level": 0}
RTN = WEIGHTS_ALONE | {"method": "rtn"}
JOBS: dict[str, dict[str, dict[str, Any]]] = {
    "small": {
        "gptq, sequential": WEIGHTS_ALONE | {"schedule": "sequential"},
        **{name: {"method": name} | ({} if method.activations else WEIGHTS_ALONE) for name, method in METHODS.items()},
    },
    "large": {"rtn": RTN},
}
# These go on from `rtn`.
FINISHED, STITCHING, VALIDATING = "resuming a finished job", "resuming to stitch", "stitching and validating"
JUDGED_ROWS = 8
REFERENCE = "Plain tool"


def command_line(name: str, *places: str, **settings: Any) -> Command:
    flags = (f"--{key.replace('_', '-')}={value}" for key, value in settings.items())
    switches = {"--validate=False": "--no-validate", "--allow-unvalidated=True": "--allow-unvalidated"}
    return [*SHARDQUANT, name, *places, *(switches.get(flag, flag) for flag in flags)]


def submitted(name: str, *places: str, **settings: Any) -> Command:
    return [TOOLS / "ray", "job", "submit", "--", *command_line(name, *places, **settings)]


def in_python(name: str, *places: str, **settings: Any) -> Command | None:
    arguments = f"*{places!r}, **{settings!r}"
    calls = {"quantize": f"Job({arguments})", "evaluate": arguments, "publish": arguments}
    return [sys.executable, "-c", f"from pipeline import Job, {name}; {name}({calls[name]})"] if name in calls else None


def run(size: str, options: argparse.Namespace) -> None:
    model, data = options.models / size, options.data / f"{size}-calibration.parquet"
    order = ["`--help`", "`plan`", *JOBS[size], FINISHED, STITCHING, "`evaluate`", "`publish`", VALIDATING]

    def time_all(column: str, commands: Iterator[tuple[str, Command | None]]) -> None:
        for label, command in commands if re.search(options.only, column) else ():
            if command:
                record(f"interfaces-{size}", label, {column: f"{measure(command).seconds:.1f}"}, order, adds=True)

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.models)))
        s3, hub = stack.enter_context(s3_server(scratch)), stack.enter_context(hub_server(scratch / "hub"))
        stack.enter_context(patch.dict(os.environ, s3.environment | hub.environment))
        steps = partial(_steps, size, hub.blobs.clear)
        on_disk = str(model), str(data), f"{scratch}/out"
        time_all("Command line", steps(command_line, *on_disk))
        time_all("Python", steps(in_python, *on_disk))
        time_all(REFERENCE, _plain_tools(options.judge, *on_disk))
        url = s3.folder(model=model, data=data)
        on_s3 = f"{url}/model", f"{url}/data", f"{url}/out"
        os.sync()  # or the upload would still be going to disk
        time_all("Command line, S3", steps(command_line, *on_s3))
        cluster = stack.enter_context(ray_cluster(scratch, s3.environment | hub.environment))
        cluster.add_node(num_cpus=2)
        stack.enter_context(patch.dict(os.environ, cluster.environment | {"RAY_ADDRESS": cluster.dashboard}))
        time_all("`ray job submit`", steps(submitted, *on_disk))
        time_all("`ray job submit`, S3", steps(submitted, *on_s3))


def _steps(
    size: str, empty_hub: Callable[[], None], way: Way, model: str, data: str, output: str
) -> Iterator[tuple[str, Command | None]]:
    """Each command is run before the next is asked for."""
    quantize = partial(way, "quantize", model, output, calibration=data, samples=16)
    # On Large these take minutes of arithmetic, which no interface changes.
    jobs, is_thorough = JOBS[size], size == "small" or (way is command_line and "://" not in model)
    yield "`--help`", way("--help")
    yield "`plan`", way("plan", model)
    for label in sorted(jobs, key="rtn".__eq__):
        _remove(output, f"{output}.work")
        yield label, quantize(**jobs[label], validate=False)
    yield FINISHED, quantize(**RTN, validate=False)
    _remove(output)
    yield STITCHING, quantize(**RTN, validate=False)
    if is_thorough:
        yield "`evaluate`", way("evaluate", model, output, data=data, samples=JUDGED_ROWS)
    yield "`publish`", way("publish", output, f"me/m{uuid.uuid4().hex}", allow_unvalidated=True)
    empty_hub()
    if is_thorough:
        _remove(output)
        yield VALIDATING, quantize(**RTN)
    _remove(output, f"{output}.work")


def _plain_tools(judge: str, model: str, data: str, output: str) -> Iterator[tuple[str, Command]]:
    measure(command_line("quantize", model, output, **RTN, validate=False))
    yield STITCHING, ["cp", "--recursive", output, f"{output}.copy"]
    yield "`evaluate`", [sys.executable, judge, f"{model}/model.onnx", f"{output}/model.onnx", data]
    yield "`publish`", [TOOLS / "hf", "upload", f"me/m{uuid.uuid4().hex}", output]
    _remove(output, f"{output}.work", f"{output}.copy")


def _remove(*urls: str) -> None:
    for url in urls:
        open_folder(url).remove_all()
