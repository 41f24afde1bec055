"""The manifests and the cron's command, against a real API server. The tests play KubeRay's part."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

from pipeline.placement import wanted_nodes
from tests.support.helpers import ROOT, wait_for
from tests.support.kube import NAMESPACE, api_server, faltering, manifest, manifests, mounted, relocated

CRDS = os.environ.get("KUBERAY_CRDS")
OVERLAYS = ["base", "overlays/cpu", "overlays/gpu"]
APPLIED = "overlays/gpu"
RUN = "rayjob/shardquant-run"
STRICTLY = ("apply", "--server-side", "--validate=strict", "--filename=-")
SCHEMALESS_CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "rayjobs.ray.io"},
    "spec": {
        "group": "ray.io",
        "scope": "Namespaced",
        "names": {"kind": "RayJob", "plural": "rayjobs"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}
needs_crds = pytest.mark.skipif(not CRDS, reason="set KUBERAY_CRDS to a folder that holds KubeRay's CRDs")
each_overlay = pytest.mark.parametrize("overlay", OVERLAYS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kube")) as running:
        if CRDS:
            running.kubectl("create", "--validate=false", f"--filename={Path(CRDS, 'ray.io_rayjobs.yaml')}")
        else:
            running.kubectl(*STRICTLY, send=[SCHEMALESS_CRD])
        wait_for(lambda: running.attempt("get", "rayjobs").returncode == 0)
        running.kubectl(*STRICTLY, send=manifests(APPLIED))
        running.kubectl("create", "serviceaccount", "default")  # as a controller would
        yield running


def cron_pod(overlay):
    return manifest(overlay, "CronJob")["spec"]["jobTemplate"]["spec"]["template"]["spec"]


@pytest.fixture(scope="module")
def token(server):
    return server.kubectl("create", "token", cron_pod(APPLIED)["serviceAccountName"]).strip()


@pytest.fixture
def start_cron(server, token, tmp_path):
    """Starts the cron's own command, with what its pod would have."""
    account = tmp_path / "account"
    account.mkdir()
    for name, text in {"token": token, "namespace": NAMESPACE, "ca.crt": server.certificate.read_text()}.items():
        (account / name).write_text(text)
    pod = cron_pod(APPLIED)
    paths = mounted(APPLIED, pod, tmp_path) | {"/var/run/secrets/kubernetes.io/serviceaccount": account}
    command = [relocated(word, paths) for word in pod["containers"][0]["command"]]
    environment = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "PATH": str(Path(sys.executable).parent)}
    with ExitStack() as stack:

        def start(port=server.port):
            environment["KUBERNETES_SERVICE_PORT"] = str(port)
            process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start
    server.kubectl("delete", RUN, "--ignore-not-found", "--wait=false")


def set_status(server, **status):
    server.kubectl("patch", RUN, "--subresource=status", "--type=merge", "--patch", json.dumps({"status": status}))


@each_overlay
def test_built_in_kinds_pass_strict_validation(server, overlay):
    built_in = [found for found in manifests(overlay) if found["kind"] != "RayJob"]
    server.kubectl(*STRICTLY, "--dry-run=server", "--warnings-as-errors", send=built_in)


@needs_crds
@each_overlay
def test_the_rayjob_passes_strict_validation(server, overlay):
    server.kubectl(*STRICTLY, "--dry-run=server", send=[manifest(overlay, "RayJob")])


@needs_crds
def test_a_misspelt_field_would_be_refused(server):
    job = manifest(APPLIED, "RayJob")
    job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["maxReplica"] = 1
    assert "maxReplica" in server.attempt(*STRICTLY, "--dry-run=server", send=[job]).stderr


@each_overlay
def test_every_pod_is_valid_and_restricted(server, overlay):
    """The RayJob's schema lets through pods that the API server would refuse from the operator."""
    job = manifest(overlay, "RayJob")["spec"]
    cluster = job["rayClusterSpec"]
    head, *workers = [group["template"]["spec"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
    sidecar_security = cluster["autoscalerOptions"]["securityContext"]
    head["containers"].append({"name": "autoscaler", "image": "any", "securityContext": sidecar_security})
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"pod-{number}"}, "spec": spec}
        for number, spec in enumerate([cron_pod(overlay), job["submitterPodTemplate"]["spec"], head, *workers])
    ]
    server.kubectl(*STRICTLY, "--dry-run=server", send=pods)
    assert not any("shardquant-hub" in str(worker) or worker["automountServiceAccountToken"] for worker in workers)

    head["securityContext"]["runAsUser"] = 0
    assert "violates PodSecurity" in server.attempt(*STRICTLY, "--dry-run=server", send=pods).stderr


