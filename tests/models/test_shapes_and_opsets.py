"""--dim and --opset."""

import numpy as np
import onnx
import pytest

from pipeline import InputError
from tests.support.helpers import RTN, relative_error, run, session
from tests.support.other_graphs import CLASSES, WORDS, picture_classifier, pictures, text_classifier


def saved(folder):
    return onnx.load(folder / "model.onnx", load_external_data=False)


@pytest.mark.parametrize("dim", ["batch=2", "pixels=2x3x8x8"])
def test_fixed_dimensions_reach_the_outputs(tmp_path, out, dim):
    report = run(picture_classifier(tmp_path / "model"), out, ({"pixels": row} for row in pictures(64)), dim=dim)
    runner = session(out)
    assert [spec.shape for spec in runner.get_inputs() + runner.get_outputs()] == [[2, 3, 8, 8], [2, CLASSES], [2, 32]]
    assert (report.status, report.settings["dim"]) == ("passed", [dim])


@pytest.mark.parametrize("opset", [13, 21])
def test_nodes_are_converted_to_the_opset(tmp_path, out, opset):
    model, ids = text_classifier(tmp_path / "model"), np.arange(WORDS)[None]
    run(model, out, opset=opset, bits=8, **RTN)
    assert {entry.domain: entry.version for entry in saved(out).opset_import}[""] == opset
    expected, actual = (session(m).run(None, {"input_ids": ids, "attention_mask": 0 * ids + 1}) for m in (model, out))
    assert relative_error(actual[0], expected[0]) < 0.05


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dim": "rows=1"}, r"dynamic dimension \(batch\), or a shape to an input \(pixels\)"),
        ({"dim": "pixels=1x3x9x9"}, r"shape \[1, 3, 9, 9\], and the model takes"),
        ({"dim": ["batch=2", "pixels=1x3x8x8"]}, "both 2 and 1"),
        ({"dim": "batch"}, "Write it as"),
        ({"opset": 17, "format": "qdq"}, "need opset 21"),
    ],
)
def test_what_cannot_be_met_is_refused(tmp_path, out, settings, message):
    with pytest.raises(InputError, match=message):
        run(picture_classifier(tmp_path / "model"), out, **RTN, **settings)
