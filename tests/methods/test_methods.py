from collections import Counter

import numpy as np
import pytest

from algorithms.grids.grid import Grid, Quantized
from algorithms.methods import awq, gptq, hqq, kquant, rtn
from algorithms.solver import fitting
from algorithms.statistics.hessian import Hessian
from pipeline import InputError, Job
from shards.packing import packer_for, unpacked
from shards.runtime import Runner
from shards.spec import Weight
from shards.tensors import TensorRef
from tests.support import graphs
from tests.support.helpers import (
    SHORT,
    decoded,
    digests,
    initializer,
    logits,
    mean_kl,
    nodes,
    relative_error,
    run,
    write_rows,
)
from tests.support.sites import FP32, problem

pytestmark = pytest.mark.usefixtures("short_gate")
UNSEEN = graphs.token_rows(8, 128, seed=9)
EXACT = {"head_bits": "float", "accuracy_level": 0, "validate": False}


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_every_method_runs_at_every_width_and_calibration_pays(model, data, tmp_path, bits):
    kls = {}
    for name in ("sequential", "gptq", "awq", "rtn", "kquant", "hqq"):
        settings = {"schedule": name} if name == "sequential" else {"method": name}
        run(model, tmp_path / name, data, samples=32, bits=bits, **settings, **EXACT)
        kls[name] = mean_kl(model, tmp_path / name, UNSEEN)
    assert kls["sequential"] < kls["gptq"] < kls["awq"] < min(kls["rtn"], kls["kquant"], kls["hqq"])
    assert max(kls["kquant"], kls["hqq"]) < 1.2 * kls["rtn"]


@pytest.mark.parametrize("seed", range(12))
def test_the_searches_without_data_beat_rounding(seed):
    random = np.random.default_rng(seed)
    k, n, bits, block = int(random.integers(40, 300)), 200, (2, 4, 8)[seed % 3], int(random.choice([16, 32, 128]))
    W, grid = random.normal(size=(k, n)).astype(np.float32), Grid(bits, block, bool(seed % 2), FP32)
    plain, *searched = (relative_error(method.quantize(W, grid).values(k), W) for method in (rtn, kquant, hqq))
    assert max(searched) < plain
    assert relative_error(hqq.quantize(W, Grid(bits, block, False, FP32, float_zeros=True)).values(k), W) < searched[1]


@pytest.mark.parametrize("method", ["hqq", "gptq"])
@pytest.mark.parametrize(("bits", "dtype"), [(2, np.float32), (4, np.float16)])
def test_float_zero_points_run_as_solved(tmp_path, data, out, method, bits, dtype):
    model = graphs.decoder(tmp_path / "m", layers=1, inner=72, dtype=dtype)
    report = run(model, out, data, method=method, bits=bits, zero_points="float", max_kl=9, **SHORT)
    assert [check.passed for check in report.validation.shard_checks] == [True, True]


@pytest.mark.parametrize("form", ["nbits", "qdq"])
def test_two_bits_give_the_same_numbers_in_both_formats(tmp_path, out, form):
    model = graphs.token_model(tmp_path / "m", lambda b, x: b.linear(b.linear(x, 64, 76), 76, 64))
    run(model, tmp_path / "nbits", method="rtn", bits=2, **EXACT)
    run(model, out, method="rtn", bits=2, format=form, **EXACT)
    first, second = decoded(tmp_path / "nbits")
    table, head = (initializer(model, name) for name in ("table", "head"))
    assert relative_error(logits(out, UNSEEN[0]), table[UNSEEN[0]] @ first @ second @ head) < 1e-5


def test_a_shape_that_the_runtime_misreads_in_two_bit_qdq_stays_float(tmp_path, out):
    model = graphs.token_model(
        tmp_path / "m", lambda b, x: b.linear(b.linear(b.linear(x, 64, 64), 64, 77, "w"), 77, 64)
    )
    report = run(model, out, method="rtn", bits=2, format="qdq", **EXACT)
    assert "multiples of 4" in next(weight.reason for weight in report.float_weights if weight.name == "w")
    assert relative_error(logits(out, UNSEEN[0]), logits(out, UNSEEN[0], optimized=False)) < 1e-5


@pytest.mark.parametrize("seed", range(12))
def test_packing_can_be_undone(seed):
    random = np.random.default_rng(seed)
    k, n = map(int, random.integers(1, 90, 2))
    grid = Grid((2, 4, 8)[seed % 3], 16, bool(seed % 2), np.dtype(random.choice([np.float16, np.float32])))
    weight = Weight(TensorRef("w", FP32, (k, n), 4 * k * n), False, grid, "qdq" if seed < 6 else "nbits")
    quantized, packer = rtn.quantize(random.normal(size=(k, n)), grid), packer_for(weight)
    packer.put(quantized)
    raw = {part: array.reshape(-1).view(np.uint8) for part, array in packer.parts().items()}
    assert np.array_equal(unpacked(weight, raw), quantized.values(k))


