import numpy as np
import pytest

from pipeline import GateError, InputError
from pipeline.planning import costs
from pipeline.validation.comparison import CompareTask
from pipeline.workers import machine
from shards import solving, stitching
from tests.support import graphs
from tests.support.helpers import SHORT, cli, digests, logits, mean_kl, report_of, run

GATE_ROWS = graphs.token_rows(96, 128)[8:40]


def test_the_figures_are_those_of_the_delivered_files(model, data, out):
    run(model, out, data, **SHORT)
    figures = report_of(out)["validation"]
    assert (figures["tokens"], figures["data"]) == (4096, "held-out calibration rows")
    assert figures["kl"] == pytest.approx(mean_kl(model, out, GATE_ROWS), rel=0.01)
    before, after = (np.concatenate([logits(folder, ids)[:-1] for ids in GATE_ROWS]) for folder in (model, out))
    assert figures["top1_agreement"] == pytest.approx((before.argmax(1) == after.argmax(1)).mean(), abs=0.003)
    following = np.array(GATE_ROWS)[:, 1:].ravel()
    for name, x in {"float_perplexity": before, "perplexity": after}.items():
        loss = np.logaddexp.reduce(x, axis=1) - x[np.arange(len(x)), following]
        assert figures[name] == pytest.approx(np.exp(loss.mean()), rel=0.002)


def test_with_no_data_the_report_says_that_tokens_were_random(model, out):
    assert run(model, out, method="rtn").validation.data == "seeded random tokens"


def test_a_failed_gate_exits_3_and_writes_only_the_report(model, out):
    result = cli("quantize", model, out, "--method", "rtn", "--max-kl", "1e-6")
    assert result.returncode == 3
    assert "--max-kl" in result.stderr.splitlines()[-1]
    assert sorted(path.name for path in out.iterdir()) == ["report.html", "report.json"]
    assert report_of(out)["status"] == "failed"


def test_a_failed_gate_keeps_the_earlier_model_and_the_solves(model, data, out, monkeypatch):
    run(model, out, method="rtn")
    earlier = digests(out, "*")
    with pytest.raises(GateError):
        run(model, out, data, max_kl=1e-6, **SHORT)
    assert digests(out, "*") == earlier
    assert report_of(out / "failed")["status"] == "failed"
    monkeypatch.delattr(solving, "solve")
    assert run(model, out, data, **SHORT).status == "passed"
    assert not (out / "failed").exists()


@pytest.mark.parametrize("byte", [0x3F, 0xFF], ids=["wrong", "NaN"])
def test_damage_in_stitching_fails_the_default_gate(model, out, monkeypatch, byte):
    original = stitching.file_content

    def damaged(*arguments):
        return (bytes([byte]) * len(chunk) if len(chunk) == 1280 else chunk for chunk in original(*arguments))

    monkeypatch.setattr(stitching, "file_content", damaged)
    with pytest.raises(GateError):
        run(model, out, method="rtn")
    assert not report_of(out)["validation"]["passed"]


def test_a_model_that_cannot_be_validated_is_refused_with_the_remedy(tmp_path, out):
    with pytest.raises(InputError, match="--no-validate"):
        run(graphs.products(tmp_path / "m", [np.ones((64, 64))]), out, method="rtn")


def test_figures_are_those_of_the_accuracy_level_that_the_model_will_run_at(tmp_path, out):
    table = graphs.Builder().table(256)
    table[:, 0] *= 1000  # which leaves int8 nothing for the rest of its block
    weight = graphs.Builder().matrix(256, 256)
    weight[0] = 0
    model = graphs.token_model(tmp_path / "m", lambda b, x: b.op("MatMul", x, weight), table)
    settings = {"method": "rtn", "bits": 8, "symmetric": True, "head_bits": "float"}
    exact, fast = (run(model, out, accuracy_level=level, **settings).validation for level in (0, 4))
    assert fast.kl > 10 * exact.kl
    assert fast.processor
    assert fast.onnxruntime


def test_workers_that_share_the_head_give_the_figures_of_one(model, data, tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "SHARE_FLOPS", 1)
    shares, compare = [], CompareTask.run
    monkeypatch.setattr(CompareTask, "run", lambda self, context: shares.append(self.share) or compare(self, context))
    alone, shared = (run(model, tmp_path / str(n), data, workers=n, threads=1, **SHORT) for n in (1, 2))
    assert shared.validation == alone.validation
    assert len(shares) == 1 + min(2, machine.cores())
