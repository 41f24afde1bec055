"""The ways in which exporters write weights, experts, branches, caches and 16-bit types."""

import json
import shutil

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

from shards.passes.to_fp32 import BF16, widen
from tests.support import graphs
from tests.support.helpers import SHORT, logits, mean_kl, nodes, relative_error, run, session
from tests.support.weight_forms import FORMS, merged

pytestmark = pytest.mark.usefixtures("short_gate")
UNSEEN = graphs.token_rows(4, 128, seed=9)
EXACT = {"head_bits": "float", "accuracy_level": 0}


@pytest.mark.parametrize("form", ["nbits", "qdq"])
@pytest.mark.parametrize("name", FORMS)
def test_every_weight_is_quantized_and_gptq_has_the_lower_error(tmp_path, data, name, form):
    model = FORMS[name](tmp_path / "m")
    for method in ("rtn", "gptq"):
        report = run(model, tmp_path / method, data, method=method, format=form, **EXACT, **SHORT)
    stayed = [weight for weight in report.float_weights if np.prod(weight.shape) > 1000]
    assert [weight.reason.startswith("--head-bits") for weight in stayed] == [True, True]
    assert report.output_bytes < report.source_bytes
    assert mean_kl(model, tmp_path / "gptq", UNSEEN) < mean_kl(model, tmp_path / "rtn", UNSEEN) < 0.1


def test_both_branches_use_one_packed_weight(tmp_path, data, out):
    report = run(merged(tmp_path / "m"), out, data, **SHORT)
    (switch,) = nodes(out, "If")
    used = [[node.input[1] for node in branch.g.node if node.op_type == "MatMulNBits"] for branch in switch.attribute]
    assert used[0] == used[1]
    assert used[0][0] == "w.codes"
    assert "w" not in [tensor.name for tensor in onnx.load(out / "model.onnx").graph.initializer]
    assert report.validation.decode_kl < 1e-3


@pytest.mark.parametrize("fits", [True, False], ids=["whole", "shard by shard"])
def test_an_encoder_and_its_decoder_are_calibrated_together(tmp_path, data, request, fits):
    if not fits:
        request.getfixturevalue("no_room")
    folder = merged(tmp_path / "m", with_encoder=True)
    (folder / "model.onnx").rename(folder / "decoder_model_merged.onnx")
    (folder / "config.json").write_text(json.dumps({"decoder_start_token_id": 0}))
    b = graphs.Builder(seed=1)  # its tensors have the decoder's names
    x = b.op("Gather", b.constant(b.table(64), "table"), b.input("input_ids", ["batch", "length"], np.int64))
    b.output(b.linear(x, 64, 64, "w"), "last_hidden_state", ["batch", "length", 64])
    shutil.copy(b.save(tmp_path / "e", save_as_external_data=False) / "model.onnx", folder / "encoder_model.onnx")

    def predictions(home):
        ids = np.array(UNSEEN[:1])
        (states,) = session(home / "encoder_model.onnx").run(None, {"input_ids": ids})
        feeds = {"input_ids": ids, "encoder_hidden_states": states, "past": np.zeros((1, 1, 0, 64), np.float32)}
        return states, session(home / "decoder_model_merged.onnx").run(None, feeds | {"use_cache_branch": [False]})[0]

    errors = {}
    for method in ("rtn", "gptq"):
        assert run(folder, tmp_path / method, data, method=method, **SHORT).validation.decode_kl < 1e-3
        errors[method] = np.array(
            [*map(relative_error, predictions(tmp_path / method), predictions(folder), strict=True)]
        )
    assert (errors["gptq"] < errors["rtn"]).all()
    assert errors["rtn"].max() < 0.2


def test_an_idle_expert_is_rounded_and_reported(tmp_path, data, out):
    def routed(b, x):
        rows = b.op("Reshape", x, [-1, 64])
        _, chosen = b.op("TopK", b.op("Add", b.linear(rows, 64, 2, "router"), [1000.0, 0]), [1], outputs=2)
        for expert in range(2):
            where = b.op("Transpose", b.op("NonZero", b.op("Equal", b.op("Reshape", chosen, [-1]), [expert])))
            rows = b.op("ScatterND", rows, where, b.linear(b.op("GatherND", rows, where), 64, 64, f"expert{expert}"))
        return b.op("Reshape", rows, b.op("Shape", x))

    report = run(graphs.token_model(tmp_path / "m", routed), out, data, **SHORT)
    assert {name: count for shard in report.shards for name, count in shard.tokens.items()} == {
        "expert0": 7 * 128,
        "expert1": 0,
        "head": 7 * 128,
    }
    assert [shard.rounded for shard in report.shards if shard.rounded] == [
        {"expert1": "only 0 tokens were routed to it"}
    ]
    assert len(nodes(out, "MatMulNBits")) == 3
    assert "router" in next(weight.reason for weight in report.float_weights if weight.name == "router")