def test_a_hessian_matrix_gives_output_errors_and_weighs_first_tokens():
    X, _, E = problem(0, 700, 5, tokens=30)
    hessian = Hessian(700)
    hessian.add(X, [20, 10])
    weights = np.ones((30, 1))
    weights[[0, 20], 0] = 11, 6
    np.testing.assert_allclose(hessian.losses(E), (weights * (X @ E) ** 2).sum(axis=0), rtol=1e-3)
    np.testing.assert_allclose(hessian.energy, (X**2).sum(axis=0), rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_awq_searches_no_more_for_more_tokens_or_another_type(tmp_path, monkeypatch, dtype):
    work, search, forward = Counter(), fitting.Fitter.fit, Runner._run
    monkeypatch.setattr(
        fitting.Fitter, "fit", lambda self, W, *more: work.update(weights=W.size) or search(self, W, *more)
    )
    monkeypatch.setattr(
        Runner, "_run", lambda self, fed, *more: work.update(tokens=fed.samples.size) or forward(self, fed, *more)
    )
    model, found = graphs.decoder(tmp_path / "m", layers=1, dtype=dtype), []
    for samples in (8, 128):
        data = write_rows(tmp_path / "d.parquet", graphs.token_rows(samples, 64))
        run(model, tmp_path / str(samples), data, method="awq", workers=1, **EXACT)
        found.append((work.pop("weights"), work.pop("tokens") / (samples * 64)))
    assert found[0] == found[1]
    assert found[0][1] <= 3  # each row passes each shard once at most


def test_awq_sees_an_outlier_in_whichever_row_it_is(tmp_path):
    table = graphs.Builder().table(64)
    table[3, 5] = 300
    model = graphs.token_model(tmp_path / "m", lambda b, x: b.linear(x, 64, 64, "w"), table)
    rows = [[4, 3, *range(10, 48)], [*range(50, 55)]]
    for name, ordered in {"a": rows, "b": rows[::-1]}.items():
        report = run(model, tmp_path / name, write_rows(tmp_path / "d.parquet", ordered), method="awq", **EXACT)
        assert (report.calibration.tokens, report.shards[0].tokens) == (45, {"w": 45})
    assert digests(tmp_path / "a") == digests(tmp_path / "b")
    assert initializer(tmp_path / "b", "w.equalizer").argmin() == 5


@pytest.mark.parametrize("settings", [{}, {"method": "awq"}, {"schedule": "sequential"}], ids=str)
def test_a_site_that_is_worse_than_rounding_is_rounded(model, data, out, tmp_path, monkeypatch, settings):
    solver = awq.Solver if "method" in settings else gptq.Solver
    original = solver.quantize

    def spoiled(self, W, *more):
        result = original(self, W, *more)
        return Quantized(result.codes, result.scales * 2, result.zeros) if len(W) == 160 else result

    monkeypatch.setattr(solver, "quantize", spoiled)
    report = run(model, out, data, **settings, **SHORT)
    assert (report.calibration.rows, report.tuning.rows) == (8, 1)
    for shard in report.shards[:3]:
        assert shard.rounded == {shard.weights[-1]: "plain rounding was closer on the tuning tokens"}
        assert [found.error < found.rounding_error for found in shard.results.values()] == [True] * 4 + [False]
    run(model, tmp_path / "rtn", method="rtn", validate=False)
    assert np.array_equal(decoded(out)[4], decoded(tmp_path / "rtn")[4])


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_is_calibrated_and_a_tied_table_still_serves_lookups(tmp_path, data, tied):
    model = graphs.decoder(tmp_path / "m", layers=1, tied=tied)
    reports = {
        method: run(model, tmp_path / method, data, method=method, bits=8, head_bits=4, samples=32)
        for method in ("gptq", "rtn")
    }
    head = reports["gptq"].shards[-1].results["head"]
    assert head.error < 0.8 * head.rounding_error
    assert reports["gptq"].validation.kl < reports["rtn"].validation.kl
    assert len(nodes(tmp_path / "gptq", "GatherBlockQuantized")) == 1
    if tied:
        table = initializer(model, "head")
        ours, plain = (relative_error(decoded(tmp_path / method)[-1], table) for method in reports)
        assert ours < 1.15 * plain


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "awq", "schedule": "sequential"}, "needs --method gptq"),
        ({"zero_points": "float", "bits": 8}, "2 or 4 bits"),
        ({"zero_points": "float", "target": "webgpu"}, "cannot run zero_points"),
        ({"bits": 2, "target": "dml"}, "cannot run bits 2"),
        ({"budget_bits": 5, "target_kl": 0.1}, "Use one"),
        ({"budget_bits": 5, "target": "tensorrt"}, "needs two widths"),
    ],
)
def test_settings_that_cannot_go_together_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Job("model", "out", **settings)
