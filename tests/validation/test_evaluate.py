import json
import os
from dataclasses import replace
from functools import partial

import fsspec
import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from algorithms.compute.device import CPU
from pipeline import InputError, JobError
from pipeline.data.tokens import Tokenization
from pipeline.evaluation import comparison
from pipeline.evaluation.comparison import evaluate
from pipeline.evaluation.exam import set_exam
from pipeline.evaluation.questions import read_questions
from pipeline.evaluation.ranking import table_lines
from pipeline.isolation import isolated
from pipeline.models.feeders import token_feeder_of
from pipeline.models.finding import find_model
from pipeline.models.source import open_source
from shards.inference.multiple_choice import Prompt, log_likelihoods
from shards.inference.whole_model import WholeModel
from tests.support import graphs
from tests.support.helpers import ROOT, RTN, cli, logits, mean_kl, run

QUESTIONS = ROOT / "examples/questions"
ROWS = graphs.token_rows(96, 128)[:4]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """With a tokenizer in which a letter after a space is one token, as in most real ones."""
    folder = graphs.decoder(tmp_path_factory.mktemp("original"), layers=2, tied=False)
    tokenizer = Tokenizer(models.WordLevel(unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.WordLevelTrainer(vocab_size=graphs.VOCABULARY, special_tokens=["?"], show_progress=False)
    tokenizer.train_from_iterator((path.read_text("utf-8") for path in sorted(QUESTIONS.rglob("*.csv"))), trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def ours(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours") / "out"
    run(original, folder, bits=8, **RTN)
    return folder


@pytest.fixture(scope="module")
def theirs(original, tmp_path_factory):
    """onnxruntime's own int4: one file, with no config beside it."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(original / "model.onnx"), block_size=32)
    quantizer.process()
    path = tmp_path_factory.mktemp("theirs") / "int4.onnx"
    onnx.save(quantizer.model.model, path)
    return path


def opened(folder):
    source = open_source(*find_model(str(folder))[:2])
    decoder = token_feeder_of(source.load()[0], source)
    return WholeModel.load([folder / "model.onnx"], decoder, CPU, 1), Tokenization(source, decoder, None, None)


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def test_models_of_any_tool_are_ranked_by_their_true_figures(original, ours, theirs, data):
    result = cli("evaluate", original, theirs, ours, "--data", data, "--samples", 4, "--json")
    assert result.returncode == 0, result.stderr
    printed = json.loads(result.stdout)
    assert (printed["rows"], printed["tokens"]) == (4, 512)
    assert [(score["rank"], score["model"]) for score in printed["ranking"]] == [(1, str(ours)), (2, str(theirs))]
    before = np.concatenate([log_softmax(logits(original, ids))[:-1] for ids in ROWS])
    true = np.arange(len(before)), np.array(ROWS)[:, 1:].ravel()
    assert printed["original"]["perplexity"] == pytest.approx(np.exp(-before[true].mean()), rel=1e-3)
    for score, path in zip(printed["ranking"], (ours, theirs), strict=True):
        after = np.concatenate([log_softmax(logits(path, ids))[:-1] for ids in ROWS])
        kl = (np.exp(before) * (before - after)).sum(axis=1)
        assert (score["kl"], score["kl_p99"]) == pytest.approx((kl.mean(), np.quantile(kl, 0.99)), rel=0.01)
        assert score["kl_standard_error"] == pytest.approx(kl.reshape(4, -1).mean(axis=1).std(ddof=1) / 2, rel=0.01)
        assert score["top1_agreement"] == pytest.approx((before.argmax(1) == after.argmax(1)).mean(), abs=0.003)
        assert score["perplexity"] == pytest.approx(np.exp(-after[true].mean()), rel=1e-3)
        assert score["decode_kl"] < 0.01
        assert min(score["prompt_tokens_per_second"], score["decode_tokens_per_second"]) > 0
    assert printed["ranking"][1]["bytes"] == theirs.stat().st_size


def test_a_remote_model_in_several_turns_with_memory_of_its_own(original, theirs, data, monkeypatch):
    fsspec.filesystem("memory").pipe("/evaluated/int4.onnx", theirs.read_bytes())
    monkeypatch.setattr(comparison, "SAVED_LOGITS_BYTES", 3 * 128 * graphs.VOCABULARY * 4)
    ballast = np.ones(2**29, np.uint8)
    (score,) = evaluate(original, "memory://evaluated/int4.onnx", data, samples=4, quiet=True).ranking
    assert score.kl == pytest.approx(mean_kl(original, theirs, ROWS), rel=0.01)
    assert 2**24 < score.peak_memory_bytes < ballast.nbytes


def test_a_model_that_gives_nan_ranks_last_and_gets_no_marks(original, theirs, data, tmp_path):
    broken = onnx.load(original / "model.onnx")
    head = next(tensor for tensor in broken.graph.initializer if tensor.name == "head")
    head.raw_data = b"\xff" * len(head.raw_data)
    onnx.save(broken, tmp_path / "nan.onnx")
    result = evaluate(original, [tmp_path / "nan.onnx", theirs], data, samples=2, questions=QUESTIONS, quiet=True)
    good, bad = result.ranking
    assert (bad.model, bad.kl, bad.choices.accuracy, bad.choices.agreement) == (str(tmp_path / "nan.onnx"), None, 0, 0)
    assert "not finite" in list(table_lines(result))[3]

    model, tokenization = opened(original)
    prompts = set_exam(str(QUESTIONS), None, None, tokenization, model.feeder).prompts[-1]
    letters = [tokenization.tokenizer.token_to_id(letter) for letter in "ABCD"]
    before, after = (
        np.array([logits(path, prompt.context)[-1, letters].argmax() for prompt in prompts])
        for path in (original, theirs)
    )
    correct = [question.answer for question in read_questions(str(QUESTIONS))[0]["world_geography"]]
    marks = good.subjects["world_geography"]
    assert (result.shots, good.choices.questions) == (5, 24)
    assert (marks.accuracy, marks.agreement) == ((after == correct).mean(), (after == before).mean())
    assert result.original.subjects["world_geography"].accuracy == (before == correct).mean()


def test_a_lone_file_lends_its_first_questions_as_examples(original, tmp_path):
    (tmp_path / "world_history.csv").write_text("Earth,Mars,Sun,Moon,Venus,B\nSun,Moon,Mars,Earth,Venus,D\n")
    model, tokenization = opened(original)
    exam = set_exam(str(tmp_path / "world_history.csv"), 1, None, tokenization, model.feeder)
    ((prompt,),) = exam.prompts
    text = (
        "The following are multiple choice questions (with answers) about world history.\n\n"
        "Earth\nA. Mars\nB. Sun\nC. Moon\nD. Venus\nAnswer: B\n\nSun\nA. Moon\nB. Mars\nC. Earth\nD. Venus\nAnswer:"
    )
    assert prompt.context.tolist() == tokenization.tokenizer.encode(text).ids
    assert exam.mark([3], [0])[0].model_dump() == {
        "questions": 1, "accuracy": 1, "accuracy_standard_error": None, "agreement": 0
    }  # fmt: skip
    short = set_exam(str(QUESTIONS), None, 2, tokenization, replace(model.feeder, context_length=50))
    assert (short.shortened, {len(prompt.context) for subject in short.prompts for prompt in subject}) == (6, {50})


def forgetful(b, x):
    """It declares a cache, and ignores it."""
    b.output(b.input("past", ["batch", 1, "past", 4]), "present", ["batch", 1, "past", 4])
    return b.linear(b.op("CumSum", x, np.int64(1)), 64, 64)


@pytest.mark.parametrize("build", [graphs.decoder, graphs.plain_attention, partial(graphs.token_model, body=forgetful)])
def test_choices_of_any_length_are_scored_as_in_a_full_pass(tmp_path, build):
    folder, choices = build(tmp_path / "m"), ((5,), (6,), (7, 8), (7, 9, 10))
    prompts = [Prompt(np.array(ROWS[0][:20] + row[:9]), choices) for row in ROWS[1:]]
    for prompt, scores in zip(prompts, log_likelihoods(opened(folder)[0], [prompts]), strict=True):
        for choice, score in zip(choices, scores, strict=True):
            predictions = log_softmax(logits_of(folder, [*prompt.context, *choice]))[len(prompt.context) - 1 :]
            assert score == pytest.approx(predictions[range(len(choice)), choice].sum(), abs=2e-3)


def logits_of(folder, ids):
    return opened(folder)[0].logits(np.array(ids)).astype(np.float64)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": None}, "--data DATA, --questions FILE or both"),
        ({"shots": 2}, "Pass --questions"),
        ({"samples": 0}, "--samples"),
        ({"seq_len": 5000}, "over the model's limit of 1024"),
        ({"column": "body"}, "no body column"),
        ({"questions": QUESTIONS, "shots": 6}, "'astronomy' has 5 questions to use as examples"),
        ({"questions": QUESTIONS / "dev"}, "no test split"),
        ({"quantized": "/nowhere/model"}, "no model at"),
    ],
)
def test_bad_settings_are_refused_before_any_model_runs(original, data, monkeypatch, settings, message):
    monkeypatch.delattr(comparison, "isolated")
    with pytest.raises(InputError, match=message):
        evaluate(original, **{"quantized": original, "data": data} | settings)


def test_an_unfit_model_is_named_with_no_advice_meant_for_quantize(original, data, tmp_path):
    other = graphs.token_model(tmp_path / "other", lambda b, x: x, table=np.ones((200, 64)))
    headless = graphs.products(tmp_path / "headless", [np.ones((64, 64))])
    unknown = graphs.token_model(tmp_path / "unknown", lambda b, x: b.op("Nonesuch", x, domain="com.microsoft"))
    for folder, message in {other: "predicts 200 tokens", headless: "takes no token ids", unknown: "Nonesuch"}.items():
        with pytest.raises(InputError, match=f"{folder.name} .*{message}") as refusal:
            evaluate(original, folder, data, quiet=True)
        assert "--no-validate" not in str(refusal.value)


def test_a_process_that_dies_is_named():
    with (
        pytest.raises(JobError, match="ran the model died"),
        isolated(partial(os._exit, 9), "the model") as ask,
    ):
        list(ask(iter))
