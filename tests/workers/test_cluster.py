import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import graphs
from tests.support.helpers import COMMAND, ROOT, SHORT_FLAGS, cli, wait_for


@pytest.fixture
def url(s3, model, data):
    return s3.folder(model=model, data=data)


def words(url):
    return ["quantize", f"{url}/model", f"{url}/out", "--calibration", f"{url}/data/", *SHORT_FLAGS]


def submit(cluster, arguments, **environment):
    command = [
        Path(sys.executable).with_name("ray"),
        "job",
        "submit",
        "--working-dir",
        ".",
        "--",
        "python",
        "-m",
        "pipeline",
    ]
    environment = os.environ | cluster.environment | {"RAY_ADDRESS": cluster.dashboard} | environment
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run([*command, *arguments], cwd=ROOT, env=environment, text=True, timeout=240, **merged)


def test_a_submitted_job_gives_the_same_bytes_and_shows_no_secret(cluster, s3, url, clean_digests):
    result = submit(cluster, words(url))
    assert result.returncode == 0, result.stdout
    assert "Workers: 2, on the cluster" in result.stdout
    assert s3.digests(f"{url}/out") == clean_digests
    stored = [s3.client.cat_file(key) for key in s3.client.find(url)]
    assert any(b"job_key" in content for content in stored)
    for name in ("AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN"):
        assert not any(cluster.environment[name].encode() in content for content in [result.stdout.encode(), *stored])


def test_a_failed_job_fails_the_submit_with_our_status_and_cause(cluster, url):
    result = submit(cluster, ["quantize", f"{url}/model", "out", "--method", "rtn"])
    assert result.returncode == 1
    assert (
        result.stdout.strip().splitlines()[-1].startswith("shardquant: exit status 2: out is inside the job's working")
    )


def test_an_error_on_a_worker_reaches_the_user_as_it_is(cluster, s3, tmp_path):
    url = s3.folder(model=graphs.products(tmp_path, [np.ones((64, 64)), np.full((64, 64), np.nan)]))
    result = cli("quantize", f"{url}/model", f"{url}/out", "--method", "rtn", "--no-validate", env=cluster.environment)
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].endswith("holds NaN or infinite values. Export the model again.")


def test_a_wrong_token_is_refused(cluster, url):
    submitted = submit(cluster, words(url), RAY_AUTH_TOKEN="wrong")
    assert submitted.returncode == 1 and "AuthenticationError" in submitted.stdout
    result = cli(*words(url), env=cluster.environment | {"RAY_AUTH_TOKEN": "wrong"})
    assert result.returncode == 2
    assert "cannot be joined" in result.stderr.splitlines()[-1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("hidden", ["model", "work store"])
def test_a_path_that_workers_cannot_see_is_refused(cluster, url, model, tmp_path, hidden):
    shutil.copytree(model, tmp_path / "model")
    # This path leads somewhere else in every other process, as a local disk does on every other machine.
    paths = ["/proc/self/cwd/model", f"{url}/out"] if hidden == "model" else [f"{url}/model", "/proc/self/cwd/out"]
    result = cli("quantize", *paths, "--method", "rtn", env=cluster.environment, cwd=tmp_path)
    assert result.returncode == 2
    assert "cannot see /proc/self/cwd/" in result.stderr
    assert "s3://" in result.stderr.splitlines()[-1]
    assert "Quantizing" not in result.stderr


def test_a_node_with_another_version_is_named(cluster, url, tmp_path):
    for package in ("algorithms", "pipeline", "shards"):
        shutil.copytree(ROOT / package, tmp_path / "other" / package)
    version = tmp_path / "other/pipeline/version.py"
    version.write_text(version.read_text().replace('__version__ = "', '__version__ = "9.'))
    result = cli(*words(url), env=cluster.environment | {"PYTHONPATH": str(tmp_path / "other")}, cwd=tmp_path)
    assert result.returncode == 2
    assert all(part in result.stderr.splitlines()[-1] for part in ("The node ", "has shardquant 0.", "driver has 9."))


def test_a_logical_gpu_that_does_not_work_is_an_error_unless_the_cpu_is_chosen(cluster, s3, url, clean_digests):
    node = cluster.add_node(num_gpus=1)
    try:
        result = cli(*words(url), env=cluster.environment | {"CUDA_VISIBLE_DEVICES": ""})
        assert result.returncode == 2
        assert "The GPU cannot be used" in result.stderr.splitlines()[-1]
        assert "Workers: 3" in cli(*words(url), "--device", "cpu", env=cluster.environment).stderr
        assert s3.digests(f"{url}/out") == clean_digests
    finally:
        cluster.stop_node(node)


def test_a_job_outlives_all_its_nodes_and_uses_those_that_join(cluster, s3, url, tmp_path, clean_digests):
    with (tmp_path / "log").open("w") as log:
        job = subprocess.Popen([*COMMAND, *words(url)], env=os.environ | cluster.environment, stderr=log)
    wait_for(lambda: "Quantizing" in (tmp_path / "log").read_text())
    for raylet in list(cluster.raylets):
        cluster.kill_node(raylet)
    cluster.add_node()
    cluster.add_node()
    assert job.wait(180) == 0, (tmp_path / "log").read_text()
    assert "will run again" in (tmp_path / "log").read_text()
    assert s3.digests(f"{url}/out") == clean_digests
