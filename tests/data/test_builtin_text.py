"""Calibration with no data, or with too little."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from tokenizers import Tokenizer, models

from pipeline import InputError, Job
from pipeline.data.builtin import TEXT_FOLDER
from pipeline.data.samples import choose_samples
from pipeline.models.finding import find_model
from pipeline.models.source import open_source
from pipeline.planning.analysis import analyse
from shards.inputs.token_feeder import SCORED, is_marked, token_ids
from tests.support import graphs, speakers
from tests.support.helpers import ROOT, cli, report_of, run, write_rows
from tests.support.other_graphs import picture_classifier

SAMPLE = ROOT / "examples/sample.jsonl"


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return speakers.bigram_model(tmp_path_factory.mktemp("speaker"))


def chosen(model, data=None, **settings):
    job, source = Job(model, "unused", data, **settings), open_source(*find_model(str(model))[:2])
    analysis = analyse(job, source)
    return choose_samples(job, source, analysis.feeder, analysis.inventory.vocabulary, True)


def passages(name):
    return [json.loads(line) for line in (TEXT_FOLDER / name).read_bytes().splitlines()]


def spelt(rows):
    return speakers.byte_tokenizer().decode(np.concatenate([token_ids(row) for row in rows]).tolist(), False)


def test_the_text_is_small_varied_and_labelled_and_its_two_parts_share_nothing():
    assert sum(len(file.read_bytes()) for file in TEXT_FOLDER.iterdir()) < 500_000
    assert "model-written" in (TEXT_FOLDER / "README.md").read_text()
    fitted, held_back = passages("calibration.jsonl"), passages("held_back.jsonl")
    for part in (fitted, held_back):
        assert {passage["kind"] for passage in part} == {"prose", "chat", "code", "maths"}
    assert len({passage.get("language") for passage in fitted}) > 10
    openings = Counter(str(passage.get("text") or passage["messages"])[:120] for passage in fitted + held_back)
    assert max(openings.values()) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "awq"},
        {"schedule": "sequential"},
        {"method": "smoothquant"},
        {"method": "static"},
        {"method": "rtn", "dtype": "fp16"},
        {"method": "rtn", "budget_bits": 5},
    ],
    ids=str,
)
def test_every_method_calibrates_on_it(speaker, out, settings):
    report = run(speaker, out, samples=8, seq_len=128, **settings)
    assert report.calibration.sources == {"built-in text": 1024}
    assert (report.status, report.validation.data) == ("passed", "held-back built-in text")


def test_the_log_the_summary_the_page_and_the_card_say_what_was_used(speaker, out):
    result = cli("quantize", speaker, out, "--calibration", SAMPLE)
    assert result.returncode == 0, result.stderr
    sources = report_of(out)["calibration"]["sources"]
    assert 32_768 <= sum(sources.values()) < 32_768 + 512
    card = cli("publish", out, "me/model", "--dry-run").stdout
    for text in (result.stderr, result.stdout, (out / "report.html").read_text(), card):
        assert f"{sources['built-in text']:,} from model-written built-in text" in text
    for text in (result.stdout, card):
        assert "held-out calibration rows" in text
        assert "held-back built-in text" in text


@pytest.mark.parametrize("length", [2, 100, 512, 40_000])
def test_rows_are_full_and_open_as_the_model_expects(speaker, length):
    samples = chosen(speaker, samples=3, seq_len=length)
    assert len(samples.calibration) == 3
    assert {len(row) for row in samples.calibration + samples.gate} == {length}
    assert {token_ids(row)[0] for row in samples.calibration + samples.gate} == {speakers.START}


def test_shuffling_draws_other_passages(speaker):
    first, again, other = (spelt(chosen(speaker, samples=2, shuffle=seed).calibration) for seed in (0, 0, 1))
    assert first == again != other


NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + speakers.TEMPLATE

IN_PARTS = "{% for turn in messages %}<u>{% for part in turn.content %}{{ part.text }}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "mark"), [(speakers.TEMPLATE, "<u>"), (NO_SYSTEM, "<u>"), (IN_PARTS, "<u>"), (None, "User: ")]
)
def test_chats_go_through_the_template_if_there_is_one(tmp_path, template, mark):
    text = spelt(chosen(speakers.bigram_model(tmp_path, template), samples=1000).calibration)
    chats = [passage["messages"] for passage in passages("calibration.jsonl") if passage["kind"] == "chat"]
    assert text.count(mark) >= len(chats)
    assert sum(chat[1]["content"][:20] in text for chat in chats) > 0.8 * len(chats)
    assert ("\nAssistant: " in text) == (template is None)


def test_the_gate_scores_only_the_answers_of_a_chat(speaker):
    chat = next(passage["messages"] for passage in passages("held_back.jsonl") if passage["kind"] == "chat")
    (row,) = chosen(speaker, seq_len=20_000, samples=1).gate
    scored, unscored = spelt([row[row[SCORED]]]), spelt([row[~row[SCORED]]])
    for turn in chat:
        assert turn["content"] in (scored if turn["role"] == "assistant" else unscored)


@pytest.mark.parametrize("role", ["assistant", "user"])
def test_the_users_chats_are_scored_on_their_answers_if_they_have_any(speaker, tmp_path, out, role):
    texts = [text[:100] for text in speakers.sample_texts()]
    chats = [[{"role": "user", "content": f"{text}?"}, {"role": role, "content": text}] for text in texts]
    data = write_rows(tmp_path / "chats.parquet", chats, "messages")
    samples = chosen(speaker, data)
    row = samples.gate_sets[0].rows[0]
    if role == "assistant":
        assert spelt([row[row[SCORED]]]) == texts[-1].strip()
    assert is_marked(row) == (role == "assistant")
    assert not any(map(is_marked, samples.calibration))
    assert run(speaker, out, data, method="rtn").validation.sets[0].kl > 0


def test_short_data_is_topped_up_unless_samples_are_counted(speaker):
    texts = speakers.sample_texts()[:4]
    samples = chosen(speaker, texts)
    own, added = samples.sources.values()
    assert 32_768 <= own + added < 32_768 + 512
    assert spelt(samples.calibration).startswith(f"<s>{texts[0][:100]}")
    assert spelt(samples.gate_sets[0].rows[:1]) not in spelt(samples.calibration)
    assert list(chosen(speaker, texts, samples=2, validate=False).sources) == ["the user's data"]


def test_one_row_is_enough(speaker, out):
    report = run(speaker, out, ["A single short line."], seq_len=128)
    assert [judged.data for judged in report.validation.sets] == ["held-back built-in text"]


def test_long_data_is_topped_up_only_if_it_is_repetitive(speaker, tmp_path):
    logs = write_rows(
        tmp_path / "logs.parquet", [f"INFO request {n} served in {n % 7} ms" for n in range(3000)], "text"
    )
    assert chosen(speaker, logs).sources["built-in text"] == 16_384
    varied = [passage["text"] for passage in passages("calibration.jsonl")[::-1] if "text" in passage]
    assert list(chosen(speaker, varied).sources) == ["the user's data"]


def test_with_no_tokenizer_the_tokens_are_random_and_the_gate_gets_others(model, out):
    result = cli("quantize", model, out, "--samples", "8", "--seq-len", "128")
    assert result.returncode == 0, result.stderr
    assert "1,024 tokens in 8 rows (seeded random tokens)" in result.stderr
    samples = chosen(model)
    assert not {row.tobytes() for row in samples.gate} & {row.tobytes() for row in samples.calibration}


@pytest.mark.parametrize("fault", ["cannot be read", "outside the model's vocabulary"])
def test_a_tokenizer_that_does_not_fit_is_named_before_calibrating_on_it(tmp_path, out, fault):
    model = speakers.predicting(tmp_path / "m", np.eye(64))
    if fault == "cannot be read":
        (model / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match=fault):
        run(model, out)


def test_a_tokenizer_that_cannot_spell_the_text_leaves_the_users_data_usable(speaker, tmp_path, out):
    model = shutil.copytree(speaker, tmp_path / "m")
    Tokenizer(models.Unigram([(letter, -1.0) for letter in "ACGT"])).save(str(model / "tokenizer.json"))
    genes = ["".join(np.random.default_rng(seed).choice(list("ACGT"), 100)) for seed in range(8)]
    assert run(model, out, genes, bits=8).validation.sets[-1].data == "seeded random tokens"
    with pytest.raises(InputError, match="cannot be spelt"):
        run(model, tmp_path / "other")


def test_a_tokenizer_that_drops_most_of_the_text_gets_random_tokens(speaker, tmp_path, out):
    model = shutil.copytree(speaker, tmp_path / "m")
    Tokenizer(models.BPE({str(digit): digit for digit in range(10)}, [])).save(str(model / "tokenizer.json"))
    assert list(run(model, out, samples=2, validate=False).calibration.sources) == ["seeded random tokens"]


def test_a_tokenizer_of_a_smaller_model_neither_convicts_nor_tops_up(tmp_path, out):
    model = graphs.token_model(tmp_path / "m", lambda b, x: x, graphs.Builder().table(64, 1024))
    speakers.byte_tokenizer().save(str(model / "tokenizer.json"))
    report = run(model, out, [{"input_ids": row} for row in graphs.token_rows(8, 64, vocabulary=1024)])
    assert report.status == "passed" and list(report.calibration.sources) == ["the user's data"]


def test_other_models_still_need_data(tmp_path, out):
    with pytest.raises(InputError, match=r"--method gptq needs data.*--calibration DATA"):
        run(picture_classifier(tmp_path / "m"), out)
