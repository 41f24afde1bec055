"""A real Kubernetes API server on loopback, with RBAC on. No controller, operator or pod runs."""

import itertools
import json
import os
import secrets
import ssl
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import requests
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.helpers import ROOT, wait_for
from tests.support.services import free_ports, program

NAMESPACE = "shardquant"


@cache
def _built(overlay):
    return subprocess.check_output([program("kubectl"), "kustomize", ROOT / "k8s" / overlay], text=True)


def manifests(overlay):
    return list(yaml.safe_load_all(_built(overlay)))


def manifest(overlay, kind, name=None):
    (found,) = [m for m in manifests(overlay) if m["kind"] == kind and name in (None, m["metadata"]["name"])]
    return found


def mounted(overlay, pod, folder):
    """Write a pod's ConfigMap volumes under `folder`. Gives each mount's real path."""
    sources = {volume["name"]: volume["configMap"]["name"] for volume in pod["volumes"]}
    paths = {}
    for mount in pod["containers"][0]["volumeMounts"]:
        paths[mount["mountPath"]] = path = folder / mount["name"]
        path.mkdir()
        for name, text in manifest(overlay, "ConfigMap", sources[mount["name"]])["data"].items():
            (path / name).write_text(text)
    return paths


def relocated(text, paths):
    for inside, real in paths.items():
        text = text.replace(f"{inside}", f"{real}", 1)
    return text


@dataclass
class ApiServer:
    folder: Path
    port: int
    admin_token: str

    @property
    def certificate(self):
        return self.folder / "apiserver.crt"

    def attempt(self, *words, send=None, token=None):
        command = [program("kubectl"), f"--server=https://127.0.0.1:{self.port}", f"--kubeconfig={os.devnull}"]
        command += [f"--certificate-authority={self.certificate}", f"--token={token or self.admin_token}"]
        command += [f"--cache-dir={self.folder / 'cache'}", f"--namespace={NAMESPACE}", *words]
        text = yaml.safe_dump_all(send or [])
        return subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)

    def kubectl(self, *words, **options):
        result = self.attempt(*words, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--ignore-not-found", "--output=json") or "null")


@contextmanager
def api_server(folder):
    port, client_port, peer_port = free_ports(3)
    server = ApiServer(folder, port, secrets.token_hex(16))
    (folder / "tokens.csv").write_text(f"{server.admin_token},admin,1,system:masters\n")
    (folder / "accounts.key").write_bytes(
        ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        )
    )
    store = f"http://127.0.0.1:{client_port}"
    etcd = [program("etcd"), f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    etcd += [f"--listen-peer-urls=http://127.0.0.1:{peer_port}"]
    api = [program("kube-apiserver"), f"--etcd-servers={store}", f"--secure-port={port}", "--cert-dir=."]
    api += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    api += ["--authorization-mode=RBAC", "--token-auth-file=tokens.csv", "--service-cluster-ip-range=10.0.0.0/24"]
    api += ["--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"]
    api += ["--service-account-issuer=https://localhost"]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        processes = []
        for command in (etcd, api):
            processes.append(stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)))
            stack.callback(processes[-1].kill)

        def ready():
            assert all(process.poll() is None for process in processes), (folder / "log").read_text()
            return server.certificate.exists() and server.attempt("get", "--raw=/readyz").returncode == 0

        wait_for(ready)
        yield server


@contextmanager
def faltering(server):
    """The port of a front for `server`, which answers every other request with a 500."""
    fails = itertools.cycle([True, False])

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body, status, content = self.rfile.read(int(self.headers.get("Content-Length", 0))), 500, b"{}"
            if not next(fails):
                url, trusted = f"https://127.0.0.1:{server.port}{self.path}", str(server.certificate)
                answer = requests.request(self.command, url, data=body, headers=dict(self.headers), verify=trusted)
                status, content = answer.status_code, answer.content
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_DELETE = respond

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(server.certificate, server.certificate.with_suffix(".key"))
    with HTTPServer(("127.0.0.1", 0), Handler) as front:
        front.socket = tls.wrap_socket(front.socket, server_side=True)
        threading.Thread(target=front.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield front.server_port
        finally:
            front.shutdown()
