"""Real servers on loopback: SeaweedFS for S3, and a Ray cluster with token authentication."""

import asyncio
import hashlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import s3fs

from pipeline.workers.ray_session import EMBEDDED_SETTINGS
from tests.support.helpers import ROOT, wait_for

PACKAGES = {
    "weed": "seaweedfs=4.18",
    "etcd": "etcd=3.4",
    "kube-apiserver": "kubernetes-server=1.34",
    "kubectl": "kubernetes-client=1.34",
}


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [held.getsockname()[1] for held in sockets]


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def program(name):
    """Installed from conda-forge on first use. Each has its own prefix, as an install removes what it does not name."""
    import rattler

    prefix = ROOT / ".tools" / name

    async def install():
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], [PACKAGES[name]], virtual_packages=machine)
        await rattler.install(records, prefix, show_progress=False)

    if not (prefix / "bin" / name).exists():
        asyncio.run(install())
    return prefix / "bin" / name


@dataclass
class S3:
    port: int
    environment: dict
    client: s3fs.S3FileSystem

    def folder(self, **uploads):
        """A new URL, under which each keyword names a copy of a local file or folder."""
        url = f"s3://bucket/{uuid.uuid4().hex}"
        for name, path in uploads.items():
            for file in path.iterdir() if path.is_dir() else [path]:
                self.client.put_file(str(file), f"{url}/{name}/{file.name}")
        return url

    def digests(self, url):
        found = {
            Path(key).name: hashlib.sha256(self.client.cat_file(key)).hexdigest()
            for key in self.client.glob(f"{url}/model.onnx*")
        }
        assert found
        return found


@contextmanager
def s3_server(folder):
    keys = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": secrets.token_hex(12),
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    names = [f"{server}.port{kind}" for server in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [program("weed"), "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false"]
    command += ["-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=100", "-s3", "-s3.port.iceberg=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, env=os.environ | keys, cwd=folder, stdout=log, stderr=log)
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    client = s3fs.S3FileSystem(
        key="test", secret=keys["AWS_SECRET_ACCESS_KEY"], endpoint_url=endpoint, use_listings_cache=False
    )

    def ready():
        assert server.poll() is None, (folder / "log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
            return True

    try:
        wait_for(ready)
        client.mkdir("bucket")
        client.pipe_file("bucket/ready", b".")
        yield S3(ports["s3.port"], keys | {"AWS_ENDPOINT_URL": endpoint}, client)
    finally:
        kill_tree(server.pid)
        server.wait()


class Cluster:
    """Talks to `tests.support.cluster_host`, whose process owns the nodes."""

    def __init__(self, host, settings):
        self._host = host
        address, self.dashboard = self._answer()
        self.environment = settings | {"RAY_ADDRESS": address}
        self.raylets = []

    def add_node(self, **resources):
        print(json.dumps({"num_cpus": 1} | resources), file=self._host.stdin, flush=True)
        self.raylets.append(self._answer())
        return self.raylets[-1]

    def kill_node(self, raylet):
        self.raylets.remove(raylet)
        kill_tree(raylet)

    def stop_node(self, raylet):
        """Unlike a killed node, it is known to be gone at once."""
        self.raylets.remove(raylet)
        print(raylet, file=self._host.stdin, flush=True)
        self._answer()

    def workers(self):
        found = []
        for raylet in self.raylets:
            for process in psutil.Process(raylet).children():
                with suppress(psutil.Error):
                    found += [process] * " ".join(process.cmdline()).startswith("ray::WorkerActor")
        return found

    def freeze_a_busy_worker(self):
        """One that is in the middle of a task, and cannot now finish it. None if all are idle."""
        for worker in self.workers():
            with suppress(psutil.NoSuchProcess):
                worker.suspend()
                wait_for(lambda worker=worker: worker.status() == psutil.STATUS_STOPPED)
                if " ".join(worker.cmdline()).startswith("ray::WorkerActor.run"):
                    return worker
                worker.resume()
        return None

    def _answer(self):
        return json.loads(
            next(line for line in self._host.stdout if line.startswith("answer ")).removeprefix("answer ")
        )


@contextmanager
def ray_cluster(home, environment, python=sys.executable):
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    path = os.pathsep.join([str(Path(python).parent), os.environ["PATH"]])
    settings = (
        environment | EMBEDDED_SETTINGS | {"RAY_AUTH_TOKEN": secrets.token_hex(32), "HOME": str(home), "PATH": path}
    )
    command = [python, Path(__file__).with_name("cluster_host.py"), *map(str, free_ports(1))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # A short folder of its own: sockets' paths are limited, and Ray's default would capture other programs' ray.init().
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as sockets,
        subprocess.Popen(
            command, env=os.environ | settings | {"RAY_TMPDIR": sockets}, cwd=home, text=True, **pipes
        ) as host,
    ):
        try:
            yield Cluster(host, settings)
        finally:
            kill_tree(host.pid)
