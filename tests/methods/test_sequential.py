import itertools
import shutil

import numpy as np
import pytest

from algorithms.grids.grid import Grid
from algorithms.methods import gptq
from pipeline.schedules.step_tasks import FinishTask, SolveTilesTask
from tests.support import graphs
from tests.support.helpers import SHORT, SHORT_FLAGS, Killed, cli, digests, mean_kl, nodes, run
from tests.support.sites import FP32, problem

pytestmark = pytest.mark.usefixtures("short_gate")
SEQUENTIAL = {"schedule": "sequential", **SHORT}
UNSEEN = graphs.token_rows(8, 128, seed=9)


@pytest.fixture(scope="module")
def clean(tmp_path_factory, model, data):
    output = tmp_path_factory.mktemp("sequential") / "out"
    run(model, output, data, **SEQUENTIAL)
    return output


@pytest.mark.parametrize("k", [32, 72, 224])
def test_a_cross_term_moves_the_solution_by_the_damped_regression(k):
    X, hessian, W = problem(k, k, 40, tokens=2000)
    random = np.random.default_rng(0)
    gains, cross_term = np.exp(random.normal(0, 0.3, k)).astype(np.float32), X.T @ X @ random.normal(0, 0.3, W.shape)
    H = X.T @ X / gains / gains[:, None]
    damped = H + np.diag(gptq.OWN_DAMPING * np.diag(H) + gptq.MEDIAN_DAMPING * np.median(np.diag(H)))
    solved = gptq.Solver(hessian, gains, 32).quantize(W, Grid(8, 32, False, FP32), cross_term.astype(np.float32))
    np.testing.assert_allclose(
        solved.values(k), W * gains[:, None] + np.linalg.solve(damped, cross_term / gains[:, None]), atol=0.06
    )


def test_it_writes_the_graph_that_the_parallel_schedule_writes(model, data, clean, out):
    run(model, out, data, **SHORT)
    assert [nodes(clean, kind) for kind in ("Mul", "MatMulNBits")] == [
        nodes(out, kind) for kind in ("Mul", "MatMulNBits")
    ]
    assert digests(clean) != digests(out)


def test_workers_share_rows_and_columns_and_give_the_same_bytes(tmp_path, data, monkeypatch):
    model, shares, original = graphs.decoder(tmp_path / "m", layers=1, inner=1100), set(), SolveTilesTask.run
    monkeypatch.setattr(
        SolveTilesTask, "run", lambda self, context: shares.add(len(self.tiles)) or original(self, context)
    )
    run(model, tmp_path / "one", data, workers=1, validate=False, **SEQUENTIAL)
    assert shares == {1, 4}
    report = run(model, tmp_path / "two", data, workers=2, validate=False, **SEQUENTIAL)
    assert shares == {1, 2, 4}
    assert {shift.worker for shift in report.timeline if shift.stage == "Correcting"} == {1, 2}
    assert digests(tmp_path / "one") == digests(tmp_path / "two")


@pytest.mark.parametrize("keeps_activations", [True, False])
def test_it_resumes_at_the_unfinished_shard(model, data, out, clean, monkeypatch, keeps_activations):
    calls, labels, finish, solve = itertools.count(1), set(), FinishTask.run, SolveTilesTask.run

    def killed(self, context):
        if next(calls) == 3:
            raise Killed
        finish(self, context)

    monkeypatch.setattr(FinishTask, "run", killed)
    with pytest.raises(Killed):
        run(model, out, data, **SEQUENTIAL)
    if not keeps_activations:
        shutil.rmtree(next(out.with_name("out.work").glob("*/activations")))
    monkeypatch.setattr(SolveTilesTask, "run", lambda self, context: labels.add(self.label) or solve(self, context))
    assert [shard.resumed for shard in run(model, out, data, **SEQUENTIAL).shards] == [True, True, False, False]
    assert min(labels) == ("shard 3" if keeps_activations else "shard 1")
    assert digests(out) == digests(clean)


def test_a_cluster_on_s3_gives_the_same_bytes(model, data, out, clean, cluster, s3):
    work = s3.folder()
    flags = ["--calibration", data, "--schedule", "sequential", "--work", work, *SHORT_FLAGS]
    result = cli("quantize", model, out, *flags, env=cluster.environment | s3.environment)
    assert result.returncode == 0, result.stderr
    assert digests(out) == digests(clean)


MODELS = {
    "fp16": lambda folder: graphs.decoder(folder, dtype=np.float16, tied=False),
    "unfused": lambda folder: graphs.decoder(folder, fused=False),
    "standard operators": graphs.plain_attention,
}


@pytest.mark.parametrize("name", MODELS)
def test_it_beats_the_parallel_schedule_on_other_graphs(tmp_path, data, name):
    model = MODELS[name](tmp_path / "m")
    for schedule in ("parallel", "sequential"):
        run(model, tmp_path / schedule, data, schedule=schedule, samples=16)
    assert mean_kl(model, tmp_path / "sequential", UNSEEN) < mean_kl(model, tmp_path / "parallel", UNSEEN)
