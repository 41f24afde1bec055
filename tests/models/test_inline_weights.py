import io

import numpy as np
import onnx
import pytest

from pipeline import InputError
from shards.graph.inline_weights import without_weights
from tests.support import graphs
from tests.support.helpers import RTN, run


class Counted(io.BytesIO):
    taken = 0

    def read(self, size=-1):
        content = super().read(size)
        self.taken += len(content)
        return content


def inline_model(folder, seed):
    random, b = np.random.default_rng(seed), graphs.Builder(seed)
    x = b.linear(b.input("x", ["rows", 64]), 64, 4096)
    for size in random.choice([0, 1, 31, 256, 257, 5000], 6):
        b.constant(random.normal(size=size) * random.integers(2))
    b.initializers.append(onnx.helper.make_tensor("typed", onnx.TensorProto.FLOAT, [300], random.normal(size=300)))
    b.output(x, "y", ["rows", 4096])
    return b.save(folder, save_as_external_data=False) / "model.onnx"


@pytest.mark.parametrize("seed", range(5))
def test_the_skimmed_graph_loads_as_the_same_model_and_its_weights_are_not_read(tmp_path, seed):
    path = inline_model(tmp_path, seed)
    file = Counted(path.read_bytes())
    (tmp_path / "skimmed.onnx").write_bytes(without_weights(file, path.name))
    assert file.taken < 10_000
    skimmed = onnx.load(tmp_path / "skimmed.onnx")
    for tensor in skimmed.graph.initializer:
        tensor.ClearField("data_location")
    assert skimmed == onnx.load(path)


@pytest.mark.parametrize("seed", range(5))
def test_a_file_that_is_cut_short_is_refused_by_name(tmp_path, out, seed):
    path = inline_model(tmp_path / "m", seed)
    content = path.read_bytes()
    path.write_bytes(content[: np.random.default_rng(seed).integers(20, len(content) - 20)])
    with pytest.raises(InputError, match=r"model\.onnx is not an ONNX model"):
        run(path, out, **RTN)


@pytest.mark.parametrize("content", [b"", b"\0" * 100, b"\xff" * 100, b"\x3a\x80", b"<html>Not found</html>"])
def test_other_files_are_left_for_the_loader_to_explain(content):
    assert without_weights(io.BytesIO(content), "model.onnx") == content
