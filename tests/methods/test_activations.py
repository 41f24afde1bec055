"""The methods that quantize activations, judged by running what they write."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from pipeline import InputError, Job
from tests.support import graphs, integer_graphs, weight_forms
from tests.support.helpers import SHORT, digests, mean_kl, nodes, relative_error, run, session
from tests.support.integer_graphs import feeds, kernels, with_body

pytestmark = pytest.mark.usefixtures("short_gate")
PICTURES, UNSEEN = feeds(48, 3, 16, 16), graphs.token_rows(2, 128, seed=9)
FLOAT_PRODUCTS = {"Conv", "FusedConv", "FusedGemm", "FusedMatMul", "Gemm", "MatMul"}
FORMATS = ["qdq", "qoperator"]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return integer_graphs.convolutional(tmp_path_factory.mktemp("network"))


def error_of(model, out, *shape, optimized=True, dtype=np.float32):
    x = np.concatenate([feed["x"] for feed in feeds(8, *shape, seed=5, dtype=dtype)])
    return relative_error(session(out, optimized).run(None, {"x": x})[0], session(model).run(None, {"x": x})[0])


def reasons(report):
    return {node.operator: node.reason for node in report.activations.float_nodes}


@pytest.mark.parametrize("form", FORMATS)
def test_a_convolutional_network_runs_on_integer_kernels_from_end_to_end(network, out, form):
    report = run(network, out, PICTURES, method="static", format=form)
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    used = kernels(out)
    assert not used.keys() & {*FLOAT_PRODUCTS, "Relu", "Clip", "Sigmoid", "LeakyRelu", "Mul", "Concat", "AveragePool"}
    assert (used["QLinearConv"], used["QuantizeLinear"], used["DequantizeLinear"]) == (5, 1, 0)
    assert error_of(network, out, 3, 16, 16) < 0.04
    assert error_of(network, out, 3, 16, 16, optimized=False) < 0.04
    assert (report.settings["bits"], report.activations.integer_share) == (8, 1)
    assert report.validation.outputs.snr_db > 28
    stored = onnx.load(out / "model.onnx").graph.initializer
    assert sum(tensor.data_type == onnx.TensorProto.INT32 for tensor in stored) >= 6
    assert {tensor.name for tensor in stored if len(tensor.dims) > 1 and tensor.data_type == 1} == set()


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({"activations": "int8", "ranges": "entropy"}, 0.1),
        ({"activations": "int8", "symmetric": True, "format": "qoperator", "ranges": "percentile"}, 0.06),
        ({"target": "tensorrt", "ranges": "minmax"}, 0.06),
        ({"weight_type": "uint8", "per_channel": False, "format": "qoperator"}, 0.06),
        ({"per_channel": False, "operators": "all"}, 0.06),
        ({"activations": "uint16"}, 0.02),
        ({"activations": "int16", "symmetric": True}, 0.02),
        ({"activations": "fp8"}, 0.15),
        ({"method": "dynamic"}, 0.04),
        ({"method": "dynamic", "weight_type": "uint8", "per_channel": False}, 0.04),
    ],
    ids=str,
)
def test_each_type_and_range_gives_a_model_that_agrees(network, out, settings, limit):
    run(network, out, PICTURES, **{"method": "static"} | settings)
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    assert 0 < error_of(network, out, 3, 16, 16) < limit
    if settings.get("method") == "dynamic":
        assert (len(nodes(out, "ConvInteger")), len(nodes(out, "MatMulInteger"))) == (5, 2)
        return
    types = {tensor.name: tensor.data_type for tensor in onnx.load(out / "model.onnx").graph.initializer}
    name = settings.get("activations", "int8" if "target" in settings else "uint8").replace("fp8", "float8e4m3fn")
    assert {types[node.input[2]] for node in nodes(out, "QuantizeLinear")} == {getattr(onnx.TensorProto, name.upper())}


@pytest.mark.parametrize("settings", [{"format": "qdq"}, {"format": "qoperator"}, {"method": "dynamic"}], ids=str)
def test_an_fp16_model_stays_fp16_at_its_ends(tmp_path, out, settings):
    model = integer_graphs.convolutional(tmp_path / "m", np.float16, opset=12)
    run(model, out, feeds(32, 3, 16, 16, dtype=np.float16), **{"method": "static"} | settings)
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    assert error_of(model, out, 3, 16, 16, dtype=np.float16) < 0.05


@pytest.mark.parametrize("form", FORMATS)
def test_an_override_keeps_any_node_in_float(network, out, form):
    overrides = ["Sigmoid:float", "leaky:float", "MaxPool:float", "Clip:float"]
    report = run(network, out, PICTURES, method="static", format=form, override=overrides)
    assert reasons(report)["Sigmoid"] == "--override keeps it in float"
    assert "leaky" in [weight.name for weight in report.float_weights]
    assert "Sigmoid" not in report.activations.operators
    assert [node.input[1] for node in nodes(out, "Conv")].count("leaky") == 1
    assert len(nodes(out, "Sigmoid")) == len(nodes(out, "Clip")) == 1
    assert report.activations.integer_share < 0.7
    assert error_of(network, out, 3, 16, 16) < 0.04


def test_the_bytes_do_not_depend_on_workers_and_a_rerun_measures_nothing(network, tmp_path):
    run(network, tmp_path / "a", PICTURES, method="static", workers=1, threads=2, validate=False, samples=32)
    run(network, tmp_path / "b", PICTURES[:32][::-1], method="static", workers=2, threads=1, validate=False)
    again = run(network, tmp_path / "a", PICTURES, method="static", samples=32)
    assert digests(tmp_path / "a") == digests(tmp_path / "b")
    assert all(shard.resumed for shard in again.shards)


def attention(b, x, mask=None):
    q, k, v = (b.linear(x, 16, 16) for _ in range(3))
    scores = b.op("Mul", b.op("MatMul", q, b.op("Transpose", k, perm=[0, 2, 1])), 0.25)
    return b.op("MatMul", b.op("Softmax", scores if mask is None else b.op("Add", scores, mask)), v)


@pytest.mark.parametrize("form", FORMATS)
def test_attention_scores_are_quantized_only_when_asked_and_never_when_masked(tmp_path, form):
    model, rows = with_body(tmp_path / "m", attention, (6, 16), (6, 16)), feeds(64, 6, 16)
    assert run(model, tmp_path / "a", rows, method="static", format=form).activations.operators == {"MatMul": 3}
    run(model, tmp_path / "b", rows, method="static", format=form, operators="all")
    assert (kernels(tmp_path / "b")["QLinearSoftmax"], kernels(tmp_path / "b")["QLinearMatMul"]) == (1, 5)
    assert error_of(model, tmp_path / "a", 6, 16) < error_of(model, tmp_path / "b", 6, 16) < 0.08

    causal = with_body(
        tmp_path / "c", lambda b, x: attention(b, x, np.triu(np.full((6, 6), -1e9), 1)), (6, 16), (6, 16)
    )
    report = run(causal, tmp_path / "d", rows, method="static", format=form, operators="all")
    assert reasons(report) == dict.fromkeys(["Add", "Softmax"], "masked scores do not fit a range")
    assert error_of(causal, tmp_path / "d", 6, 16) < 0.08


@pytest.mark.parametrize("settings", [{"format": "qdq"}, {"format": "qoperator"}, {"method": "dynamic"}], ids=str)
def test_fused_attention_becomes_qattention_unless_it_has_no_such_form(tmp_path, out, settings):
    def body(b, x):
        for more in ({"unidirectional": 1}, {"qkv_hidden_sizes": [16, 16, 16]}):
            x = b.op(
                "Attention", x, b.matrix(16, 48), b.random.normal(size=48), num_heads=2, domain="com.microsoft", **more
            )
        return x

    model = with_body(tmp_path / "m", body, (6, 16), (6, 16))
    report = run(model, out, feeds(64, 6, 16), **{"method": "static"} | settings)
    assert (len(nodes(out, "QAttention")), len(nodes(out, "Attention"))) == (1, 1)
    assert any("QAttention cannot" in weight.reason for weight in report.float_weights)
    assert error_of(model, out, 6, 16) < 0.05


@pytest.mark.parametrize("form", FORMATS)
def test_argmax_reads_codes(tmp_path, out, form):
    def body(b, x):
        return b.op("Cast", b.op("ArgMax", b.op("Conv", x, b.random.normal(size=(5, 4, 1))), axis=1), to=1)

    model, rows = with_body(tmp_path / "m", body, (4, 200), (1, 200)), feeds(8, 4, 200)
    run(model, out, rows, method="static", format=form, validate=False)
    assert "DequantizeLinear" not in kernels(out)
    assert (session(out).run(None, rows[0])[0] == session(model).run(None, rows[0])[0]).mean() > 0.95


def test_a_dead_channel_keeps_its_bias_and_one_that_int32_cannot_hold_stays_float(tmp_path, out):
    def body(b, x):
        dead, tiny = b.matrix(16, 16) * np.r_[0, 1e-30, np.ones(14)], b.constant(b.matrix(16, 16) * 1e-9, "tiny")
        return b.op("Sub", b.op("Gemm", x, dead, np.full(16, 1.3)), b.op("Gemm", x, tiny, np.ones(16)))

    model = with_body(tmp_path / "m", body, (16,), (16,))
    report = run(model, out, feeds(64, 16), method="static")
    assert reasons(report) == {"Gemm": "its bias does not fit int32"}
    assert "tiny" in [weight.name for weight in report.float_weights]
    assert session(out).run(None, feeds(1, 16)[0])[0][0, :2] == pytest.approx(0.3, abs=1e-4)


def test_a_sample_that_makes_nan_is_named(tmp_path, out):
    model = with_body(tmp_path / "m", lambda b, x: b.linear(b.op("Sqrt", x), 16, 16), (16,), (16,))
    rows = [{"x": np.full((1, 16), value, np.float32)} for value in (1, 2, -1, 3)]
    with pytest.raises(InputError, match="sample 3 makes"):
        run(model, out, rows, method="static", validate=False)


def test_smoothing_folds_a_loud_channel_into_the_norm_and_beats_plain_ranges(tmp_path, data):
    def body(b, x):
        loudness = np.r_[40, np.ones(63)]
        return b.op("MatMul", b.op("LayerNormalization", x, loudness), b.matrix(64, 64) / loudness[:, None])

    model = graphs.token_model(tmp_path / "m", body)
    for method in ("static", "smoothquant"):
        run(model, tmp_path / method, data, method=method, head_bits="float", **SHORT)
    assert mean_kl(model, tmp_path / "smoothquant", UNSEEN) < 0.2 * mean_kl(model, tmp_path / "static", UNSEEN)
    assert not nodes(tmp_path / "smoothquant", "Mul")


def test_a_smoothed_decoder_runs_on_integer_kernels_and_steps_from_its_cache(model, data, out):
    report = run(model, out, data, method="smoothquant", **SHORT)
    assert report.validation.decode_kl < 0.01
    assert mean_kl(model, out, UNSEEN) < 0.03
    assert kernels(out)["MatMulIntegerToFloat"] == 15


def test_smoothing_in_standard_operators_fuses_into_integer_kernels(tmp_path, data, out):
    model = graphs.plain_attention(tmp_path / "m")
    run(model, out, data, method="smoothquant", format="qdq", **SHORT)
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    assert kernels(out)["MatMulIntegerToFloat"] == 4
    assert mean_kl(model, out, UNSEEN) < 0.01


def test_a_site_that_does_not_fit_8_bits_stays_weight_only(tmp_path, data, out):
    def body(b, x):  # one token in the table is a thousand times the others, in every channel
        return b.op("Add", b.op("Tanh", b.linear(x, 64, 64, "loud")), b.linear(b.op("Tanh", x), 64, 64, "calm"))

    table = np.random.default_rng(0).normal(size=(graphs.VOCABULARY, 64))
    table[graphs.token_rows(1, 128)[0][5]] *= 1000
    model = graphs.token_model(tmp_path / "m", body, table)
    found = run(model, out, data, method="smoothquant", strength=0.6, head_bits="float", **SHORT).activations
    assert list(found.weight_only) == ["loud"]
    assert "squared error" in found.weight_only["loud"]
    assert found.weight_only["loud"] in (out / "report.html").read_text()
    assert (found.integer_share, found.smoothing["calm"].strength) == (0.5, 0.6)
    assert mean_kl(model, out, UNSEEN) < 0.01


@pytest.mark.parametrize("method", ["smoothquant", "static", "dynamic"])
@pytest.mark.parametrize("name", ["Gemm", "one weight twice", "fused experts", "a merged decoder"])
def test_other_forms_of_graph(tmp_path, data, out, name, method):
    model = weight_forms.FORMS[name](tmp_path / "m")
    report = run(model, out, data, method=method, **SHORT)
    assert report.validation.kl < 0.02
    assert report.output_bytes < 0.6 * report.source_bytes


ON_THIS_PROCESSOR = """
import sys, numpy as np, shards, onnxruntime
x = {"x": np.load(sys.argv[1])}
np.save(sys.argv[1], [onnxruntime.InferenceSession(path).run(None, x)[0] for path in sys.argv[2:]])
"""


def test_the_default_weights_do_not_saturate_on_AVX2(tmp_path):
    if not (shutil.which("valgrind") and platform.machine() == "x86_64"):
        pytest.skip("needs valgrind on x86-64, which presents a processor with AVX2 and without VNNI")

    def body(b, x):  # large weights of one sign meet large activations
        for shape in ((16, 3, 3, 3), (16, 16, 3, 3)):
            x = b.op("Conv", x, b.random.uniform(0, 1, shape) ** 3)
        return b.op("MatMul", b.op("Flatten", x), b.random.uniform(0, 1, (64, 16)) ** 3)

    model, rows = with_body(tmp_path / "m", body, (3, 6, 6), (16,)), [{"x": 20 + row["x"]} for row in feeds(8, 3, 6, 6)]
    run(model, tmp_path / "safe", rows, method="static", validate=False)
    run(model, tmp_path / "full", rows, method="static", validate=False, weight_type="int8")
    np.save(file := tmp_path / "x.npy", rows[0]["x"])
    paths = [tmp_path / name / "model.onnx" for name in ("safe", "full")]
    subprocess.run(["valgrind", "--tool=none", "-q", sys.executable, "-c", ON_THIS_PROCESSOR, file, *paths], check=True)
    (safe, full), expected = np.load(file), session(model).run(None, rows[0])[0]
    assert relative_error(safe, session(paths[0]).run(None, rows[0])[0]) < 1e-5
    assert relative_error(safe, expected) < 0.01 < relative_error(full, expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "static", "bits": 4}, "Use --bits 8"),
        ({"method": "static", "format": "nbits"}, "Use --format qdq or qoperator"),
        ({"format": "qoperator"}, "Use --format nbits or qdq"),
        ({"ranges": "entropy"}, "--ranges needs --method static"),
        ({"method": "static", "strength": 0.5}, "--strength needs --method smoothquant"),
        ({"method": "smoothquant", "strength": 1.5}, "--strength cannot be"),
        ({"method": "static", "activations": "fp8", "format": "qoperator"}, "needs --format qdq"),
        ({"method": "static", "percentile": 99}, "needs --ranges percentile"),
        ({"method": "static", "target": "tensorrt", "activations": "uint8"}, "Use --activations int8 or fp8"),
        ({"method": "dynamic", "target": "tensorrt"}, "needs --target cpu"),
        ({"method": "static", "budget_bits": 6}, "has one width"),
        ({"method": "static", "operators": "Conv,Erf"}, "cannot have 'Erf'"),
        ({"method": "static", "operators": "Softmax"}, "No weight can be quantized"),
        ({"method": "static", "override": "nothing:float"}, "matches no weight"),
        ({"method": "static", "activations": "uint16", "opset": 17}, "need opset 21"),
    ],
    ids=str,
)
def test_settings_that_do_not_go_together_are_refused_before_any_work(network, out, settings, message):
    with pytest.raises(InputError, match=message):
        run(network, out, PICTURES, **settings)
    assert not list(out.parent.rglob("*.done"))


def test_each_method_has_its_own_defaults():
    jobs = [Job("m", "o", None, None, method) for method in ("gptq", "smoothquant", "static", "dynamic")]
    assert [(job.bits, job.format) for job in jobs] == [(4, "nbits"), (8, "qoperator"), (8, "qdq"), (8, "qoperator")]
