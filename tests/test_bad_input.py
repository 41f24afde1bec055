import shutil

import numpy as np
import pytest

from pipeline import InputError, Job
from tests import graphs
from tests.helpers import RTN, cli, digests, run, write_rows


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, model, data):
    folder = tmp_path_factory.mktemp("inputs")
    shutil.copytree(model, folder / "model")
    shutil.copytree(model, folder / "no-weights", ignore=shutil.ignore_patterns("weights.bin"))
    shutil.copy(data, folder / "data.parquet")
    (folder / "notes.onnx").write_text("These are notes, and no model.")
    (folder / "empty.onnx").touch()
    (folder / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    (folder / "cut.parquet").write_bytes(data.read_bytes()[:500])
    write_rows(folder / "other-tokenizer.parquet", [[5, 50_000]])
    run(model, folder / "quantized", **RTN)
    graphs.products(folder / "thin", [np.ones((2, 2))])
    return folder


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent --method rtn", "no model at"),
        ("no-weights --method rtn", "weights.bin is missing"),
        ("notes.onnx --method rtn", "not an ONNX model"),
        ("empty.onnx --method rtn", "not an ONNX model"),
        ("pointer.onnx --method rtn", "git lfs pull"),
        (". --method rtn", "several models"),
        ("quantized --method rtn", "already quantized"),
        ("thin --method rtn --no-validate", "nothing to quantize"),
        ("model --calibration absent.parquet", "no data at"),
        ("model --calibration cut.parquet", "cannot be read as parquet"),
        ("model --calibration other-tokenizer.parquet", "token id 50000"),
        ("model --calibration data.parquet --bits 3", "--bits cannot be '3'"),
        ("model --calibration data.parquet --block-size 512", "--block-size cannot be"),
        ("model --calibration data.parquet --samples 0", "--samples cannot be"),
        ("model --calibration data.parquet --seq-len 2048", "limit of 1024"),
        ("model --calibration data.parquet --worker-memory 50MiB", "A worker needs about"),
        ("model --calibration data.parquet --work notes.onnx/work", "cannot be written"),
        ("model --calibration nowhere://data.parquet", "cannot be opened"),
        ("model --colibration data.parquet", "--calibration"),
    ],
)
def test_it_exits_2_with_one_message_and_writes_nothing(inputs, tmp_path, words, message):
    model, *flags = words.split()
    result = cli("quantize", model, tmp_path / "out", *flags, cwd=inputs)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert message in line
    assert not list(tmp_path.iterdir())


def test_too_little_disk_is_refused_before_the_work(model, tmp_path, out, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100_000))
    with pytest.raises(InputError, match=r"has 97.7 KiB free, and the job needs about"):
        run(model, out, **RTN)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model.onnx", "report.json", "genai_config.json"])
def test_someone_elses_file_in_the_output_is_not_replaced(model, out, name):
    out.mkdir()
    (out / name).write_text("precious")
    with pytest.raises(InputError, match="did not write"):
        run(model, out, **RTN)
    assert (out / name).read_text() == "precious"


def test_a_failed_run_keeps_the_earlier_output(model, tmp_path, out):
    run(model, out, **RTN)
    earlier = digests(out, "*")
    broken = graphs.products(tmp_path / "m", [np.ones((64, 64)), np.full((64, 64), np.nan)])
    with pytest.raises(InputError, match="NaN"):
        run(broken, out, **RTN)
    assert digests(out, "*") == earlier


def test_files_that_only_look_like_ours_are_kept(model, out):
    out.mkdir()
    theirs = [out / "model.onnx.fp16.data", out / ".download.partial"]
    for path in theirs:
        path.write_text("precious")
    run(model, out, **RTN)
    assert all(path.read_text() == "precious" for path in theirs)


def test_an_edited_config_survives_a_rerun_and_a_new_job(model, out):
    run(model, out, **RTN)
    (out / "genai_config.json").write_text("precious")
    run(model, out, **RTN)
    with pytest.raises(InputError, match="edited since"):
        run(model, out, bits=8, **RTN)
    assert (out / "genai_config.json").read_text() == "precious"


def test_a_report_does_not_vouch_for_someone_elses_model(model, out):
    run(model, out, **RTN)
    shutil.copy(model / "model.onnx", out)
    with pytest.raises(InputError, match="did not write"):
        run(model, out, **RTN)


def test_python_gets_the_same_error_for_a_bad_setting():
    with pytest.raises(InputError, match="--bits cannot be '3'"):
        Job("model", "out", bits=3)
