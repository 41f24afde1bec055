import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pipeline import InputError
from pipeline.output import delivery
from pipeline.output.delivery import Output
from pipeline.schedules.shard_tasks import ForwardTask, QuantizeTask
from pipeline.storage import folders
from pipeline.storage.folders import LocalFolder
from pipeline.workers.executor import Executor
from shards import solving, stitching
from tests.support import graphs
from tests.support.helpers import (
    RTN,
    SHORT,
    SHORT_FLAGS,
    Killed,
    cli,
    digests,
    logits,
    report_of,
    run,
    write_rows,
)

pytestmark = pytest.mark.usefixtures("short_gate")


@pytest.fixture
def tasks_run(monkeypatch):
    """Each task of the first wave that was started."""
    started, run_within = [], Executor.run_within

    def recorded(self, title, tasks, *more):
        if title in ("Quantizing", "Preparing"):
            started.extend(tasks)
        return run_within(self, title, tasks, *more)

    monkeypatch.setattr(Executor, "run_within", recorded)
    return started


def fail_solve(patch, number, error=Killed):
    calls, original = itertools.count(1), solving.solve

    def failing(shard, *arguments):
        if shard.sites and next(calls) == number:
            raise error
        return original(shard, *arguments)

    patch.setattr(solving, "solve", failing)


def test_only_unfinished_shards_run_and_from_stored_activations(
    model, data, out, monkeypatch, tasks_run, clean_digests
):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        fail_solve(patch, 3)
        run(model, out, data, workers=1, **SHORT)
    tasks_run.clear()
    report = run(model, out, data, **SHORT)
    assert [task.label for task in tasks_run] == ["shard 3", "shard 4"]
    assert [shard.resumed for shard in report.shards] == [True, True, False, False]
    assert digests(out) == clean_digests


def test_a_stitch_that_was_killed_is_rerun_alone(model, data, out, monkeypatch, tasks_run, clean_digests):
    def cut_short(*arguments):
        yield b"part"
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(stitching, "file_content", cut_short)
        run(model, out, data, **SHORT)
    tasks_run.clear()
    run(model, out, data, **SHORT)
    assert not tasks_run
    assert digests(out) == clean_digests


def test_a_finished_job_reruns_as_a_no_op_unless_its_output_was_changed(model, data, out, tasks_run, clean_digests):
    first = run(model, out, data, **SHORT)
    times = {path: path.stat().st_mtime_ns for path in out.iterdir()}
    shutil.rmtree(f"{out}.work")
    tasks_run.clear()
    assert run(model, out, data, workers=1, **SHORT) == first
    assert not tasks_run
    assert {path: path.stat().st_mtime_ns for path in out.iterdir()} == times
    next(out.glob("*.data")).unlink()
    run(model, out, data, **SHORT)
    assert digests(out) == clean_digests


def change_a_weight(model):
    """Keeps the size and the modification time, as `rsync -t` or `cp -p` would."""
    status = (model / "weights.bin").stat()
    with (model / "weights.bin").open("r+b") as file:
        file.seek(status.st_size - 4000)
        file.write(bytes(400))
    os.utime(model / "weights.bin", ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("change", ["weights", "large weights", "data", "bits", "samples", "head_bits"])
def test_a_change_never_reuses_a_stale_shard(tmp_path, out, monkeypatch, change):
    if change == "large weights":
        monkeypatch.setattr(folders, "HASHED_UP_TO", 1000)
    model = graphs.decoder(tmp_path / "m", layers=2)
    data = write_rows(tmp_path / "d.parquet", graphs.token_rows(8, 64))
    run(model, out, data, validate=False)
    before = digests(out)
    settings = {"bits": {"bits": 8}, "samples": {"samples": 7}, "head_bits": {"head_bits": 4}}.get(change, {})
    if change == "data":
        write_rows(data, graphs.token_rows(8, 64, seed=2))
    if change.endswith("weights"):
        change_a_weight(model)
    run(model, out, data, validate=False, **settings)
    run(model, tmp_path / "fresh", data, validate=False, **settings)
    assert before != digests(out) == digests(tmp_path / "fresh")


def test_weights_that_change_during_the_run_are_not_delivered(tmp_path, out, monkeypatch):
    model, lay_out = graphs.decoder(tmp_path / "m"), stitching.lay_out
    monkeypatch.setattr(stitching, "lay_out", lambda *arguments: change_a_weight(model) or lay_out(*arguments))
    with pytest.raises(InputError, match="changed during the run"):
        run(model, out, **RTN)
    assert not out.exists()


@pytest.mark.parametrize("damage", ["flipped", "emptied"])
@pytest.mark.parametrize("pattern", ["solutions/*/1-5.*.bin", "solutions/*/1-5.done", "activations/*/9/0"])
def test_a_damaged_stored_file_is_made_again(model, data, out, monkeypatch, clean_digests, pattern, damage):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        fail_solve(patch, 3)
        run(model, out, data, workers=1, **SHORT)
    path = min(out.with_name("out.work").glob(f"*/{pattern}"))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content if damage == "flipped" else b"")
    run(model, out, data, **SHORT)
    assert digests(out) == clean_digests


