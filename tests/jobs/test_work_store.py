"""What the work store holds: as much as `plan` said, checked when it is read, and no rows once the job is done."""

import threading

import numpy as np
import pytest

from pipeline import Job
from pipeline.preview import preview
from pipeline.storage.folders import LocalFolder
from pipeline.storage.store import Scratch, WorkStore
from shards.errors import DamagedError
from tests.support import graphs
from tests.support.helpers import RTN, SHORT, digests, run, write_files, write_rows

pytestmark = pytest.mark.usefixtures("short_gate")


@pytest.fixture
def fullest(monkeypatch, tmp_path):
    """The size of `work` after each write that could have made it over 1% fuller than it has been."""
    sizes, lock, publish, at_most = [0], threading.Lock(), LocalFolder._publish, 0

    def measured(self, draft, name):
        nonlocal at_most
        added = draft.stat().st_size
        publish(self, draft, name)
        with lock:
            at_most += added
            if at_most > 1.01 * max(sizes):
                at_most = sum(LocalFolder(tmp_path / "work").listing(deep=True).values())
                sizes.append(at_most)

    monkeypatch.setattr(LocalFolder, "_publish", measured)
    return sizes


JOBS = {
    "rtn": {"method": "rtn"},
    "hqq, unvalidated": {"method": "hqq", "validate": False},
    "gptq": {},
    "awq, on one worker": {"method": "awq", "workers": 1},
    "sequential": {"schedule": "sequential"},
    "budget": {"budget_bits": 5},
    "target": {"target_kl": 0.05},
    "budget, sequential": {"budget_bits": 5, "schedule": "sequential"},
    "smoothquant": {"method": "smoothquant"},
    "static": {"method": "static"},
    "dynamic": {"method": "dynamic"},
}


@pytest.mark.parametrize("name", JOBS)
def test_plan_is_within_30_percent(tmp_path, out, fullest, name):
    model = graphs.decoder(tmp_path / "m", layers=6, hidden=128, inner=384)
    data = write_rows(tmp_path / "d.parquet", graphs.token_rows(56, 128))
    settings = {"samples": 24, "workers": 2, "max_kl": 50, "work": tmp_path / "work"} | JOBS[name]
    planned = preview(Job(model, out, data, **settings))["work_store_bytes"]
    run(model, out, data, **settings)
    assert max(fullest) == pytest.approx(planned, rel=0.3)


@pytest.mark.parametrize("settings", [{}, {"target_kl": 0.05}, {"method": "static", "max_kl": 50}])
def test_only_solved_shards_are_left_after_success(model, data, out, settings):
    write_files(out.with_name("out.work"), {"shardquant-1/activations/of-a-killed-job/0/0": "rows"})
    run(model, out, data, **SHORT, **settings)
    kept = LocalFolder(out.with_name("out.work")).listing(deep=True)
    assert {name.split("/")[1] for name in kept} == {"solutions"}


@pytest.mark.parametrize("seed", range(30))
def test_any_damage_to_passing_arrays_is_noticed(tmp_path, seed):
    random, arrays = np.random.default_rng(seed), Scratch(LocalFolder(tmp_path))
    given = [random.normal(size=(3, 5)).astype(np.float32), np.zeros(0, np.uint8), np.arange(7)]
    arrays.put("key", given)
    assert all(map(np.array_equal, given, arrays.get("key"), strict=True))
    path = sorted(tmp_path.iterdir())[seed % 2]  # the index, or the arrays
    content, at = bytearray(path.read_bytes()), random.integers(path.stat().st_size)
    content[at] ^= 1 << random.integers(8)
    path.write_bytes(content if seed % 3 else content[:at])
    with pytest.raises(DamagedError):
        list(arrays.get("key"))


@pytest.mark.parametrize("place", ["steps/step", "steps/solved", "model.onnx."])
def test_a_file_that_is_damaged_in_mid_run_is_made_again(model, data, tmp_path, out, monkeypatch, place):
    settings = SHORT | {"schedule": "sequential", "validate": False}
    run(model, tmp_path / "clean", data, **settings)
    users_file = tmp_path / "out.done"
    users_file.write_text("precious")
    publish, damaged = LocalFolder._publish, []

    def damaging(self, draft, name):
        if not damaged and "staging" in self.path.parts and place in str(self.path / name):
            damaged.append(name)
            content = bytearray(draft.read_bytes())
            content[len(content) // 2] ^= 1
            draft.write_bytes(content)
        publish(self, draft, name)

    monkeypatch.setattr(LocalFolder, "_publish", damaging)
    run(model, out, data, **settings)
    assert damaged and users_file.exists()
    assert digests(out) == digests(tmp_path / "clean")


def test_stray_files_are_ignored(model, out):
    run(model, out, **RTN)
    before = digests(out, "*.data")
    for folder in [path for path in out.with_name("out.work").rglob("*") if path.is_dir()]:
        for name in ("._1-5.done", "1-5 (copy).done", "notes.done", ".DS_Store"):
            (folder / name).write_bytes(b"\0\5\26\7")
    report = run(model, out, method="rtn")
    assert all(shard.resumed for shard in report.shards) and digests(out, "*.data") == before


def test_the_store_stays_inside_a_bucket_or_the_current_folder(tmp_path, monkeypatch):
    assert WorkStore.of("memory://bucket/out", None).home.path == "/bucket/out.work"
    assert WorkStore.of("memory://bucket/", None).home.path == "/bucket/.work"
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert WorkStore.of(".", None).home.path == tmp_path / "here/.work"
    (tmp_path / "here.work/shardquant-1").mkdir(parents=True)
    assert WorkStore.of(".", None).home.path == tmp_path / "here.work"
