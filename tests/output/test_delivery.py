"""A delivery is all or nothing, wherever it is stopped."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import uuid

import numpy as np
import pytest

from pipeline import GateError, InputError, JobError, publish
from pipeline.storage.locations import open_folder
from pipeline.storage.remote import RemoteFolder
from tests.support import graphs
from tests.support.helpers import ROOT, RTN, files_in, run, write_files

LAYOUTS = ("plain", "transformers.js")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Two models that differ in everything, and each have a file that the other lacks."""
    folders = {}
    for seed, name in enumerate("ab"):
        weights = [np.random.default_rng(seed).normal(size=(64, 64))] * 2
        files = {"config.json": f'{{"of": "{name}"}}', "vocab.json": name, "LICENSE": name, f"{name}/only.json": name}
        files["README.md"] = f"---\nbase_model: maker/{name}\nlicense: of-{name}\n---\n"
        folders[name] = write_files(graphs.products(tmp_path_factory.mktemp(name), weights), files)
    return folders


def model_files(files):
    return {name: content for name, content in files.items() if not name.startswith(("report.", "shardquant-unf"))}


def is_whole(model, files, other):
    """Data that is named by its content may lie beside it. Nothing else of the other model may."""
    strangers = [name for name in other.keys() - model.keys() if not name.endswith(".data")]
    return model.items() <= files.items() and files.keys().isdisjoint(strangers)


def check_stopped(output, files, old, new):
    """Returns which model it holds, if either."""
    state = "old" if is_whole(old, files, new) else "new" if is_whole(new, files, old) else None
    assert state or not any(name.endswith(".onnx") for name in model_files(files))
    assert state == "new" or set(old.values()) <= set(files.values())
    try:
        card = publish(output, "me/model", allow_unvalidated=True, dry_run=True).card
    except (InputError, GateError) as error:
        assert "quantize` again" in str(error)
    else:
        origin = json.loads({"old": old, "new": new}[state]["shardquant-origin.json"])
        assert f"base_model: {origin['base_model']}\n" in card and f"license: {origin['license']}\n" in card
    return state


@pytest.mark.parametrize(
    ("layout", "second", "how"), [*itertools.product(LAYOUTS, "b", ["kill", "full"]), ("plain", "a", "kill")]
)
def test_a_stop_at_each_step(sources, tmp_path, layout, second, how):
    common = RTN | {"layout": layout, "max_file_size": 4096, "workers": 1, "threads": 1, "work": str(tmp_path / "work")}
    jobs = {"old": common | {"model": str(sources["a"])}, "new": common | {"model": str(sources[second])}}
    jobs["new"]["block_size"] = 16
    for name, settings in jobs.items():
        run(output=tmp_path / name, **settings)
    models = {name: model_files(files_in(tmp_path / name)) for name in jobs}
    command = [sys.executable, "-m", "tests.support.stopped_deliveries", how, tmp_path / "old", json.dumps(jobs["new"])]
    statuses = list(map(int, subprocess.check_output(command, cwd=ROOT).split()))
    # Python's own rmtree passes over some errors.
    assert set(statuses) == {-signal.SIGKILL} if how == "kill" else errno.ENOSPC in statuses
    states = []
    for step in range(len(statuses)):
        output = tmp_path / f"old-{step}"
        states.append(check_stopped(output, files_in(output), *models.values()))
        again = list(jobs)[step % 2]
        run(output=output, **jobs[again])
        assert model_files(files_in(output)) == models[again]
        assert files_in(output).keys() == files_in(tmp_path / again).keys()
    # With the same companions, or a chance to put things back, there is always a model that runs.
    assert set(states) == {"old", "new", *[None] * (how == "kill" and second == "b")}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_object_storage_that_goes_away_at_each_step(sources, tmp_path, monkeypatch, layout):
    settings = RTN | {"layout": layout, "work": tmp_path / "work"}
    for name, source in sources.items():
        run(source, tmp_path / name, **settings)
    old, new = (model_files(files_in(tmp_path / name)) for name in sources)

    def failing(method, steps, step):
        def call(self, *arguments):
            if ".partial" not in str(arguments) and next(steps) >= step:
                raise JobError("The store is down.")
            return method(self, *arguments)

        return call

    for step in itertools.count():
        folder = open_folder(url := f"memory://bucket/{uuid.uuid4().hex}")
        for name, content in files_in(tmp_path / "a").items():
            folder.write(name, [content])
        with monkeypatch.context() as patch:
            steps = itertools.count()
            for name in ("take", "remove"):
                patch.setattr(RemoteFolder, name, failing(getattr(RemoteFolder, name), steps, step))
            try:
                run(sources["b"], url, **settings)
                break
            except JobError:
                pass
        check_stopped(url, {name: folder.read(name) for name in folder.listing(deep=True)}, old, new)
        run(sources["b"], url, **settings)
        assert folder.listing(deep=True).keys() == files_in(tmp_path / "b").keys()
        assert {name: folder.read(name) for name in new} == new
    assert step > 2 * len(new)


def test_every_file_of_a_first_delivery_is_flushed_before_it_is_in_place(sources, out, monkeypatch):
    flushed, fsync = set(), os.fsync

    def recorded(descriptor):
        if not (out / "model.onnx").exists():
            flushed.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", recorded)
    run(sources["a"], out, **RTN)
    assert {path.stat().st_ino for path in [out, *out.rglob("*")]} <= flushed


def test_a_work_store_on_another_disk(sources, tmp_path, out, monkeypatch):
    replace = os.replace

    def within_one_disk(source, destination):
        if ("out.work" in str(source)) != ("out.work" in str(destination)):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        replace(source, destination)

    run(sources["a"], tmp_path / "near", **RTN)
    monkeypatch.setattr(os, "replace", within_one_disk)
    run(sources["a"], out, **RTN)
    assert model_files(files_in(out)) == model_files(files_in(tmp_path / "near"))


def test_a_failed_job_keeps_the_model_that_a_stopped_one_set_aside(model, out):
    run(model, out, **RTN)
    aside = out / "shardquant-unfinished" / uuid.uuid4().hex / "earlier"
    aside.mkdir(parents=True)
    shutil.move(out / "model.onnx", aside)
    with pytest.raises(GateError, match="failed/report"):
        run(model, out, method="rtn", max_kl=1e-6)
    assert (aside / "model.onnx").exists() and list(out.glob("*.data"))
