import shutil

from tokenizers import Tokenizer, models, pre_tokenizers

from pipeline.validation import whole_checks
from pipeline.validation.prompts import PROMPTS
from pipeline.validation.whole_tasks import GENERATED_TOKENS
from tests.support import graphs
from tests.support.helpers import logits, run


def with_tokenizer(model, folder, first=3):
    words = [*dict.fromkeys(" ".join(PROMPTS).split()), *(f"w{index}" for index in range(graphs.VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel(dict(zip(words, range(first, first + 125), strict=False)), "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(shutil.copytree(model, folder) / "tokenizer.json"))
    return tokenizer


def test_the_report_shows_each_models_greedy_text(tmp_path, out):
    tokenizer = with_tokenizer(graphs.decoder(tmp_path / "bare", tied=False), tmp_path / "m")
    validation = run(tmp_path / "m", out, method="rtn").validation
    assert 0 < validation.kl_standard_error < validation.kl < validation.kl_p99
    assert [sample.prompt for sample in validation.generations] == list(PROMPTS)
    sample = validation.generations[0]
    for folder, text in {tmp_path / "m": sample.original, out: sample.quantized}.items():
        ids = tokenizer.encode(sample.prompt).ids
        for _ in range(GENERATED_TOKENS):
            ids.append(int(logits(folder, ids)[-1].argmax()))
        assert sample.prompt + text == tokenizer.decode(ids[: [*ids, 2].index(2)])


def test_a_large_float_model_is_not_loaded(model, tmp_path, out, monkeypatch):
    with_tokenizer(model, tmp_path / "m")
    monkeypatch.setattr(whole_checks, "LARGEST_FLOAT_SAMPLED", 1000)
    assert [sample.original for sample in run(tmp_path / "m", out, method="rtn").validation.generations] == [None] * 3


def test_a_tokenizer_of_another_model_costs_only_the_samples(model, tmp_path, out):
    with_tokenizer(model, tmp_path / "m", first=5000)
    validation = run(tmp_path / "m", out, method="rtn").validation
    assert (validation.passed, validation.generations) == (True, [])
