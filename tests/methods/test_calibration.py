from collections import Counter

import numpy as np
import onnx
import pytest

from algorithms.grids.packing import pack_columns
from pipeline import InputError
from shards.runtime import Runner
from shards.solving import SiteSolver
from tests.support import graphs
from tests.support.helpers import RTN, SHORT, decoded, digests, logits, mean_kl, nodes, relative_error, run, write_rows

pytestmark = pytest.mark.usefixtures("short_gate")
UNSEEN = graphs.token_rows(8, 128, seed=9)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_beats_rtn_on_the_saved_model(model, data, tmp_path, bits, symmetric):
    settings = {"bits": bits, "symmetric": symmetric, "head_bits": "float", "accuracy_level": 0, "validate": False}
    run(model, tmp_path / "gptq", data, samples=32, **settings)
    run(model, tmp_path / "rtn", method="rtn", **settings)
    assert mean_kl(model, tmp_path / "gptq", UNSEEN) < 0.5 * mean_kl(model, tmp_path / "rtn", UNSEEN)


def test_an_fp16_model_is_calibrated(tmp_path, data):
    model = graphs.decoder(tmp_path / "m", dtype=np.float16)
    run(model, tmp_path / "gptq", data, samples=32)
    run(model, tmp_path / "rtn", **RTN)
    assert mean_kl(model, tmp_path / "gptq", UNSEEN) < 0.5 * mean_kl(model, tmp_path / "rtn", UNSEEN)


def test_each_row_passes_each_shard_once(model, data, out, monkeypatch):
    passes, original = Counter(), Runner._run

    def counted(self, microbatch, *more):
        passes[self.inputs, microbatch.samples.tobytes()] += 1
        return original(self, microbatch, *more)

    monkeypatch.setattr(Runner, "_run", counted)
    run(model, out, data, validate=False, **SHORT)
    assert list(passes.values()) == [1] * 3 * 5  # four rows run together, and the tuning row alone


def test_workers_and_threads_do_not_change_the_bytes(tmp_path, data):
    model = graphs.decoder(tmp_path / "m", layers=2, hidden=192, inner=1100)
    for name, settings in {"a": {"workers": 1, "threads": 1}, "b": {"workers": 1}, "c": {"workers": 2}}.items():
        run(model, tmp_path / name, data, validate=False, **settings, **SHORT)
    assert digests(tmp_path / "a") == digests(tmp_path / "b") == digests(tmp_path / "c")


def one_site(folder, table):
    return graphs.token_model(folder, lambda b, x: b.linear(x, 64, 64, "w"), table)


@pytest.mark.parametrize("case", ["identical tokens", "dead channel", "no signal"])
def test_a_singular_hessian_matrix_gives_a_sound_result(tmp_path, out, case):
    table = graphs.Builder().table(64)
    if case == "dead channel":
        table[:, 5] = 0
    if case == "no signal":
        table[7] = 0
    model = one_site(tmp_path / "m", table)
    rows = graphs.token_rows(4, 64) if case == "dead channel" else [[7] * 4]
    report = run(model, out, write_rows(tmp_path / "d.parquet", rows), validate=False)
    rounded = [name for shard in report.shards for name in shard.rounded]
    assert rounded == (["w", "head"] if case == "no signal" else [])
    assert np.isfinite(decoded(out)[0]).all()
    assert relative_error(logits(out, UNSEEN[0]), logits(model, UNSEEN[0])) < 0.2


def test_an_infinite_activation_names_the_weight_and_the_sample(tmp_path, out):
    table = graphs.Builder().table(64)
    table[9, 0] = np.inf
    data = write_rows(tmp_path / "d.parquet", [[3, 4], [5, 6], [7, 9], [3, 5]])
    with pytest.raises(InputError, match=r"'table' holds NaN or infinite.*sample 3 makes the input of 'w' \(shard 1\)"):
        run(one_site(tmp_path / "m", table), out, data, head_bits="float", validate=False)
    assert not out.exists()


