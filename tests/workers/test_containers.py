"""Ordinary containers and schedulers: any user, no home, a read-only install, a long TMPDIR, cgroups."""

import os
import shutil
import subprocess
from contextlib import suppress

import psutil
import pytest

from pipeline.workers import machine
from tests.support.helpers import COMMAND, ROOT, SHORT_FLAGS, digests, wait_for, write_files

GIB = 2**30
# Run before the command. Root may write anywhere, so it becomes a user with no name, who may still read anything.
NOBODY = ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups"]
NOBODY += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


@pytest.mark.servers
def test_a_stranger_with_no_home_and_a_long_tmpdir_runs_ray(model, data, tmp_path, clean_digests):
    if os.geteuid() or not shutil.which("setpriv") or subprocess.run([*NOBODY, "true"]).returncode:
        pytest.skip("needs root and setpriv, to be another user")
    volume, scratch = tmp_path / "volume", tmp_path / ("long/" * 20)
    for folder in (volume, scratch):
        folder.mkdir(parents=True)
        folder.chmod(0o777)
    environment = {"PATH": os.environ["PATH"], "TMPDIR": str(scratch), "AWS_EC2_METADATA_DISABLED": "true"}
    environment |= {name: value for name, value in os.environ.items() if name.startswith("OPENBLAS")}
    arguments = ["quantize", model, volume, "--calibration", data, *SHORT_FLAGS, "--executor", "ray"]
    niceness = set()
    with subprocess.Popen([*NOBODY, *COMMAND, *arguments], env=environment, cwd=ROOT) as job:

        def ended():
            with suppress(psutil.Error):
                family = psutil.Process(job.pid).children(recursive=True)
                found = (process.as_dict(["name", "nice"]) for process in family if process.is_running())
                niceness.update(each["nice"] for each in found if each["name"].startswith("ray::Worker"))
            return job.poll() is not None

        wait_for(ended, seconds=200)
    assert job.returncode == 0
    assert niceness == {os.nice(0)}
    assert digests(volume) == clean_digests
    assert (volume / ".work").is_dir()


CGROUPS = {
    "a container": ("0::/", {"cpu.max": "50000 100000", "memory.max": str(GIB)}),
    "a job within a slice": (
        "0::/slurm/job/step",
        {"slurm/job/cpu.max": "100000 100000", "slurm/job/step/cpu.max": "max 100000", "slurm/memory.high": str(GIB)},
    ),
    "version 1": (
        "4:memory:/job\n3:cpu,cpuacct:/job",
        {
            "cpu/job/cpu.cfs_quota_us": "100000",
            "cpu/job/cpu.cfs_period_us": "100000",
            "memory/job/memory.limit_in_bytes": str(GIB),
        },
    ),
}


@pytest.mark.parametrize("kind", CGROUPS)
def test_the_limits_of_every_cgroup_above_the_process_count(tmp_path, monkeypatch, kind):
    own, files = CGROUPS[kind]
    monkeypatch.setattr(machine, "CGROUP", write_files(tmp_path, files | {"own": own}))
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    assert (machine.cores(), machine.free_memory()) == (1, GIB)


def test_what_other_processes_in_the_cgroup_hold_is_not_free(tmp_path, monkeypatch):
    held = psutil.Process().memory_info().rss + GIB // 2
    files = {"memory.max": str(GIB), "memory.stat": f"anon {held}\nfile {GIB}\n"}
    monkeypatch.setattr(machine, "CGROUP", write_files(tmp_path, files))
    assert machine.free_memory() == pytest.approx(GIB / 2, rel=0.05)
