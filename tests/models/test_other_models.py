"""Models that are not language models: their inputs, and their gate."""

import json
import tracemalloc
import zipfile

import fsspec
import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from algorithms.metrics.fidelity import compare_outputs
from pipeline import GateError, InputError, Job, package, publish
from pipeline.data.batches import in_batches
from pipeline.data.samples import choose_samples
from pipeline.display import summary_lines
from pipeline.models.finding import find_model
from pipeline.models.source import open_source
from pipeline.planning.analysis import analyse
from tests.support.helpers import digests, run, session, write_rows
from tests.support.other_graphs import WORDS, drawn, picture_classifier, pictures, save, text_classifier, write_pictures


@pytest.fixture
def classifier(tmp_path):
    return picture_classifier(tmp_path / "model")


class Reader:
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def test_every_kind_of_data_gives_the_same_model(classifier, tmp_path):
    pixels = pictures(40)
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"Pixels": row.tolist()}) for row in pixels))
    kinds = {
        "tensors": write_pictures(tmp_path / "tensors.parquet", pixels),
        "permuted": write_pictures(tmp_path / "permuted.parquet", pixels.swapaxes(2, 3).copy().swapaxes(2, 3)),
        "nested": write_rows(tmp_path / "nested.parquet", pixels.tolist(), "pixels"),
        "flat": write_rows(tmp_path / "flat.parquet", pixels.reshape(40, -1).tolist(), "pixels"),
        "json": tmp_path / "rows.jsonl",
        "batches": ({"pixels": batch.astype(np.float64), "unused": "text"} for batch in np.split(pixels, 5)),
        "reader": Reader({"pixels": row[None]} for row in pixels),
    }
    reports = [run(classifier, tmp_path / name, data) for name, data in kinds.items()]
    assert {(report.calibration.rows, report.validation.outputs.samples) for report in reports} == {(30, 10)}
    assert all(digests(tmp_path / name) == digests(tmp_path / "tensors") for name in kinds)


@pytest.mark.parametrize("settings", [{}, {"method": "awq"}, {"schedule": "sequential"}])
def test_the_gate_gives_the_figures_of_the_saved_model(classifier, tmp_path, settings):
    held = pictures(32, seed=1)
    report = run(
        classifier,
        tmp_path / "out",
        [{"pixels": pictures(128)}],
        validation=[{"pixels": held}],
        accuracy_level=0,
        **settings,
    )
    expected, actual = (
        session(folder).run(["logits"], {"pixels": held})[0] for folder in (classifier, tmp_path / "out")
    )
    expected, actual = (scores - scores.mean(1, keepdims=True) for scores in (expected, actual))
    found = report.validation
    assert found.outputs.snr_db == pytest.approx(
        10 * np.log10(expected.var() / ((actual - expected) ** 2).mean()), abs=0.01
    )
    assert found.top1_agreement == (expected.argmax(1) == actual.argmax(1)).mean()
    assert 10 < found.outputs.other_snr_db["features"] < 40


def test_a_broken_model_fails_and_a_sound_one_is_shown_everywhere(classifier, tmp_path):
    data = write_pictures(tmp_path / "data.parquet", pictures(64))
    with pytest.raises(GateError, match=r"signal-to-noise ratio of .* --min-snr"):
        run(classifier, tmp_path / "out", data, method="rtn", bits=2, block_size=64, symmetric=True)
    assert not (tmp_path / "out/model.onnx").exists()
    report = run(classifier, tmp_path / "out", data)
    run(classifier, tmp_path / "wide", data, bits=8)
    listed = package([tmp_path / "out", tmp_path / "wide"], tmp_path / "all.zip")
    assert listed["comparable"]
    assert [(row["rank"], row["model"]) for row in listed["ranking"]] == [(1, "wide"), (2, "out")]
    texts = [
        "\n".join(summary_lines(report, "out")),
        (tmp_path / "out/report.html").read_text(),
        publish(tmp_path / "out", "owner/name", dry_run=True, quiet=True).card,
        zipfile.ZipFile(tmp_path / "all.zip").read("README.md").decode(),
    ]
    for text in texts:
        assert f"{report.validation.outputs.snr_db:.1f} dB" in text
        assert "not finite" not in text


def test_an_offset_does_not_hide_a_model_that_ignores_its_input():
    scores = 100 + np.random.default_rng(0).normal(size=(50, 10))
    assert compare_outputs("y", scores, np.full_like(scores, 100)).snr_db < 0.1
    assert compare_outputs("logits", scores, scores + np.arange(50)[:, None]).snr_db > 60


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"pixels": np.zeros((8, 8, 3))}, r"'pixels' of shape \[8, 8, 3\], and the model takes \[batch, 3, 8, 8\]"),
        ({"image": np.zeros((3, 8, 8))}, r"no pixels column .* \[batch, 3, 8, 8\], only \['image'\]"),
        ({"pixels": np.full((3, 8, 8), np.nan)}, "not a finite float32"),
        ({"pixels": [[1, 2], [3]]}, "no regular array"),
        ((np.zeros((3, 8, 8)), 1), "is a tuple"),
        ({"pixels": pictures(3)}, "Validation needs 4 or more samples"),
    ],
)
def test_data_that_does_not_fit_is_refused(classifier, tmp_path, feed, message):
    with pytest.raises(InputError, match=message):
        run(classifier, tmp_path / "out", [feed])


