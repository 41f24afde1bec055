"""Only a file that shardquant wrote, that is unchanged, and that no graph needs, is replaced or deleted."""

import json
import shutil
import zipfile

import numpy as np
import onnx
import pytest

from pipeline import InputError, package, publish
from tests.support import graphs
from tests.support.helpers import RTN, files_in, report_of, run, session, write_files

WEB = {"layout": "transformers.js"}
CARD = "---\nbase_model: maker/base\nlicense: mit\n---\n"


@pytest.fixture
def source(tmp_path):
    model = graphs.products(tmp_path / "m", [np.random.default_rng(0).normal(size=(64, 64))])
    return write_files(model, {"config.json": "{}", "LICENSE": "terms", "pooling/config.json": "{}", "README.md": CARD})


def assert_refused(source, out, name, **settings):
    before = files_in(out)
    with pytest.raises(InputError, match=f"holds a {name}"):
        run(source, out, work=out.with_name("unused"), **RTN | settings)
    assert files_in(out) == before
    assert not out.with_name("unused").exists()


NAMES = ["model.onnx", "report.json", "report.html", "LICENSE", "pooling/config.json", "shardquant-origin.json"]


@pytest.mark.parametrize("name", [*NAMES, "onnx/model_q4.onnx_data", "onnx/model_q4.onnx_data_1"])
def test_a_users_file_of_a_name_that_is_needed(source, out, name):
    write_files(out, {name: "precious"})
    assert_refused(source, out, name, **WEB if name.startswith("onnx") else {})


@pytest.mark.parametrize("bits", [4, 8], ids=["the same job", "another"])
@pytest.mark.parametrize("name", [*NAMES, "*.data"])
def test_a_file_that_was_edited_or_damaged(source, out, name, bits):
    run(source, out, **RTN)
    (path,) = out.glob(name)
    content = path.read_bytes()
    is_report = name == "report.json"
    path.write_bytes(content.replace(b"unvalidated", b"passed") if is_report else content[:-1] + b"\xff")
    assert_refused(source, out, path.relative_to(out), bits=bits)


@pytest.mark.parametrize("kind", ["link", "broken link", "folder", "file for a folder"])
def test_what_is_not_a_plain_file(source, out, kind):
    out.mkdir()
    if kind == "file for a folder":
        (out / "pooling").write_text("precious")
    elif kind == "folder":
        write_files(out, {"LICENSE/mine": "precious"})
    else:
        (out / "LICENSE").symlink_to(source / ("config.json" if kind == "link" else "absent"))
    assert_refused(source, out, "(LICENSE|pooling)")


def test_other_files_are_left_alone(source, out):
    names = ["model.onnx.fp16.data", "model.onnx.0123456789ab.data", ".download.partial", "failed/report.json"]
    theirs = dict.fromkeys([*names, "shardquant-unfinished/notes/a.txt"], b"precious")
    write_files(out, theirs)
    for bits in (4, 8):
        run(source, out, bits=bits, **RTN)
    assert theirs.items() <= files_in(out).items()


def test_a_users_copy_of_a_companion_stays_theirs(source, out):
    write_files(out, {"LICENSE": "terms"})
    run(source, out, **RTN)
    assert "LICENSE" in publish(out, "me/model", allow_unvalidated=True, dry_run=True).files
    (source / "LICENSE").unlink()
    shutil.rmtree(source / "pooling")
    run(source, out, **RTN)
    assert (out / "LICENSE").exists() and not (out / "pooling").exists()


@pytest.mark.parametrize("keep", [shutil.move, shutil.copy])
@pytest.mark.parametrize("name", ["model_int4.onnx", "model.onnx.bak", "kept"])
def test_a_graph_that_was_kept_under_another_name_keeps_its_data(source, out, keep, name):
    run(source, out, **RTN)
    feeds = {"x": np.ones((1, 64), np.float32)}
    expected = session(out).run(None, feeds)
    keep(out / "model.onnx", out / name)
    for settings in ({"bits": 8}, {}, {"block_size": 64}):
        run(source, out, **RTN, **settings)
    assert np.array_equal(session(out / name).run(None, feeds), expected)
    assert len(list(out.glob("*.data"))) == 2


def test_a_graph_that_was_edited_and_saved_apart_keeps_its_data(source, out):
    run(source, out, **RTN)
    model = onnx.load(out / "model.onnx", load_external_data=False)
    model.doc_string = "mine"
    (out / "mine.pb").write_bytes(model.SerializeToString())
    run(source, out, bits=8, **RTN)
    assert session(out / "mine.pb").run(None, {"x": np.ones((1, 64), np.float32)})[0].any()


def test_a_package_that_was_added_to_is_not_replaced(source, tmp_path, out):
    run(source, out, **RTN)
    package([out], tmp_path / "p.zip", allow_unvalidated=True)
    with zipfile.ZipFile(tmp_path / "p.zip", "a") as archive:
        archive.writestr("notes.txt", "precious")
    with pytest.raises(InputError, match="or was edited"):
        package([out], tmp_path / "p.zip", allow_unvalidated=True)


def test_data_of_a_fixed_name_that_a_kept_graph_needs_is_not_replaced(source, out):
    run(source, out, **RTN, **WEB)
    shutil.move(out / "onnx/model_q4.onnx", out / "onnx/kept.onnx")
    assert_refused(source, out, "onnx/model_q4.onnx_data that would be replaced", block_size=64, **WEB)


def test_an_origin_from_before_reports_listed_it_is_still_ours(source, out):
    run(source, out, **RTN)
    report = report_of(out)
    del report["seal"], report["files"]["shardquant-origin.json"]
    (out / "report.json").write_text(json.dumps(report | {"job_key": "earlier"}))
    (source / "README.md").unlink()
    run(source, out, **RTN)
    assert not (out / "shardquant-origin.json").exists()
