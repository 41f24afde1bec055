import os
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from ipaddress import ip_address

import psutil
import pytest

from tests.support import graphs
from tests.support.helpers import COMMAND, SHORT, digests, run, wait_for, write_rows

pytestmark = pytest.mark.servers


def marked_processes(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TEST_MARK") == mark:
                found.append(process)
    return found


def family(process):
    """Workers overwrite their environment with their titles, so they are found by descent."""
    with suppress(psutil.Error):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def alive(processes):
    living = []
    for process in processes:
        with suppress(psutil.Error):
            living += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return living


def test_it_gives_the_same_bytes_on_loopback_alone_and_leaves_nothing(model, data, tmp_path, out):
    (tmp_path / "home").mkdir()
    mark, seen, addresses = uuid.uuid4().hex, set(), set()
    flags = ["--calibration", data, "--samples", "8", "--seq-len", "128", "--executor", "ray"]
    environment = os.environ | {"TEST_MARK": mark, "HOME": str(tmp_path / "home")}
    job = subprocess.Popen([*COMMAND, "quantize", model, out, *flags], env=environment)

    def ended():
        seen.update(family(job))
        for process in seen:
            with suppress(psutil.Error):
                sockets = [socket for socket in process.net_connections() if socket.status != psutil.CONN_NONE]
                addresses.update(end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end)
        return job.poll() is not None

    wait_for(ended)
    assert job.returncode == 0
    assert addresses
    assert all(ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses), addresses
    wait_for(lambda: not alive(seen) and not marked_processes(mark), seconds=5)
    assert not list((tmp_path / "home").iterdir())
    run(model, tmp_path / "in-process", data, **SHORT)
    assert digests(out) == digests(tmp_path / "in-process")


@pytest.mark.parametrize(
    ("ending", "moment"), [(signal.SIGINT, "start-up"), (signal.SIGINT, "work"), (signal.SIGTERM, "work")]
)
def test_no_process_outlives_an_interrupted_job(model, tmp_path, out, ending, moment):
    data = write_rows(tmp_path / "d.parquet", graphs.token_rows(4000, 512))
    mark, log = uuid.uuid4().hex, tmp_path / "log"
    flags = ["--calibration", data, "--samples", "4000", "--no-validate", "--executor", "ray"]
    with log.open("w") as file:
        job = subprocess.Popen(
            [*COMMAND, "quantize", model, out, *flags],
            stderr=file,
            env=os.environ | {"TEST_MARK": mark},
            process_group=0,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
        )
    wait_for(lambda: "Quantizing" in log.read_text() if moment == "work" else len(family(job)) > 1)
    started = family(job)
    # A terminal sends Ctrl-C to the whole group; `kill` reaches the driver alone.
    (os.killpg if ending == signal.SIGINT else os.kill)(job.pid, ending)
    status = job.wait(60)
    wait_for(lambda: not alive(started) and not marked_processes(mark), seconds=20)
    assert not out.exists()
    assert status == 1
    assert "Interrupted" in log.read_text().splitlines()[-1]
    assert "Traceback" not in log.read_text()


TWICE_AFTER_IMPORTING_RAY = """
import os, sys, ray
from pipeline import Job, quantize
from pipeline.workers import ray_pool
nodes = ray_pool.live_nodes
def checked():
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    return nodes()
ray_pool.live_nodes = checked
home = os.environ["HOME"]
for bits in (4, 8):
    quantize(Job(*sys.argv[1:], method="rtn", bits=bits, validate=False, executor="ray"))
assert os.environ["HOME"] == home and "RAY_AUTH_TOKEN" not in os.environ and not ray.is_initialized()
"""


def test_python_can_run_it_twice_even_with_ray_already_imported(model, out):
    assert subprocess.run([sys.executable, "-c", TWICE_AFTER_IMPORTING_RAY, model, out], timeout=120).returncode == 0
