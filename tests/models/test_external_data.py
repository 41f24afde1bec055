import shutil

import numpy as np
import onnx
import pytest
from onnx.external_data_helper import ExternalDataInfo

from pipeline import InputError
from pipeline.planning import naming
from tests.support import graphs
from tests.support.helpers import RTN, SHORT, digests, relative_error, run, session

W = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
X = {"x": W[:4]}


def assert_close_to(model, out):
    assert relative_error(session(out).run(None, X)[0], session(model).run(None, X)[0]) < 0.25


def places(folder):
    tensors = onnx.load(folder / "model.onnx", load_external_data=False).graph.initializer
    return [ExternalDataInfo(tensor) for tensor in tensors if tensor.external_data]


def relocate(folder, location):
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == "location").value = location
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def test_a_model_over_2_gib_is_quantized_and_loads(tmp_path, out):
    run(graphs.sparse_chain(tmp_path / "m", 9, 8192), out, accuracy_level=0, **RTN)
    assert (out / "model.onnx").stat().st_size < 20_000
    np.testing.assert_allclose(session(out).run(None, {"x": np.full((1, 8192), 2, np.float32)})[0], 2, rtol=1e-4)


def test_a_rerun_leaves_the_same_bytes_and_no_unreferenced_data(tmp_path, out):
    model = graphs.products(tmp_path / "m", [W])
    before = digests(model, "*")
    run(model, out, **RTN)
    first = digests(out)
    run(model, out, bits=8, **RTN)
    shutil.rmtree(tmp_path / "out.work")
    run(model, out, **RTN)
    assert digests(out) == first
    assert sum(path.stat().st_size for path in out.glob("*.data")) == sum(place.length for place in places(out))
    assert digests(model, "*") == before


@pytest.mark.parametrize("through_link", [False, True])
def test_the_models_own_folder_is_refused_as_output(tmp_path, through_link):
    model = graphs.products(tmp_path / "m", [W])
    before = digests(model, "*")
    (tmp_path / "link").symlink_to(model)
    with pytest.raises(InputError, match="own folder"):
        run(model / "model.onnx", tmp_path / "link" if through_link else model, **RTN)
    assert digests(model, "*") == before


def test_a_hub_cache_is_read_and_gives_plain_files(tmp_path, out):
    model = graphs.products(tmp_path / "m", [W])
    (model / "tokenizer_config.json").write_text("{}")
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/x"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for name, digest in digests(model, "*").items():
        shutil.copy(model / name, blobs / digest)
        (snapshot / name).symlink_to(f"../../blobs/{digest}")
    run(snapshot, out, **RTN)
    assert (out / "tokenizer_config.json").exists()
    assert all(not path.is_symlink() and path.stat().st_nlink == 1 for path in out.iterdir())
    assert_close_to(model, out)


@pytest.mark.parametrize(
    "location", ["../weights.bin", "sub/../../weights.bin", "..\\weights.bin", "{}/weights.bin", "link"]
)
def test_a_data_path_that_leaves_the_folder_is_refused(tmp_path, out, location):
    model = graphs.products(tmp_path / "m", [W])
    shutil.move(model / "weights.bin", tmp_path)
    (model / "link").symlink_to(tmp_path / "weights.bin")
    relocate(model, location.format(tmp_path))
    with pytest.raises(InputError, match="leads out of its folder"):
        run(model, out, **RTN)


def test_one_file_per_tensor_and_external_attributes(tmp_path, out):
    b = graphs.Builder()
    x = b.linear(b.linear(b.linear(b.input("x", ["rows", 64]), 64, 64), 64, 64), 64, 64)
    x = b.op("Add", x, b.op("Constant", value=onnx.numpy_helper.from_array(W[0], "bias")))
    ones = b.op("ConstantOfShape", b.op("Shape", x), value=onnx.numpy_helper.from_array(np.ones(1, np.float32), "one"))
    b.output(b.op("Add", x, ones), "y", ["rows", 64])
    inline = b.save(tmp_path / "inline", save_as_external_data=False)
    model = b.save(tmp_path / "m", all_tensors_to_one_file=False, size_threshold=0, convert_attribute=True)
    assert len(list(model.iterdir())) == 6
    run(model, out, **RTN)
    shutil.rmtree(model)
    assert_close_to(inline, out)


def test_inline_weights_give_the_same_model(tmp_path):
    run(graphs.products(tmp_path / "m", [W]), tmp_path / "a", **RTN)
    run(graphs.products(tmp_path / "n", [W], save_as_external_data=False), tmp_path / "b", **RTN)
    assert digests(tmp_path / "a") == digests(tmp_path / "b")


def test_small_external_tensors_are_inlined_in_shards_and_output(tmp_path, data, out):
    model = graphs.token_model(tmp_path / "m", lambda b, x: b.op("Reshape", b.linear(x, 64, 64), [0, -1, 64]))
    (tmp_path / "n").mkdir()
    onnx.save(onnx.load(model / "model.onnx"), tmp_path / "n/model.onnx", save_as_external_data=True, size_threshold=0)
    assert run(tmp_path / "n", out, data, **SHORT).status == "passed"
    assert min(place.length for place in places(out)) > 1024


def test_unaligned_input_gives_aligned_and_capped_output(tmp_path, out):
    b = graphs.Builder()
    x = b.op("Add", b.input("x", ["rows", 64]), b.op("ReduceMean", b.constant(np.ones(257))))
    b.output(b.linear(b.linear(x, 64, 8192), 8192, 64), "y", ["rows", 64])
    model = b.save(tmp_path / "m")
    assert any(place.offset % 4096 for place in places(model))
    run(model, out, max_file_size="300kB", **RTN)
    assert all(place.offset % 4096 == 0 for place in places(out))
    sizes = [path.stat().st_size for path in out.glob("*.data")]
    assert len(sizes) > 1
    assert max(sizes) <= 300_000
    assert_close_to(model, out)


@pytest.mark.parametrize("size", [135, 16383])
def test_a_short_data_file_is_refused_with_both_sizes(tmp_path, out, size):
    model = graphs.products(tmp_path / "m", [W])
    with (model / "weights.bin").open("r+b") as file:
        file.truncate(size)
    with pytest.raises(InputError, match=f"weights.bin has {size:,} bytes, but the graph needs 16,384"):
        run(model, out, **RTN)
    assert list(tmp_path.iterdir()) == [model]


def test_a_companion_may_link_to_another_model_but_not_to_a_secret(tmp_path, out):
    model, other, private = graphs.decoder(tmp_path / "m"), graphs.decoder(tmp_path / "other"), tmp_path / "private"
    private.mkdir()
    for folder in (other, private):
        (folder / "config.json").write_text("{}")
    (model / "config.json").symlink_to(private / "config.json")
    with pytest.raises(InputError, match=r"config\.json links out"):
        run(model, out, **RTN)
    (model / "config.json").unlink()
    (model / "config.json").symlink_to(other / "config.json")
    assert "config.json" in run(model, out, **RTN).files


@pytest.mark.parametrize(("settings", "files"), [({}, 3), ({"max_file_size": "1GB"}, 1)])
def test_a_large_model_is_divided_unless_a_size_is_asked_for(tmp_path, out, monkeypatch, settings, files):
    monkeypatch.setattr(naming, "SMALLEST_CAP", 4096)
    model = graphs.products(tmp_path / "m", [W / 8, W.T / 8, W[::-1] / 8])
    run(model, out, **RTN, **settings)
    assert len({place.location for place in places(out)}) == files
    assert_close_to(model, out)
