"""The default gate passes sound models and fails damaged ones. Damage is done to the staged files."""

import numpy as np
import onnx
import pytest

from pipeline import GateError, building, quantization
from tests.support import graphs
from tests.support.helpers import SHORT, run

pytestmark = pytest.mark.usefixtures("short_gate")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("method", ["sequential", "gptq", "awq", "rtn", "kquant", "hqq"])
def test_a_sound_model_passes_and_matches_its_prediction(model, data, out, method, bits):
    settings = {"schedule": method} if method == "sequential" else {"method": method}
    checks = run(model, out, data, bits=bits, **settings, **SHORT).validation.shard_checks
    assert len(checks) == 4
    assert [check.measured for check in checks] == pytest.approx([check.predicted for check in checks], rel=0.01)


def scales_doubled(own, other):
    own["scales"] *= 2


def nibbles_swapped(own, other):
    own["codes"][:] = own["codes"] << 4 | own["codes"] >> 4


def zero_points_off_by_one(own, other):
    own["zeros"] += 1


def layers_exchanged(own, other):
    for part in own:
        own[part][:], other[part][:] = other[part].copy(), own[part].copy()


def a_nan(own, other):
    own["scales"][3] = np.nan


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("damage", [scales_doubled, nibbles_swapped, zero_points_off_by_one, layers_exchanged, a_nan])
def test_a_damaged_layer_fails_at_any_width_and_any_limit(model, out, monkeypatch, damage, bits):
    stitch = building.stitch

    def damaging(*arguments):
        files, path = stitch(*arguments), arguments[-2].path / "model.onnx"
        proto = onnx.load(path)
        tensors = {tensor.name: tensor for tensor in proto.graph.initializer}
        products = [node for node in proto.graph.node if node.op_type == "MatMulNBits"][6:12:5]
        names = [dict(zip(("codes", "scales", "zeros"), node.input[1:], strict=True)) for node in products]
        arrays = [{part: onnx.numpy_helper.to_array(tensors[name]).copy() for part, name in n.items()} for n in names]
        damage(*arrays)
        for parts, changed in zip(names, arrays, strict=True):
            for part, name in parts.items():
                tensors[name].raw_data = changed[part].tobytes()
        onnx.save(proto, path)
        return files

    monkeypatch.setattr(building, "stitch", damaging)
    with pytest.raises(GateError, match="shard 2 is damaged"):
        run(model, out, method="rtn", bits=bits, max_kl=100)
    assert not (out / "model.onnx").exists()


def test_a_faithful_but_poor_model_passes_only_with_a_higher_limit(tmp_path, out, monkeypatch):
    model = graphs.token_model(tmp_path / "m", lambda b, x: b.op("Mul", b.linear(x, 64, 64), 8.0))
    with pytest.raises(GateError, match=r"too poor to use.*--max-kl") as caught:
        run(model, out, method="rtn", bits=2)
    assert all(check.passed for check in caught.value.report.validation.shard_checks)
    with monkeypatch.context() as patch, pytest.raises(GateError, match="failed before"):
        patch.delattr(quantization, "open_placement")
        run(model, out, method="rtn", bits=2)
    assert run(model, out, method="rtn", bits=2, max_kl=50).status == "passed"


def test_a_damaged_folded_norm_fails(model, data, out, monkeypatch):
    stitch = building.stitch

    def damaging(*arguments):
        files, path = stitch(*arguments), arguments[-2].path / "model.onnx"
        proto = onnx.load(path, load_external_data=False)
        norm = next(tensor for tensor in proto.graph.initializer if tensor.name.endswith(".equalized"))
        norm.raw_data = (onnx.numpy_helper.to_array(norm) * 2).tobytes()
        path.write_bytes(proto.SerializeToString())
        return files

    monkeypatch.setattr(building, "stitch", damaging)
    with pytest.raises(GateError, match="shard 0 is damaged"):
        run(model, out, data, max_kl=100, **SHORT)