def test_text_and_padded_ids_give_the_same_model(tmp_path):
    model = text_classifier(tmp_path / "model")
    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(model / "tokenizer.json"))
    rng = np.random.default_rng(0)
    rows = [rng.integers(1, WORDS, rng.integers(3, 12)).tolist() for _ in range(60)]
    (tmp_path / "text.txt").write_text("\n".join(" ".join(f"w{word}" for word in row) for row in rows))
    ids = np.array([row + [0] * (12 - len(row)) for row in rows])
    run(model, tmp_path / "text", tmp_path / "text.txt")
    run(model, tmp_path / "ids", [{"input_ids": ids, "attention_mask": ids > 0}])
    assert digests(tmp_path / "text") == digests(tmp_path / "ids")


def test_empty_data_is_named_without_its_signature(classifier, out):
    url = "memory://empty.jsonl?signature=secret"
    fsspec.filesystem("memory").pipe_file(url, b"\n")
    with pytest.raises(InputError, match=r"empty\.jsonl has no usable samples"):
        run(classifier, out, url)


def test_rows_are_grouped_for_a_fixed_batch(tmp_path):
    model = picture_classifier(tmp_path / "model", batch=4)
    report = run(model, tmp_path / "out", write_pictures(tmp_path / "data.parquet", pictures(66)))
    assert (report.calibration.rows, report.validation.outputs.samples) == (12, 4)


def test_a_language_model_takes_python_feeds(model, tmp_path):
    ids = np.random.default_rng(0).integers(3, 100, (8, 32))
    run(model, tmp_path / "file", write_rows(tmp_path / "ids.parquet", ids.tolist()), validate=False)
    run(model, tmp_path / "python", Reader({"input_ids": batch} for batch in np.split(ids, 2)), validate=False)
    assert digests(tmp_path / "file") == digests(tmp_path / "python")


def test_samples_are_not_held_in_memory(tmp_path):
    nodes = [("MatMul", "x w", "y", {})]
    model = save(tmp_path / "model", nodes, [("x", 1, ["batch", 1024, 64])], {"y": None}, drawn(w=(64, 64)))
    feeds = ({"x": np.full((1024, 64), number, np.float32)} for number in range(256))
    job, source = Job(model, "out", feeds, samples=256, validate=False), open_source(*find_model(str(model))[:2])
    decoder = analyse(job, source).feeder
    tracemalloc.start()
    try:
        rows = choose_samples(job, source, decoder, None, True).calibration
        assert sum(len(microbatch.samples) for batch in in_batches(rows, True) for microbatch in batch) == 256
        assert tracemalloc.get_traced_memory()[1] < 256 * 2**18 / 4
    finally:
        tracemalloc.stop()


def test_open_dimensions_that_do_not_fit_are_named(tmp_path):
    model = save(
        tmp_path / "model",
        [("Neg", "x", "z", {}), ("MatMul", "z w", "y", {})],
        [("x", 1, ["rows", "width"])],
        {"y": None},
        drawn(w=(64, 64)),
    )
    with pytest.raises(InputError, match=r"'x' has shape \[2, 63\], for \[rows, width\]"):
        run(model, tmp_path / "out", [{"x": np.ones((2, 63))}], validate=False)


def test_an_ambiguous_permutation_is_refused(classifier, tmp_path):
    pixels = pictures(16).transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    with pytest.raises(InputError, match="ascontiguousarray"):
        run(classifier, tmp_path / "out", write_pictures(tmp_path / "data.parquet", pixels))


def test_an_encoder_of_sound_and_its_decoder_are_one_job(tmp_path, out):
    hearing = [("MatMul", "input_features w", "last_hidden_state", {})]
    sound, states = ["batch", 20, 64], {"last_hidden_state": ["batch", 20, 64]}
    encoder = save(tmp_path / "encoder", hearing, [("input_features", 1, sound)], states, drawn(w=(64, 64)))
    writing = [
        ("Gather", "table input_ids", "embedded", {}),
        ("ReduceMax", "encoder_hidden_states", "heard", {"axes": [1]}),
        ("Add", "embedded heard", "both", {}),
        ("MatMul", "both w", "hidden", {}),
        ("MatMul", "hidden head", "logits", {}),
    ]
    inputs = [("input_ids", 7, ["batch", "length"]), ("encoder_hidden_states", 1, sound)]
    weights = drawn(table=(WORDS, 64), w=(64, 64), head=(64, WORDS))
    model = save(tmp_path / "model", writing, inputs, {"logits": ["batch", "length", WORDS]}, weights)
    (model / "model.onnx").rename(model / "decoder_model.onnx")
    (encoder / "model.onnx").rename(model / "encoder_model.onnx")
    rng = np.random.default_rng(0)
    feeds = [{"input_features": rng.normal(size=(20, 64)), "decoder_input_ids": range(n, 2 * n)} for n in range(2, 24)]
    report = run(model, out, feeds, method="static")
    assert {name for shard in report.shards for name in shard.weights} == {"encoder.w", "table", "w", "head"}
    assert report.validation.outputs.snr_db > 25