def test_a_shard_that_runs_out_of_memory_is_cut_smaller_and_resumes_so(model, data, out, monkeypatch, tasks_run):
    with monkeypatch.context() as patch:
        fail_solve(patch, 2, MemoryError)
        report = run(model, out, data, workers=1, **SHORT)
    assert [len(shard.weights) for shard in report.shards][:3] == [5, 2, 3]
    before = digests(out)
    tasks_run.clear()
    run(model, out, data, max_kl=0.9, **SHORT)
    assert {type(task) for task in tasks_run} == {ForwardTask}
    assert digests(out) == before


def test_a_site_that_runs_out_of_memory_fails_with_the_size_needed(model, data, out, monkeypatch):
    def hungry(shard, *arguments):
        raise MemoryError

    monkeypatch.setattr(solving, "SiteSolver", hungry)
    with pytest.raises(InputError, match=r"cannot be cut smaller. It needs about \d+ MiB"):
        run(model, out, data, **SHORT)


def test_a_solve_on_another_worker_gives_the_same_bytes(tmp_path, data, out, monkeypatch):
    model = graphs.decoder(tmp_path / "m", layers=2, inner=600)
    run(model, tmp_path / "whole", data, **SHORT)
    whole, handed_over = QuantizeTask.run, []

    def in_halves(self, context):
        if self.handover is None:
            return whole(self, context)
        handed_over.append(self.label)
        return [half.run(context) for half in self.handover]

    monkeypatch.setattr(QuantizeTask, "run", in_halves)
    run(model, out, data, **SHORT)
    assert len(handed_over) == 3
    assert digests(out) == digests(tmp_path / "whole")


@pytest.mark.parametrize(
    "other_flags", [[], ["--accuracy-level", "0"], ["--bits", "8"]], ids=["same", "same solves", "other"]
)
def test_overlapping_runs_leave_one_whole_model(model, data, out, other_flags):
    words = ["quantize", model, out, "--calibration", data, *SHORT_FLAGS]
    with ThreadPoolExecutor(3) as starter:
        jobs = list(starter.map(lambda flags: cli(*words, *flags), ([], other_flags, [])))
    assert [job.returncode for job in jobs] == [0, 0, 0], [job.stderr.splitlines()[-1] for job in jobs]
    assert Output(LocalFolder(out)).finished()
    assert {path.name for path in out.iterdir()} == {"report.json", "report.html", *report_of(out)["files"]}
    assert logits(out, [3, 4]).shape == (2, graphs.VOCABULARY)


def test_a_run_that_delivers_just_after_another_removes_its_data(model, out, monkeypatch):
    prepare = Output._prepare

    def overtaken(self, *arguments):
        swap = prepare(self, *arguments)
        monkeypatch.undo()
        with monkeypatch.context() as patch:  # as if it had started before this delivery did
            patch.setattr(delivery, "unfinished_deliveries", lambda folder: [])
            run(model, out, bits=8, **RTN)
        return swap

    monkeypatch.setattr(Output, "_prepare", overtaken)
    report = run(model, out, **RTN)
    assert {path.name for path in out.iterdir()} == {"report.json", "report.html", *report.files}


@pytest.mark.parametrize("step", range(5))
def test_a_run_that_delivers_in_the_middle_of_anothers_delivery(model, out, monkeypatch, step):
    monkeypatch.setattr(delivery.time, "sleep", lambda seconds: None)
    run(model, out, head_bits=4, **RTN)
    steps, publish = itertools.count(), LocalFolder._publish

    def interleaved(self, *arguments):
        mine = self.path == out and next(steps)
        publish(self, *arguments)
        if self.path == out and mine == min(step, 3):
            run(model, out, bits=8 if step < 4 else 4, accuracy_level=0, **RTN)

    monkeypatch.setattr(LocalFolder, "_publish", interleaved)
    run(model, out, **RTN)
    assert Output(LocalFolder(out)).finished()
    assert logits(out, [3, 4]).shape == (2, graphs.VOCABULARY)


def test_a_shard_solved_from_changed_weights_is_not_stored(tmp_path, out, monkeypatch):
    model, solve = graphs.products(tmp_path / "m", [np.ones((64, 64))]), solving.solve

    def overwritten(*arguments):
        (model / "weights.bin").write_bytes(bytes(64 * 64 * 4))
        return solve(*arguments)

    monkeypatch.setattr(solving, "solve", overwritten)
    with pytest.raises(InputError, match="changed during the run"):
        run(model, out, **RTN)
    assert not list(tmp_path.rglob("*.done"))
