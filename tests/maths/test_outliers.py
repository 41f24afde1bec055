"""Tokens that dwarf the others, as attention sinks do."""

import numpy as np
import pytest

from algorithms.compute.device import Device
from algorithms.grids.grid import Grid
from algorithms.methods import gptq, rtn
from algorithms.statistics.hessian import Hessian
from algorithms.statistics.outliers import shrink_factors
from shards import solving
from shards.inference.sessions import byte_product
from tests.support import graphs
from tests.support.helpers import logits, run, write_rows

pytestmark = pytest.mark.usefixtures("short_gate")
GRID, K, LENGTH = Grid(4, 32, False, np.dtype(np.float32)), 1024, 256


def activations(random, mixing, rows, positions, size):
    """A sink is huge in a few channels, and large in all."""
    X = random.normal(size=(rows, LENGTH, len(mixing))) @ mixing + random.normal(size=(rows, LENGTH, K))
    sink = mixing[0] * np.where(np.arange(K) % 300 == 7, size, size / 100)
    X[:, positions] = sink * random.uniform(0.5, 1.5, (rows, len(positions), K))
    return X.astype(np.float32)


@pytest.mark.parametrize("size", [1e2, 1e4, 1e6])
@pytest.mark.parametrize("positions", [[0], [1], [0, 1], [100], [LENGTH - 1], list(range(3, LENGTH, 9))], ids=str)
def test_gptq_beats_rounding_on_ordinary_tokens_in_bytes_as_in_floats(positions, size):
    random = np.random.default_rng(0)
    mixing, W = random.normal(size=(24, K)), random.normal(size=(K, 256)).astype(np.float32)
    X = activations(random, mixing, 9, positions, size)
    unseen = np.delete(X[8], positions, axis=0)
    errors = []
    for device in (Device(), Device(1, byte_product())):
        hessian = Hessian(K, device)
        hessian.add(X[:8].reshape(-1, K), [LENGTH] * 8)
        gains = gptq.gains(hessian, [W], GRID)
        Q = gptq.Solver(hessian, gains, 32, device).quantize(W, GRID).values(K) / gains[:, None]
        errors.append(np.square(unseen @ (Q - W)).sum())
    assert max(errors) < np.square(unseen @ (rtn.quantize(W, GRID).values(K) - W)).sum()
    assert errors[1] == pytest.approx(errors[0], rel=0.05)


def test_only_outliers_are_shrunk_and_each_row_is_measured_alone():
    norms = np.float32([1, 1, 300, 1, 0, 50, 50, 2000, 1])
    np.testing.assert_allclose(
        shrink_factors(norms[:, None], [5, 2, 2]), [1, 1, 0.01, 1, 1, 1, 1, 0.0015, 1], rtol=1e-6
    )


def sink_model(folder):
    """Token 3 is a sink, and the model's norm hides its size, as in real ones."""
    table = graphs.Builder().table(64)
    table[3] *= 3000
    return graphs.token_model(
        folder, lambda b, x: b.op("SimplifiedLayerNormalization", b.linear(x, 64, 64), np.ones(64)), table
    )


def rows_with_sinks(path):
    rows = np.random.default_rng(0).integers(4, graphs.VOCABULARY, (16, 128))
    rows[np.arange(16), np.arange(16) * 7] = 3
    return write_rows(path, rows.tolist())


@pytest.mark.parametrize("settings", [{}, {"schedule": "sequential"}], ids=str)
def test_a_saved_model_with_sinks_anywhere_beats_rounding(tmp_path, settings):
    model, data, ids = sink_model(tmp_path / "m"), rows_with_sinks(tmp_path / "d.parquet"), range(4, 128)
    exact, errors = {"head_bits": "float", "accuracy_level": 0, "validate": False}, []
    for name, own in {"rounded": {"method": "rtn"}, "solved": settings}.items():
        run(model, tmp_path / name, data, **exact, **own)
        errors.append(np.square(logits(tmp_path / name, ids) - logits(model, ids)).sum())
    assert errors[1] < 0.8 * errors[0]


def test_the_guard_is_not_blinded_by_a_sink(tmp_path, out, monkeypatch):
    def exact_for_the_sink_alone(self, weight, W):
        sink = graphs.Builder().table(64)[3]
        noise = np.random.default_rng(0).normal(0, W.std(), W.shape)
        spoiled = W + noise - np.outer(sink, sink @ noise) / (sink @ sink)
        return rtn.quantize(np.float32(spoiled * self.gains[:, None]), Grid(8, 32, False, GRID.scale_type))

    monkeypatch.setattr(solving.SiteSolver, "quantize", exact_for_the_sink_alone)
    model = sink_model(tmp_path / "m")
    report = run(model, out, rows_with_sinks(tmp_path / "d.parquet"), head_bits="float", validate=False)
    assert [reason for shard in report.shards for reason in shard.rounded.values()] == [
        "plain rounding was closer on the tuning tokens"
    ]
