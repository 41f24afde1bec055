import json
import shutil

import numpy as np
import onnx
import pytest

from pipeline import InputError, Job
from pipeline.targets import TARGETS
from tests.support import graphs
from tests.support.helpers import RTN, SHORT, logits, nodes, relative_error, run, session

pytestmark = pytest.mark.usefixtures("short_gate")
IDS = graphs.token_rows(1, 32, seed=9)[0]


def with_opset_21(model, folder):
    """The decoder's own norm operator stops the converter, and none of its other nodes changed since 17."""
    proto = onnx.load(shutil.copytree(model, folder) / "model.onnx", load_external_data=False)
    proto.opset_import[0].version = 21
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder


@pytest.mark.parametrize("seed", range(16))
def test_qdq_gives_the_numbers_of_nbits_with_optimisations_on_and_off(tmp_path, seed):
    random = np.random.default_rng(seed)
    b, (vocabulary, k, n) = graphs.Builder(seed), map(int, random.integers(48, 150, 3))
    table, weight = b.constant(b.table(k, vocabulary)), b.constant(b.matrix(k, n))
    x = b.op("Gather", table, b.input("input_ids", ["batch", "length"], np.int64))
    x = b.op("Add", b.op("MatMul", x, weight), b.op("MatMul", b.op("Tanh", x), weight))
    b.output(b.op("MatMul", b.linear(x, n, k), b.op("Transpose", table)), "logits", ["batch", "length", vocabulary])
    model = b.save(tmp_path / "m")
    settings = {name: int(random.choice([4, 8])) for name in ("bits", "head_bits")}
    settings |= {"block_size": int(random.choice([16, 32, 64])), "symmetric": bool(seed % 2), "accuracy_level": 0}
    for form in ("nbits", "qdq"):
        run(model, tmp_path / form, format=form, **settings, **RTN)
    onnx.checker.check_model(tmp_path / "qdq/model.onnx", full_check=True)
    assert [opset.domain for opset in onnx.load(tmp_path / "qdq/model.onnx").opset_import] == [""]
    for optimized in (True, False):
        assert (
            relative_error(logits(tmp_path / "qdq", range(40), optimized), logits(tmp_path / "nbits", range(40))) < 1e-5
        )


def test_gptq_gives_the_same_numbers_in_both_formats(model, data, tmp_path):
    model = with_opset_21(model, tmp_path / "m")
    for form in ("nbits", "qdq"):
        run(model, tmp_path / form, data, format=form, accuracy_level=0, **SHORT)
    assert relative_error(logits(tmp_path / "qdq", IDS), logits(tmp_path / "nbits", IDS)) < 1e-4


def test_the_opset_is_really_converted(tmp_path, out):
    b = graphs.Builder()
    x = b.input("x", ["rows", 64])
    b.output(b.linear(b.op("Sub", x, b.op("ReduceMean", x, axes=[1])), 64, 64), "y", ["rows", 64])
    model = b.save(tmp_path / "m", ir_version=7, opset=14)
    run(model, out, format="qdq", **RTN)
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    assert len(nodes(out, "ReduceMean")[0].input) == 2
    feeds = {"x": np.random.default_rng(0).normal(5, 1, (3, 64)).astype(np.float32)}
    assert relative_error(session(out).run(None, feeds)[0], session(model).run(None, feeds)[0]) < 0.15


def test_a_model_that_cannot_be_converted_is_refused_early(model, tmp_path, out):
    with pytest.raises(InputError, match="needs opset 21"):
        run(model, out, format="qdq", **RTN)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", TARGETS)
def test_each_targets_default_form_passes_the_gate_and_is_in_the_config(model, tmp_path, data, out, target):
    report = run(with_opset_21(model, tmp_path / "m"), out, data, target=target, **SHORT)
    options = json.loads((out / "genai_config.json").read_text())["model"]["decoder"]["session_options"]
    providers = {"cpu": [], "tensorrt": ["NvTensorRtRtx"]}.get(target, [target])
    assert [name for entry in options["provider_options"] for name in entry] == providers
    assert report.settings["accuracy_level"] == (4 if target in ("cpu", "webgpu") else 0)
    assert bool(nodes(out, "DequantizeLinear")) == (target == "tensorrt")


def test_tensorrt_gets_signed_codes_and_positive_scales(tmp_path, out):
    W = np.random.default_rng(0).normal(size=(256, 32))
    run(graphs.products(tmp_path / "m", [W]), out, target="tensorrt", **RTN)
    codes, scales = map(onnx.numpy_helper.to_array, onnx.load(out / "model.onnx").graph.initializer)
    assert (codes.dtype.name, scales.shape) == ("int4", (2, 32))
    assert (scales > 0).all()
    assert np.abs(codes.astype(np.float32) * scales.repeat(128, axis=0) - W).max() <= scales.max() * 0.501


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "tensorrt", "symmetric": False}, "Use --symmetric"),
        ({"target": "TensorRT", "format": "nbits"}, "Use --format qdq"),
        ({"target": "cuda", "block_size": 256}, "Use --block-size 32 or"),
        ({"block_size": 512}, "--block-size cannot be"),
    ],
)
def test_an_illegal_mix_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Job("model", "out", **settings)


def test_the_transformers_js_layout_has_numbered_capped_chunks(model, tmp_path, out):
    folder = shutil.copytree(model, tmp_path / "m")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    for cap in (40_000, 100_000):
        run(folder, out, method="rtn", layout="transformers.js", max_file_size=cap)
    count = json.loads((out / "config.json").read_text())["transformers.js_config"]["use_external_data_format"]
    chunks = ["model_q4.onnx_data", *(f"model_q4.onnx_data_{index}" for index in range(1, count["model_q4.onnx"]))]
    assert len(chunks) > 1
    assert {path.name for path in (out / "onnx").iterdir()} == {"model_q4.onnx", *chunks}
    assert all((out / "onnx" / name).stat().st_size <= 100_000 for name in chunks)
    run(folder, tmp_path / "plain", **RTN)
    assert (logits(out / "onnx/model_q4.onnx", IDS) == logits(tmp_path / "plain", IDS)).all()
