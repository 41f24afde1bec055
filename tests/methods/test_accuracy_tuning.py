"""Accuracy-driven tuning."""

from pathlib import Path

import numpy as np
import pytest

from pipeline import GateError, InputError
from pipeline.choices.accuracy_tuning import fewest
from tests.support.helpers import logits, relative_error, report_of, run, session
from tests.support.other_graphs import picture_classifier, pictures, write_pictures

PIXELS = pictures(200)


@pytest.fixture
def spiked(tmp_path):
    return picture_classifier(tmp_path / "model", spiked=True)


def choices(model):
    runner = session(model)  # one at a time, since a dynamic range spans the batch
    return np.array([runner.run(["logits"], {"pixels": row[None]})[0].argmax() for row in PIXELS])


@pytest.mark.parametrize("method", ["static", "dynamic"])
def test_the_harmful_operator_returns_to_float(spiked, tmp_path, out, method):
    labels = choices(spiked)
    data = write_pictures(tmp_path / "data.parquet", PIXELS, label=labels)
    report = run(spiked, out, data, method=method, labels="label", max_loss=0.1)
    tuned = report.accuracy_tuning
    assert list(tuned.returned) == ["w3"]
    assert [(trial.float_operators, trial.met) for trial in tuned.trials] == [(1, True), (0, False)]
    right = choices(out) == labels
    assert tuned.trials[0].score == pytest.approx(right[:128].mean())
    assert report.validation.outputs.accuracy == pytest.approx(right[128:192].mean())
    assert "<h2>Trials</h2>" in (out / "report.html").read_text()


def test_a_target_out_of_reach_fails_and_a_looser_one_calibrates_nothing(spiked, out):
    expected, feeds = session(spiked).run(["logits"], {"pixels": PIXELS})[0], [{"pixels": PIXELS}]

    def closeness(path):

        return 1 - relative_error(session(Path(path)).run(["logits"], {"pixels": PIXELS})[0], expected)

    with pytest.raises(GateError, match="no trial of 3 keeps the metric"):
        run(spiked, out, feeds, method="static", metric=closeness, max_loss=0, max_trials=3)
    assert not (out / "model.onnx").exists()
    losses = [trial["loss"] for trial in report_of(out)["accuracy_tuning"]["trials"]]
    assert losses == sorted(losses)
    report = run(spiked, out, feeds, method="static", metric=closeness, max_loss=0.1)
    assert report.accuracy_tuning.trials[0].score == pytest.approx(closeness(out / "model.onnx"))
    assert all(shard.resumed for shard in report.shards)


def test_a_language_model_is_tuned_to_a_metric(model, data, out):

    ids = range(3, 40)
    expected = logits(model, ids)
    with pytest.raises(GateError) as failure:
        run(
            model,
            out,
            data,
            method="smoothquant",
            samples=8,
            seq_len=64,
            validate=False,
            max_loss=0,
            max_trials=2,
            metric=lambda path: 1 - relative_error(logits(Path(path), ids), expected),
        )
    best, first = failure.value.report.accuracy_tuning.trials
    assert best.float_operators > first.float_operators == 0
    assert best.score > first.score


@pytest.mark.parametrize("needed", [1, 2, 7, 70, 71])
def test_the_search_keeps_to_its_cap(needed):
    for cap in (1, 3, 15):
        tried = []
        found = fewest(70, cap, lambda count, tried=tried: tried.append(count) or count >= needed)
        assert len(set(tried)) == len(tried) <= cap
        assert found is None if needed > 70 else found == needed if cap == 15 else found >= needed


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labels": "class"}, "no class column"),
        ({"labels": "name"}, "no class number in 'name'"),
        ({"labels": "large"}, "has 10 classes"),
        ({"labels": "pair"}, "has 2 labels"),
        ({"metric": lambda path: None}, "returned a NoneType"),
        ({"max_loss": 0.05}, "need --labels"),
    ],
)
def test_what_cannot_score_is_refused(spiked, tmp_path, out, settings, message):
    data = write_pictures(
        tmp_path / "data.parquet", PIXELS[:16], name=["cat"] * 16, pair=[[1, 2]] * 16, large=[10] * 16
    )
    with pytest.raises(InputError, match=message):
        run(spiked, out, data, method="static", **settings)