def test_a_3d_weight_of_a_plain_product_is_listed_with_its_size(tmp_path, out):
    model = graphs.token_model(tmp_path / "m", lambda b, x: b.op("MatMul", x, b.constant(b.matrix(64, 64)[None], "w")))
    (weight,) = run(model, out, method="rtn").float_weights
    assert (weight.name, weight.bytes) == ("w", 64 * 64 * 4)
    assert "neither a 2-D matrix" in weight.reason


def test_a_windowed_cache_is_fed(tmp_path, data, out):
    model = onnx.load(graphs.decoder(tmp_path / "m") / "model.onnx", load_external_data=False)
    attention = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    attention.attribute.extend(
        [helper.make_attribute("local_window_size", 16), helper.make_attribute("sliding_window_cache", 1)]
    )
    (tmp_path / "m/model.onnx").write_bytes(model.SerializeToString())
    assert run(tmp_path / "m", out, data, **SHORT).validation.decode_kl < 1e-3


def test_bf16_is_calibrated_in_fp32_and_never_passes_through_fp16(tmp_path, data):
    b = graphs.Builder(dtype=ml_dtypes.bfloat16)
    x = b.op("Gather", b.table(64), b.input("input_ids", ["batch", "length"], np.int64))
    x = b.op("Mul", b.op("MatMul", x, b.matrix(64, 64) * 2**22), 2.0**-22)
    b.output(b.linear(x, 64, 128), "logits", ["batch", "length", 128])

    def in_fp32(folder):
        model = onnx.load(folder / "model.onnx")
        widen(model.graph, BF16)
        return model

    original, errors = in_fp32(b.save(tmp_path / "m")), {}
    for method in ("rtn", "gptq"):
        validation = run(tmp_path / "m", tmp_path / method, data, method=method, **SHORT).validation
        errors[method] = mean_kl(original, in_fp32(tmp_path / method), UNSEEN)
    assert errors["gptq"] < errors["rtn"] < 0.05
    assert "shard by shard on an fp32 copy" in validation.decode_check


def loud_norm(b, x):
    loud = b.op("Mul", x, np.where(np.arange(64), 1.0, 400))
    root = b.op("Sqrt", b.op("ReduceMean", b.op("Pow", loud, 2.0), axes=[-1]))
    b.nodes[-3].output[0] = b.nodes[-2].input[0] = "squares"
    return b.linear(b.op("Div", loud, root), 64, 64)


@pytest.mark.parametrize("form", ["nbits", "qdq"])
@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_fp16_output_keeps_what_would_overflow_in_fp32(tmp_path, data, out, method, form):
    model = graphs.token_model(tmp_path / "m", loud_norm)
    report = run(model, out, data, method=method, format=form, dtype="fp16", bits=8, **SHORT)
    assert "squares" in report.kept_in_fp32
    # The CPU would compute an fp16 Pow in fp32 anyway, so the types themselves are checked.
    graph = onnx.shape_inference.infer_shapes(onnx.load(out / "model.onnx")).graph
    assert next(v for v in graph.value_info if v.name == "squares").type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    assert session(out).get_outputs()[0].type == "tensor(float16)"
    assert relative_error(logits(out, UNSEEN[0]), logits(model, UNSEEN[0])) < 0.03


@pytest.mark.parametrize("build", [graphs.decoder, graphs.plain_attention])
def test_a_decoder_in_fp16_is_smaller_and_as_good(tmp_path, data, build):
    model = build(tmp_path / "m")
    full, half = (run(model, tmp_path / dtype, data, dtype=dtype, **EXACT, **SHORT) for dtype in ("source", "fp16"))
    assert half.output_bytes < 0.85 * full.output_bytes
    assert half.validation.kl == pytest.approx(full.validation.kl, rel=0.2)
    assert {spec.type for spec in session(tmp_path / "fp16").get_outputs()} == {"tensor(float16)"}


def test_an_fp16_source_that_would_overflow_is_reported(tmp_path, data, out):
    b = graphs.Builder(dtype=np.float16)
    x = loud_norm(b, b.op("Gather", b.table(64), b.input("input_ids", ["batch", "length"], np.int64)))
    b.output(b.linear(x, 64, 128), "logits", ["batch", "length", 128])
    assert run(b.save(tmp_path / "m"), out, data, validate=False, **SHORT).fp16_overflows["squares"] > 65504


def test_a_repository_in_the_hub_cache_with_an_onnx_folder(model, tmp_path, out):
    repository = tmp_path / "models--owner--name"
    shutil.copytree(model, repository / "snapshots/abc/onnx")
    (repository / "snapshots/abc/tokenizer_config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    assert "tokenizer_config.json" in run(repository, out, method="rtn").files
