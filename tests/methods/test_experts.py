"""Each expert is calibrated on its own tokens, in an MoE node or as MatMuls of its own."""

import tracemalloc

import numpy as np
import onnx
import pytest

from pipeline import GateError, building
from pipeline.storage.folders import LocalFolder
from shards.experts import runner
from shards.experts.mixture import Mixture
from shards.graph import onnx_graph
from shards.tensors import Reader
from tests.support import graphs
from tests.support.helpers import RTN, SHORT, digests, mean_kl, nodes, relative_error, run, session

pytestmark = pytest.mark.usefixtures("short_gate")
ROWS = graphs.token_rows(4, 64)
SWIGLU = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}


FORMS = [{}, {"normalize_routing_weights": 0}, {"k": 1}]
GPT_OSS = {"has_biases": True, "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


def mixed(b, x, count=4, inner=96, bias=0.0, has_biases=False, **form):
    x = b.op("Mul", x, b.uneven(64))
    scores = b.op("Add", b.op("Reshape", b.linear(x, 64, count, "router"), [-1, count]), np.zeros(count) + bias)
    shapes = ((count, 2 * inner, 64), (count, 2 * inner), (count, 64, inner), (count, 64))
    tensors = [b.random.normal(0, 0.1, shape) * (len(shape) == 3 or has_biases) for shape in shapes]
    return b.op("MoE", x, scores, *tensors, domain="com.microsoft", **SWIGLU | form)


def fused(folder, **form):
    return graphs.token_model(folder, lambda b, x: mixed(b, x, **form))


def with_router_bias(model, bias):
    """In place of its reverse."""
    proto = onnx.load(model / "model.onnx")
    tensor = next(each for each in proto.graph.initializer if each.raw_data == np.float32(bias[::-1]).tobytes())
    tensor.raw_data = np.float32(bias).tobytes()
    return proto


@pytest.mark.parametrize("form", [*FORMS, GPT_OSS], ids=str)
def test_our_arithmetic_is_the_runtimes(tmp_path, form):
    b = graphs.Builder()
    b.output(mixed(b, b.input("x", ["tokens", 64]), **form), "y", ["tokens", 64])
    node = b.nodes[-2]
    b.output(node.input[0], "tokens", ["tokens", 64])
    b.output(node.input[1], "scores", ["tokens", 4])
    expected, tokens, scores = session(b.save(tmp_path)).run(
        None, {"x": b.random.standard_normal((50, 64), np.float32)}
    )
    (mixture,) = filter(None, map(Mixture.of, onnx_graph.load((tmp_path / "model.onnx").read_bytes(), "model").graph))
    assert relative_error(mixture.mix(tokens, scores, Reader(LocalFolder(tmp_path)), 2), expected) < 1e-5


@pytest.mark.parametrize(("method", "form"), [("gptq", {}), ("gptq", GPT_OSS), ("awq", {})], ids=str)
def test_calibrated_experts_beat_rounded_ones_and_their_tokens_are_counted(tmp_path, data, out, method, form):
    model, settings = fused(tmp_path / "m", **form), {"head_bits": "float", "accuracy_level": 0, "validate": False}
    report = run(model, out, data, method=method, **SHORT | settings)
    run(model, tmp_path / "rtn", method="rtn", **settings)
    assert mean_kl(model, out, ROWS) < {"gptq": 0.5, "awq": 0.9}[method] * mean_kl(model, tmp_path / "rtn", ROWS)
    up, down = (counts for shard in report.shards for counts in shard.expert_tokens.values())
    assert up == down and len(set(up)) == 4
    assert sum(up) == 2 * max(count for shard in report.shards for count in shard.tokens.values())


def separate(b, x, bias):
    rows = total = b.op("Reshape", b.op("Mul", x, b.uneven(64)), [-1, 64])
    _, chosen = b.op("TopK", b.op("Add", b.linear(rows, 64, 2, "router"), bias), [1], outputs=2)
    for expert in range(2):
        where = b.op("Transpose", b.op("NonZero", b.op("Equal", b.op("Reshape", chosen, [-1]), [expert])))
        total = b.op("ScatterND", total, where, b.linear(b.op("GatherND", rows, where), 64, 64, f"expert{expert}"))
    return b.op("Reshape", total, b.op("Shape", x))


@pytest.mark.parametrize("body", [separate, lambda b, x, bias: mixed(b, x, 2, bias=bias, k=1)], ids=["apart", "fused"])
def test_an_expert_with_no_tokens_leans_on_the_others(tmp_path, data, body):
    def layer(b, x):
        for bias in (np.array([100.0, 0]), None):  # shapes that come round again mark a layer
            x = b.op("Add", x, b.op("Mul", b.linear(b.linear(x, 64, 32), 32, 64), 0.01))
            x = x if bias is None else body(b, x, bias)
        return x

    model = graphs.token_model(tmp_path / "m", layer)
    divergences = []
    for method in ("gptq", "rtn"):
        run(model, tmp_path / method, data, method=method, head_bits="float", accuracy_level=0, validate=False, **SHORT)
        # All tokens now go to the expert that had none.
        divergences.append(mean_kl(*(with_router_bias(each, [0, 100]) for each in (model, tmp_path / method)), ROWS))
    assert divergences[0] < 0.6 * divergences[1]


@pytest.mark.parametrize("level", [0, 4])
def test_qmoe_runs_at_the_accuracy_level_asked_for(tmp_path, out, level):
    run(fused(tmp_path / "m"), out, accuracy_level=level, **RTN)
    assert [onnx.helper.get_node_attr_value(node, "accuracy_level") for node in nodes(out, "QMoE")] == [level]


@pytest.mark.parametrize("method", ["gptq", "rtn"])
def test_the_gate_probes_experts(tmp_path, data, out, monkeypatch, method):
    model, stitch = fused(tmp_path / "m"), building.stitch
    assert run(model, tmp_path / "sound", data, method=method, **SHORT).status == "passed"

    def damaging(*arguments):
        """Every stored byte stays right, so only running the node shows it."""
        files, path = stitch(*arguments), arguments[-2].path / "model.onnx"
        proto = onnx.load(path, load_external_data=False)
        next(node for node in proto.graph.node if node.op_type == "QMoE").attribute.append(
            onnx.helper.make_attribute("activation_beta", 0.5)
        )
        onnx.save(proto, path)
        return files

    monkeypatch.setattr(building, "stitch", damaging)
    with pytest.raises(GateError, match="is damaged"):
        run(model, out, data, method=method, max_kl=100, **SHORT)


def test_a_few_experts_are_in_memory_at_a_time_and_give_the_same_bytes(tmp_path, data, out, monkeypatch):
    count, inner = 64, 256
    model, settings = fused(tmp_path / "m", count=count, inner=inner), {"samples": 2, "seq_len": 128, "validate": False}
    run(model, tmp_path / "held", data, **settings)
    monkeypatch.setattr(runner, "HELD_BYTES", 0)
    tracemalloc.start()
    try:
        run(model, out, data, workers=1, threads=1, **settings)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < count * 3 * inner * 64 * 4 * 0.7
    assert digests(out) == digests(tmp_path / "held")