def test_a_sample_that_overflows_sound_weights_is_blamed(tmp_path, out):
    table = graphs.Builder().table(64)
    table[9, 0] = 1e30
    data = write_rows(tmp_path / "d.parquet", [[3, 4], [5, 6], [7, 9], [3, 5]])
    with pytest.raises(InputError, match=r"^Calibration sample 3 makes the input of 'w'.*Remove that sample"):
        run(one_site(tmp_path / "m", table), out, data, head_bits="float", validate=False)


@pytest.mark.parametrize("settings", [{}, {"schedule": "sequential"}, {"method": "static"}, {"method": "smoothquant"}])
def test_a_nan_in_a_weight_is_blamed_on_the_weight(tmp_path, data, out, settings):
    def spoiled(b, x):
        W = b.matrix(64, 64)
        W[3, 3] = np.nan
        return b.linear(b.op("Tanh", b.op("MatMul", x, b.constant(W, "spoiled"))), 64, 64)

    with pytest.raises(InputError, match="The weight 'spoiled' holds NaN"):
        run(graphs.token_model(tmp_path / "m", spoiled), out, data, **SHORT, **settings)


def test_feeds_are_derived_from_token_ids_and_a_cached_step_is_checked(tmp_path, data, out):
    validation = run(graphs.plain_attention(tmp_path / "m"), out, data, **SHORT).validation
    assert validation.decode_check == "cached steps against a full pass"
    assert validation.decode_kl < 1e-3


def shared_product(b, x):
    scaled = b.op("Mul", x, b.op("Add", b.constant(1.0), b.constant(b.uneven(64))))
    return b.op("Add", b.linear(scaled, 64, 64), scaled)


def shared_norm_weight(b, x):
    weight = b.constant(b.uneven(64))
    return b.op("Mul", b.linear(b.op("Mul", x, weight), 64, 64), weight)


def norm_with_another_reader(b, x):
    normed = b.op("LayerNormalization", x, b.uneven(64), b.uneven(64))
    return b.op("Add", b.linear(normed, 64, 64), normed)


MODELS = {
    "x * (1 + g) with another reader": lambda folder: graphs.token_model(folder, shared_product),
    "a shared norm weight": lambda folder: graphs.token_model(folder, shared_norm_weight),
    "a norm with another reader": lambda folder: graphs.token_model(folder, norm_with_another_reader),
    "grouped queries": lambda folder: graphs.decoder(folder, fused=False),
    "grouped queries, fused": graphs.decoder,
    "a norm with a bias": graphs.plain_attention,
}


@pytest.mark.parametrize("method", ["gptq", "awq"])
@pytest.mark.parametrize("name", MODELS)
def test_with_rounding_off_the_equalized_graph_equals_the_original(tmp_path, data, out, monkeypatch, name, method):
    exact, original = {}, SiteSolver.quantize

    def recorded(self, weight, W):
        result = original(self, weight, W)
        assert np.ptp(self.gains) > 0.05
        exact[pack_columns(result.codes.reshape(-1, W.shape[1]), 4).tobytes()] = W * self.gains[:, None]
        return result

    monkeypatch.setattr(SiteSolver, "quantize", recorded)
    monkeypatch.setattr("shards.solving.guarded", lambda site, solved, *observers: solved)
    model = MODELS[name](tmp_path / "m")
    run(model, out, data, method=method, head_bits="float", validate=False, **SHORT)
    unrounded = onnx.load(out / "model.onnx")
    tensors = {tensor.name: tensor for tensor in unrounded.graph.initializer}
    for node in unrounded.graph.node:
        if node.op_type == "MatMulNBits":
            codes = tensors[node.input[1]]
            codes.CopyFrom(onnx.numpy_helper.from_array(exact.pop(codes.raw_data), codes.name))
            node.CopyFrom(onnx.helper.make_node("MatMul", node.input[:2], node.output))
    assert not exact
    assert relative_error(logits(unrounded, UNSEEN[0]), logits(model, UNSEEN[0])) < 1e-4


def test_only_the_attention_output_needs_a_new_mul(model, data, out):
    run(model, out, data, validate=False, **SHORT)
    assert len(nodes(out, "Mul")) - len(nodes(model, "Mul")) == 3
