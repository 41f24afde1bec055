"""Kill a worker, a node or the driver at a seeded moment, on a real cluster with everything on S3.

`pytest tests/workers/test_kill_trials.py --trials 19 -n 0 -s` runs every victim in every stage.
"""

import os
import random
import signal
import subprocess
import time
from functools import cache

import pytest

from tests.support import graphs
from tests.support.helpers import COMMAND, cli, wait_for, write_rows

VICTIMS = ("worker", "node", "driver")
JOBS = {"parallel": [], "sequential": ["--schedule", "sequential"], "mixed": ["--budget-bits", "5"]}
# Each stage, with a job that has it and the log line that opens it.
STAGES = {
    "quantizing": ("parallel", "Quantizing: 0/"),
    "correcting": ("sequential", "Correcting: 0/"),
    "weighing": ("mixed", "Weighing: 0/"),
    "validating": ("parallel", "Validating: 0/"),
    "stitching": ("parallel", "Stitching: 0/"),
    "decoding": ("parallel", "Decoding: 0/"),
    "delivering": ("parallel", "Decoding: 1/"),
}
# The first three have each victim and each job. Only the driver delivers.
TRIALS = [(VICTIMS[(at + turn) % 3], stage) for turn in range(3) for at, stage in enumerate(list(STAGES)[:-1])]
TRIALS.append(("driver", "delivering"))


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("trials")))


@pytest.fixture(scope="module")
def inputs(s3, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trials")
    data = write_rows(folder / "d.parquet", graphs.token_rows(16, 512))
    return s3.folder(model=graphs.decoder(folder / "m", layers=3, hidden=128, inner=512), data=data)


def words(inputs, output, job):
    return ["quantize", f"{inputs}/model", output, "--calibration", f"{inputs}/data", "--samples", "8", *JOBS[job]]


def start(cluster, arguments):
    environment = os.environ | cluster.environment
    return subprocess.Popen(
        [*COMMAND, *arguments], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


@pytest.fixture(scope="module")
def clean_run(cluster, s3, inputs):
    """For a job: the digests of an undisturbed run, and when each line of its log came."""

    @cache
    def of(job):
        with start(cluster, words(inputs, f"{inputs}/clean-{job}", job)) as process:
            lines = [(line, time.monotonic()) for line in process.stdout]
        assert process.returncode == 0, lines
        return s3.digests(f"{inputs}/clean-{job}"), lines

    return of


def length_of(stage, lines):
    opening = STAGES[stage][1]
    started = next(at for line, at in lines if opening in line)
    ends = (at for line, at in lines if at > started and (": 0/" in line or line.startswith("Size")))
    return next(ends) - started


def kill(victim, process, cluster):
    """Whether it hit a task or the job, and did not come after their end."""
    if victim == "driver":
        process.kill()
        return process.wait() == -signal.SIGKILL
    worker = wait_for(lambda: cluster.freeze_a_busy_worker() or process.poll() is not None)
    if worker is True:
        return False
    if victim == "node":
        cluster.kill_node(worker.ppid())
        cluster.add_node()
    else:
        worker.kill()
    return True


def test_the_model_is_that_of_a_clean_run(cluster, s3, inputs, clean_run, seed):
    victim, stage = TRIALS[seed % len(TRIALS)]
    (job, opening), draw = STAGES[stage], random.Random(seed)
    expected, lines = clean_run(job)
    for attempt in range(5):  # a short stage can end first
        output = f"{inputs}/trial-{seed}-{attempt}"
        with start(cluster, words(inputs, output, job)) as process:
            next(line for line in process.stdout if opening in line)
            time.sleep(delay := draw.uniform(0, 0.3) * length_of(stage, lines) * (attempt == 0))
            has_hit, log = kill(victim, process, cluster), process.stdout.read()
        if has_hit:
            break
    if victim == "driver":
        assert has_hit and "Size" not in log
        process = cli(*words(inputs, output, job), env=cluster.environment)
        assert "Nothing to do" not in process.stderr or stage == "delivering"
    else:
        assert "will run again" in log
    print(f"\n{victim} killed {delay:.2f} s into {stage}")
    assert process.returncode == 0, log
    assert s3.digests(output) == expected
