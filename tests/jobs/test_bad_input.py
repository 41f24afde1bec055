import shutil

import numpy as np
import pytest
from click.testing import CliRunner

from pipeline import InputError, Job
from pipeline.cli import commands
from pipeline.options import job_from
from tests.support import graphs
from tests.support.helpers import RTN, cli, digests, run, write_files, write_rows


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
    graphs.products(folder / "plain", [np.ones((64, 64))])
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
        ("model --calibration absent.parquet --method rtn --no-validate", "no data at"),
        ("model --calibration data.parquet --samples 90", "Validation needs 4,096 tokens"),
        ("model --column text", "--column names a column of the data"),
        ("model --bits 8 --budget-bits 5", "chooses the bits"),
        ("model --min-snr 30", "not for language models"),
        ("model --device cuda --executor process", "needs a GPU"),
        ("model --publish no-owner", "owner/name"),
        ("model --layout transformers.js", "needs the model's config.json"),
        ("model --no-validate --max-kl 0.01", "--no-validate turns off"),
        ("model --no-validate --validation data.parquet", "--no-validate turns off"),
        ("model --method dynamic --block-size 128", "no weight of this model is in blocks"),
        ("plain", "needs data"),
        ("plain --method rtn --max-kl 0.01", "--max-kl is for models that predict tokens"),
        ("plain --method rtn --no-validate --head-bits 4", "the model has none"),
        ("model --colibration data.parquet", "--calibration"),
    ],
)
def test_quantize_and_plan_exit_2_with_one_message_and_write_nothing(inputs, tmp_path, monkeypatch, words, message):
    model, *flags = words.split()
    result = cli("quantize", model, tmp_path / "out", *flags, cwd=inputs)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert message in line
    monkeypatch.chdir(inputs)
    planned = CliRunner().invoke(commands, ["plan", model, str(tmp_path / "out"), *flags])
    # A plan needs no weights, so it only says that they are missing.
    assert planned.exit_code or model == "no-weights"
    assert message in f"{planned.exception} {planned.output}"
    assert not list(tmp_path.iterdir())


def test_too_little_disk_is_refused_before_the_work(model, tmp_path, out, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100_000))
    with pytest.raises(InputError, match=r"has 97.7 KiB free, and the job needs about"):
        run(model, out, **RTN)
    assert not list(tmp_path.iterdir())


def test_a_failed_run_keeps_the_earlier_output(model, tmp_path, out):
    run(model, out, **RTN)
    earlier = digests(out, "*")
    broken = graphs.products(tmp_path / "m", [np.ones((64, 64)), np.full((64, 64), np.nan)])
    with pytest.raises(InputError, match="NaN"):
        run(broken, out, **RTN)
    assert digests(out, "*") == earlier


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"calibration": "absent.parquet"}, "no data at"),
        ({"validation": "rows.jsonl", "column": "body"}, "no body column"),
        ({"seq_len": 512}, "limit of 256"),
        ({"min_snr": 20}, "not for language models"),
        ({"device": "cuda"}, "needs a GPU"),
        ({"output": "taken"}, "did not write"),
        ({"output": "checkpoint"}, "own folder"),
    ],
)
def test_a_checkpoint_is_not_converted_for_a_job_that_will_be_refused(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    files = {"checkpoint/config.json": '{"max_position_embeddings": 256}', "checkpoint/model.safetensors": "unread"}
    write_files(tmp_path, files | {"rows.jsonl": '{"text": "a"}', "taken/model.onnx": "precious"})
    with pytest.raises(InputError, match=message):
        run("checkpoint", **{"output": "out"} | settings)
    assert not list(tmp_path.glob("*.work"))


@pytest.mark.parametrize(("data", "output"), [("d", "d"), ("d", "d/int4"), ("d/*", "d"), ("d/**/*.json*", "d/a/b")])
def test_an_output_that_would_become_data_is_refused(model, tmp_path, data, output):
    write_files(tmp_path, {"d/rows.jsonl": '{"input_ids": [3, 4]}'})
    with pytest.raises(InputError, match="OUTPUT is in the data"):
        run(model, tmp_path / output, tmp_path / data, validate=False)
    first, again = (run(model, tmp_path / output, tmp_path / "d/*.jsonl", validate=False) for _ in range(2))
    assert first == again


def test_no_validate_also_turns_off_a_job_files_limits(tmp_path):
    write_files(tmp_path, {"job.yaml": "model: a\noutput: b\nmax_kl: 0.1\nvalidation: c"})
    assert job_from(str(tmp_path / "job.yaml"), {"validate": False}) == Job("a", "b", validate=False)


def test_python_gets_the_same_error_for_a_bad_setting():
    with pytest.raises(InputError, match="--bits cannot be '3'"):
        Job("model", "out", bits=3)
