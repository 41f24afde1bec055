import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support import graphs
from tests.support.helpers import RTN, SHORT, decoded, digests, logits, nodes, relative_error, run, session

pytestmark = pytest.mark.usefixtures("short_gate")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("k", "n"), [(512, 128), (96, 3), (72, 5)])
def test_the_runtime_equals_an_independent_decode(tmp_path, out, k, n, bits, symmetric):
    W = normal(k, n)
    W[:32, 0] = np.abs(W[:32, 0]) + 1
    run(graphs.products(tmp_path / "m", [W]), out, bits=bits, symmetric=symmetric, accuracy_level=0, **RTN)
    (stored,) = decoded(out)
    assert relative_error(stored, W) < 1.8 / 2**bits
    for rows in (1, 8):
        x = normal(rows, k, seed=1)
        np.testing.assert_allclose(session(out).run(None, {"x": x})[0], x @ stored, atol=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_any_table_shape_is_looked_up_as_the_head_multiplies(tmp_path, out, seed):
    random = np.random.default_rng(seed)
    E = normal(int(random.integers(40, 200)), int(random.integers(48, 200)))
    b = graphs.Builder()
    table, ids = b.constant(E), b.input("input_ids", ["batch", "length"], np.int64)
    b.output(
        b.op("MatMul", b.op("Gather", table, ids), b.op("Transpose", table)), "logits", ["batch", "length", len(E)]
    )
    settings = {"head_bits": int(random.choice([4, 8])), "block_size": int(random.choice([16, 32, 64]))}
    run(b.save(tmp_path / "m"), out, symmetric=bool(seed % 2), accuracy_level=0, **settings, **RTN)
    (head,) = decoded(out)
    assert relative_error(head, E.T) < 0.15
    np.testing.assert_allclose(logits(out, np.arange(len(E))), head.T @ head, atol=2e-3)


def test_a_tied_table_is_stored_once_at_8_bits(model, out):
    run(model, out, **RTN)
    tensors = onnx.load(out / "model.onnx").graph.initializer
    large = [
        tensor
        for tensor in tensors
        if np.prod(tensor.dims) >= graphs.VOCABULARY * 64 and graphs.VOCABULARY in tensor.dims
    ]
    assert [(tensor.name, tensor.data_type) for tensor in large] == [("head.codes", onnx.TensorProto.UINT8)]
    assert len(nodes(out, "GatherBlockQuantized")) == 1
    assert not nodes(out, "MatMul")


def test_a_float_head_is_kept_and_listed(model, out):
    report = run(model, out, head_bits="float", **RTN)
    assert len(nodes(out, "MatMul")) == 1
    assert "--head-bits" in next(weight.reason for weight in report.float_weights if weight.name == "head")


def test_fp16_scales_stay_finite_and_a_zero_block_stays_zero(tmp_path, out):
    W = normal(64, 32)
    W[:32, 0], W[:32, 1], W[:32, 2] = 0, 0.5, 1e-7
    run(graphs.products(tmp_path / "m", [W], np.float16), out, accuracy_level=0, **RTN)
    result = session(out).run(None, {"x": np.eye(64, dtype=np.float16)})[0]
    assert np.isfinite(result).all()
    assert not result[:32, 0].any()
    np.testing.assert_allclose(result[:32, 1:3], W[:32, 1:3], rtol=1e-3, atol=1e-7)


def test_the_ir_version_and_opset_are_kept(tmp_path, out):
    run(graphs.products(tmp_path / "m", [normal(64, 64)], ir_version=8, opset=14), out, **RTN)
    model = onnx.load(out / "model.onnx")
    assert (model.ir_version, model.opset_import[0].version) == (8, 14)


def test_new_names_are_unique_and_repeatable(tmp_path):
    b = graphs.Builder()
    x = b.op("Add", b.input("x", ["rows", 64]), b.constant(np.ones(64), "w.scales"))
    b.output(b.linear(b.linear(x, 64, 64, "w"), 64, 64, "w.codes"), "y", ["rows", 64])
    model = b.save(tmp_path / "m")
    for name in "ab":
        run(model, tmp_path / name, bits=8, **RTN)
    assert digests(tmp_path / "a") == digests(tmp_path / "b")
    onnx.checker.check_model(tmp_path / "a/model.onnx")
    feeds = {"x": normal(4, 64)}
    assert relative_error(session(tmp_path / "a").run(None, feeds)[0], session(model).run(None, feeds)[0]) < 0.03


ONE_ROW_AGAINST_EIGHT = """
import sys, numpy as np, shards, onnxruntime
x = np.load(sys.argv[1])
for folder in sys.argv[2:]:
    run = onnxruntime.InferenceSession(f"{folder}/model.onnx", providers=["CPUExecutionProvider"]).run
    np.save(f"{folder}.npy", [run(None, {"x": x})[0], np.vstack([run(None, {"x": row[None]})[0] for row in x])])
"""


@pytest.mark.parametrize("processor", ["native", "AVX2"])
def test_the_default_form_is_right_for_one_token(tmp_path, processor):
    # Valgrind presents a processor with AVX2 and without AVX-512 or VNNI, so the runtime picks those kernels.
    emulator = ["valgrind", "--tool=none", "-q"] * (processor == "AVX2")
    if emulator and not (shutil.which("valgrind") and platform.machine() == "x86_64"):
        pytest.skip("needs valgrind on x86-64")
    model, outputs = graphs.products(tmp_path / "m", [normal(256, 96)]), [tmp_path / "4", tmp_path / "8"]
    for output in outputs:
        run(model, output, bits=output.name, **RTN)
    np.save(tmp_path / "x.npy", x := normal(8, 256, seed=1))
    subprocess.run([*emulator, sys.executable, "-c", ONE_ROW_AGAINST_EIGHT, tmp_path / "x.npy", *outputs], check=True)
    for output in outputs:
        for result in np.load(f"{output}.npy"):
            assert relative_error(result, x @ decoded(output)[0]) < 0.02


def test_the_folder_generates_in_onnxruntime_genai(model, data, out):
    import onnxruntime_genai as genai

    run(model, out, data, **SHORT)
    loaded = genai.Model(str(out))
    generator = genai.Generator(loaded, genai.GeneratorParams(loaded))
    generator.append_tokens([5, 6, 7])
    for _ in range(6):
        generator.generate_next_token()
    ids = list(generator.get_sequence(0))
    assert ids[3:] == list(logits(out, ids).argmax(axis=1)[2:-1])


@pytest.mark.parametrize("seed", range(20))
def test_the_runtime_equals_an_independent_decode_for_any_shape_and_grid(tmp_path, out, seed):
    random = np.random.default_rng(seed)
    block = int(random.choice([16, 32, 64, 128, 256]))
    k, n = int(random.integers(block // 2 + 8, 700)), int(random.integers(1, 90))
    settings = {
        "bits": int(random.choice([4, 8])),
        "symmetric": bool(seed % 2),
        "accuracy_level": int(random.choice([0, 4])),
    }
    run(graphs.products(tmp_path / "m", [normal(k, n)]), out, block_size=block, **settings, **RTN)
    x = normal(int(random.choice([1, 9])), k, seed=1)
    tolerance = 0.03 if settings["accuracy_level"] else 1e-5
    assert relative_error(session(out).run(None, {"x": x})[0], x @ decoded(out)[0]) < tolerance