@each_overlay
def test_the_autoscaler_starts_with_no_worker_and_has_a_group_for_each_node_asked_for(overlay, monkeypatch):
    spec = manifest(overlay, "RayJob")["spec"]["rayClusterSpec"]
    config = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "run", "namespace": NAMESPACE}, "spec": spec})
    nodes = manifest(overlay, "ConfigMap", "shardquant-environment")["data"]["SHARDQUANT_NODES"]
    monkeypatch.setenv("SHARDQUANT_NODES", nodes)
    assert len(wanted_nodes()) == len(spec["workerGroupSpecs"])
    assert all(group["replicas"] == group["minReplicas"] == 0 for group in spec["workerGroupSpecs"])
    for kind, count in wanted_nodes().items():
        (group,) = [group for group in config["available_node_types"].values() if group["resources"].get(kind) == 1]
        assert group["max_workers"] >= count
        assert ("GPU" in group["resources"]) == (kind == "gpu-node")


def test_an_evicted_starter_does_not_fail_the_night(server):
    (rule,) = server.get("cronjob/shardquant")["spec"]["jobTemplate"]["spec"]["podFailurePolicy"]["rules"]
    assert rule == {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}


def test_the_rayjob_names_the_ray_that_the_images_install():
    locked = re.search(r"^ray==(\S+)", (ROOT / "requirements.lock").read_text(), re.MULTILINE)[1]
    assert manifest("base", "RayJob")["spec"]["rayClusterSpec"]["rayVersion"] == locked


def test_the_crons_account_has_these_rights_and_no_more(server, token):
    def rights(token, namespace):
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview"}
        review["spec"] = {"namespace": namespace}
        words = ("create", "--validate=false", "--filename=-", "--output=json")
        rules = json.loads(server.kubectl(*words, send=[review], token=token))["status"]["resourceRules"]
        return {
            (verb, resource, name)
            for rule in rules
            for verb in rule["verbs"]
            for resource in rule["resources"]
            for name in rule.get("resourceNames", ["any"])
        }

    everyones = rights(server.kubectl("create", "token", "default").strip(), NAMESPACE)
    assert rights(token, "default") == everyones
    assert rights(token, NAMESPACE) - everyones == {
        ("create", "rayjobs", "any"),
        ("get", "rayjobs", "shardquant-template"),
        ("get", "rayjobs", "shardquant-run"),
        ("delete", "rayjobs", "shardquant-run"),
    }
    for refused in (["get", "secrets"], ["delete", "rayjob/shardquant-template"]):
        assert "Forbidden" in server.attempt(*refused, token=token).stderr


def test_the_cron_runs_a_copy_of_the_template_and_never_two_at_once(server, start_cron):
    crons = [start_cron(), start_cron()]
    started, followed = sorted(cron.stdout.readline() for cron in crons)
    assert started.startswith("Started") and "starting no other" in followed
    run, template = server.get(RUN), server.get("rayjob/shardquant-template")
    assert template["spec"]["suspend"] and run["spec"] == template["spec"] | {"suspend": False}
    copy = run | {"metadata": {"name": "copy"}}
    server.kubectl("create", "--validate=strict", "--dry-run=server", "--filename=-", send=[copy])

    set_status(server, jobDeploymentStatus="Running", jobStatus="RUNNING")
    crons.append(start_cron())
    assert "starting no other" in crons[-1].stdout.readline()
    assert [cron.poll() for cron in crons] == [None] * 3

    set_status(server, jobDeploymentStatus="Complete", jobStatus="SUCCEEDED")
    assert [cron.wait() for cron in crons] == [0] * 3
    assert server.get(RUN)["metadata"]["uid"] == run["metadata"]["uid"]


def test_the_cron_fails_with_its_run_and_the_next_replaces_it(server, start_cron):
    cron = start_cron()
    assert cron.stdout.readline().startswith("Started")
    set_status(server, jobDeploymentStatus="Failed", jobStatus="FAILED", message="shardquant: exit status 3")
    assert (cron.wait(), cron.stdout.read()) == (1, "Failed: shardquant: exit status 3\n")
    failed = server.get(RUN)["metadata"]["uid"]

    cron = start_cron()
    wait_for(lambda: server.get(RUN)["metadata"].get("finalizers") == ["foregroundDeletion"])
    # What the garbage collector does once the run's pods are gone.
    server.kubectl("patch", RUN, "--type=merge", "--patch", json.dumps({"metadata": {"finalizers": None}}))
    assert cron.stdout.readline().startswith("Started")
    assert server.get(RUN)["metadata"]["uid"] != failed


def test_the_cron_outlasts_errors_of_the_api_server(server, start_cron):
    with faltering(server) as port:
        cron = start_cron(port)
        assert cron.stdout.readline().startswith("Started")
        set_status(server, jobDeploymentStatus="Complete", jobStatus="SUCCEEDED")
        assert cron.wait() == 0
