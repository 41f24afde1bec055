"""The RayJob's own entrypoint and settings, on a Ray head with no workers. The test plays the autoscaler."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from pipeline import InputError
from pipeline.placement import wanted_nodes
from tests.support import graphs
from tests.support.helpers import ROOT, write_rows
from tests.support.hub import hub_server
from tests.support.kube import manifest, mounted, relocated
from tests.support.services import ray_cluster

OVERLAY = "overlays/cpu"
RAY = Path(sys.executable).with_name("ray")
SECRETS = ("AWS_SECRET_ACCESS_KEY", "HF_TOKEN", "RAY_AUTH_TOKEN")
OPEN_WITHOUT_WAITING = """
from pipeline import Job, progress
from pipeline.workers import ray_pool
from pipeline import placement

ray_pool.SCALING = 0
with placement.open_placement(Job("model", "out"), progress.Progress(quiet=False)) as opened:
    print(len(opened.nodes))
"""
SHOW_REQUEST = """
import os
from ray._raylet import GcsClient
from ray.autoscaler.v2.sdk import get_cluster_resource_state

state = get_cluster_resource_state(GcsClient(os.environ["RAY_ADDRESS"]))
asked = [entry for constraint in state.cluster_resource_constraints for entry in constraint.resource_requests]
print({kind: entry.count for entry in asked for kind in entry.request.resources_bundle})
"""


def nodes_requested(cluster):
    command = [sys.executable, "-c", SHOW_REQUEST]
    return yaml.safe_load(subprocess.check_output(command, env=os.environ | cluster.environment, timeout=60))


def submitted(cluster, entrypoint):
    environment = os.environ | cluster.environment | {"RAY_ADDRESS": cluster.dashboard, "PYTHONUNBUFFERED": "1"}
    command = [RAY, "job", "submit", "--", *entrypoint.split()]
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def log_until(job, words):
    log = ""
    for line in job.stdout:
        log += line
        if words in line:
            return log
    pytest.fail(log)


def test_the_first_night_publishes_and_the_second_asks_for_no_node(s3, model, tmp_path):
    spec = manifest(OVERLAY, "RayJob")["spec"]
    (group,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    paths = mounted(OVERLAY, spec["rayClusterSpec"]["headGroupSpec"]["template"]["spec"], tmp_path)
    entrypoint, job_file = relocated(spec["entrypoint"], paths), paths["/etc/shardquant"] / "job.yaml"
    url = s3.folder(model=model, calibration=write_rows(tmp_path / "rows.parquet", graphs.token_rows(320, 128)))
    job_file.write_text(job_file.read_text().replace("s3://my-bucket", url))
    repo_id = yaml.safe_load(job_file.read_text())["publish"]
    environment = manifest(OVERLAY, "ConfigMap", "shardquant-environment")["data"] | s3.environment
    environment |= {"RAY_enable_autoscaler_v2": "true", "PYTHONPATH": str(ROOT)}
    environment["SHARDQUANT_NODES"] = environment["SHARDQUANT_NODES"].replace("=4", "=2")  # to suit a small machine

    with hub_server(tmp_path / "hub") as hub, ray_cluster(tmp_path, environment | hub.environment) as cluster:
        first = submitted(cluster, entrypoint)
        log = log_until(first, "Waiting for the autoscaler")
        assert nodes_requested(cluster) == {"cpu-node": 2}
        for _ in range(2):
            cluster.add_node(resources={kind: int(count) for kind, count in group["resources"].items()})
        log += first.stdout.read()
        assert first.wait() == 0, log
        assert "Workers: 2, on the cluster" in log
        assert nodes_requested(cluster) == {}
        (commit,) = hub.commits(repo_id)
        delivered = s3.digests(f"{url}/model-int4")
        assert {name: hashlib.sha256(commit.files[name]).hexdigest() for name in delivered} == delivered
        assert not any(cluster.environment[name] in log for name in SECRETS)

        for raylet in list(cluster.raylets):
            cluster.stop_node(raylet)
        second = submitted(cluster, entrypoint)
        log = second.communicate()[0]
        assert second.returncode == 0, log
        assert "Nothing to do" in log and "Nothing to publish" in log and "autoscaler" not in log
        assert hub.commits(repo_id) == [commit]


def test_a_job_goes_on_without_the_nodes_that_do_not_come(cluster):
    command = [sys.executable, "-c", OPEN_WITHOUT_WAITING]
    environment = os.environ | cluster.environment | {"SHARDQUANT_NODES": "gpu-node=2"}
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.stdout == f"{len(cluster.raylets)}\n", result.stderr
    assert "Going on without 2 gpu-node" in result.stderr


@pytest.mark.parametrize("text", ["4", "gpu-node", "gpu-node=-1", "gpu-node=two", "a=1;b=2"])
def test_a_malformed_request_for_nodes_is_refused(monkeypatch, text):
    monkeypatch.setenv("SHARDQUANT_NODES", text)
    with pytest.raises(InputError, match="Write it like"):
        wanted_nodes()
