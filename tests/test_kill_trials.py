"""Kill a worker, a node or the driver at a seeded moment, on a real cluster with everything on S3.

`pytest tests/test_kill_trials.py --trials 20 -s` runs every victim in every stage.
"""

import os
import random
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from tests import graphs
from tests.helpers import COMMAND, cli, write_rows

VICTIMS = ("worker", "node", "driver")
# The log line that opens each stage. The numbers of stages and of victims share no factor, so all pairs come up.
STAGES = {
    "quantizing": "Quantizing: 0/",
    "validating": "Validating: 0/",
    "stitching": "Stitching: 0/",
    "decoding": "Decoding: 0/",
    "delivering": "Decoding: 1/",
}


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("trials")))


@pytest.fixture(scope="module")
def inputs(s3, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trials")
    data = write_rows(folder / "d.parquet", graphs.token_rows(24, 512))
    return s3.folder(model=graphs.decoder(folder / "m", layers=6, hidden=256, inner=1024), data=data)


def words(inputs, output):
    return ["quantize", f"{inputs}/model", output, "--calibration", f"{inputs}/data", "--samples", "16"]


def start(cluster, inputs, output):
    environment = os.environ | cluster.environment
    return subprocess.Popen(
        [*COMMAND, *words(inputs, output)], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


@pytest.fixture(scope="module")
def clean_run(cluster, s3, inputs):
    """The digests of an undisturbed run, and how long each of its stages took."""
    with start(cluster, inputs, f"{inputs}/clean") as job:
        lines = [(line, time.monotonic()) for line in job.stdout]
    assert job.returncode == 0, lines
    starts = {stage: next(at for line, at in lines if opening in line) for stage, opening in STAGES.items()}
    ends = [*starts.values(), next(at for line, at in lines if line.startswith("Size"))]
    return s3.digests(f"{inputs}/clean"), {
        stage: min(end for end in ends if end > at) - at for stage, at in starts.items()
    }


def test_the_model_is_that_of_a_clean_run(cluster, s3, inputs, clean_run, seed):
    expected, lengths = clean_run
    draw, output = random.Random(seed), f"{inputs}/trial-{seed}"
    victim, stage = VICTIMS[seed % len(VICTIMS)], list(STAGES)[seed % len(STAGES)]
    with start(cluster, inputs, output) as job:
        next(line for line in job.stdout if STAGES[stage] in line)
        time.sleep(delay := draw.uniform(0, 0.5) * lengths[stage])
        assert job.poll() is None
        if victim == "driver":
            job.kill()
        elif victim == "node":
            cluster.kill_node(draw.choice(cluster.raylets))
            cluster.add_node()
        else:
            # By the time of delivery the workers may have been let go.
            for worker in draw.sample(workers := cluster.workers(), 1 if stage != "delivering" else len(workers)):
                with suppress(psutil.NoSuchProcess):
                    worker.kill()
        log = job.stdout.read()
    if victim == "driver":
        job = cli(*words(inputs, output), env=cluster.environment)
        log = job.stderr
    print(
        f"\n{victim} killed {delay:.2f} s into {stage}:",
        *(line for line in log.splitlines() if "again" in line or "Resum" in line),
    )
    assert job.returncode == 0, log
    assert s3.digests(output) == expected
