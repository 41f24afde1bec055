"""What the gate stops, and whether it says why."""

from functools import partial

import numpy as np
import pytest

from algorithms.metrics.divergence import Divergence
from algorithms.metrics.fidelity import Fidelity, compare_outputs
from pipeline import GateError, Job
from pipeline.validation import remedies, verdict
from tests.support import graphs, speakers
from tests.support.helpers import SHORT, run, write_rows
from tests.support.other_graphs import drawn, picture_classifier, pictures, save


def failure(*arguments, **settings):
    with pytest.raises(GateError) as caught:
        run(*arguments, **settings)
    return caught.value.report.validation


def test_narrow_data_cannot_flatter_a_poor_model(tmp_path, out):
    model = speakers.bigram_model(tmp_path / "m")
    narrow = np.random.default_rng(0).integers(70, 74, (48, 128)).tolist()
    gate = failure(model, out, write_rows(tmp_path / "d.parquet", narrow), bits=2, max_kl=0.05, **SHORT)
    own, built_in = gate.sets
    assert own.kl < 0.05 < built_in.kl
    assert (gate.kl, gate.data) == (built_in.kl, "held-back built-in text")
    assert "more varied data" in gate.failure


def test_the_users_rows_can_fail_a_model_that_the_built_in_text_passes(tmp_path, out):
    scores = np.zeros((speakers.VOCABULARY,) * 2)
    scores[:, speakers.training_ids()] = 3
    scores[280:] = np.random.default_rng(0).normal(0, 10, scores[280:].shape)
    rare = write_rows(tmp_path / "d.parquet", np.random.default_rng(0).integers(280, 288, (32, 128)).tolist())
    gate = failure(speakers.predicting(tmp_path / "m", scores), out, method="rtn", validation=rare, max_kl=0.03)
    assert [judged.kl > judged.max_kl for judged in gate.sets] == [True, False]
    assert "on validation data" in gate.failure


@pytest.mark.parametrize(
    ("with_data", "max_kl", "limits"),
    [(True, 0.4, [0.4, 1]), (True, 0.3, [0.3, 1]), (True, 2, [2, 5]), (False, 0.4, [1]), (False, 0.39, [0.39])],
)
def test_random_tokens_have_a_limit_of_their_own(model, data, out, with_data, max_kl, limits):
    gate = run(model, out, data if with_data else None, method="rtn", bits=8, max_kl=max_kl).validation
    assert [judged.max_kl for judged in gate.sets] == limits
    assert gate.sets[-1].data == "seeded random tokens"


def test_random_tokens_stop_a_model_that_suits_only_narrow_ids(model, tmp_path, out):
    narrow = write_rows(tmp_path / "d.parquet", graphs.token_rows(48, 128, vocabulary=6))
    gate = failure(model, out, narrow, bits=2, block_size=128, **SHORT)
    assert gate.data == "seeded random tokens"


def test_a_source_of_noise_fails_and_is_blamed(tmp_path, out):
    noise = np.random.default_rng(0).normal(size=(speakers.VOCABULARY,) * 2)
    gate = failure(speakers.predicting(tmp_path / "m", noise), out, method="rtn", bits=8)
    assert gate.kl < 0.01
    assert "no better than chance" in gate.failure
    assert "The source is at fault" in gate.failure


def test_with_no_tokenizer_noise_is_found_on_ids_that_are_text(tmp_path):
    model = graphs.token_model(tmp_path / "m", lambda b, x: b.linear(x, 64, 64), graphs.Builder().table(64, 3000))
    random, shares = np.random.default_rng(0), 1 / np.arange(1, 3001)
    words = write_rows(tmp_path / "words.parquet", random.choice(3000, (8, 512), p=shares / shares.sum()).tolist())
    assert "no better than chance" in failure(model, tmp_path / "a", method="rtn", validation=words).failure
    made_up = write_rows(tmp_path / "ids.parquet", graphs.token_rows(8, 512, vocabulary=3000))
    assert run(model, tmp_path / "b", method="rtn", validation=made_up).status == "passed"


def test_only_a_masked_model_may_give_back_its_input(tmp_path):
    model = speakers.predicting(tmp_path / "m", 12 * np.eye(speakers.VOCABULARY))
    assert "no better than chance" in failure(model, tmp_path / "a", method="rtn").failure
    tokenizer = speakers.byte_tokenizer()
    tokenizer.add_special_tokens(["[MASK]"])
    tokenizer.save(str(model / "tokenizer.json"))
    assert run(model, tmp_path / "b", method="rtn").validation.float_perplexity > speakers.VOCABULARY


def test_a_model_that_knows_only_the_users_kind_of_rows_is_not_taken_for_noise(tmp_path, out):
    scores = np.zeros((speakers.VOCABULARY,) * 2)
    scores[:, speakers.byte_tokenizer().encode("ACGT").ids] = 10
    genes = ["".join(np.random.default_rng(seed).choice(list("ACGT"), 511)) for seed in range(8)]
    own, built_in = run(speakers.predicting(tmp_path / "m", scores), out, genes, method="rtn").validation.sets
    assert own.float_perplexity < 6 < speakers.VOCABULARY < built_in.float_perplexity


def test_a_source_that_is_not_finite_is_blamed(tmp_path, out):
    model = graphs.token_model(tmp_path / "m", lambda b, x: b.op("Sqrt", b.linear(x, 64, 64)))
    assert "The source is at fault" in failure(model, out, method="rtn").failure


def differs_on_one_token(b, x):
    alone = b.op("Equal", b.op("Gather", b.op("Shape", x), np.int64(1)), np.int64(1))
    b.output(b.input("past", ["batch", 1, "past", 4]), "present", ["batch", 1, "past", 4])
    return b.linear(b.op("Where", alone, b.op("Neg", x), x), 64, 64)


@pytest.mark.parametrize("fits", [True, False])
def test_a_source_that_differs_on_one_token_fails_whether_or_not_it_fits(tmp_path, out, request, fits):
    if not fits:
        request.getfixturevalue("no_room")
    gate = failure(graphs.token_model(tmp_path / "m", differs_on_one_token), out, method="rtn")
    assert "one-token steps differ" in gate.failure
    assert "The source is at fault" in gate.failure
    assert gate.decode_check.endswith("shard by shard") != fits


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (partial(graphs.decoder, hidden=128, layers=4), {"method": "rtn"}),
        (partial(graphs.decoder, hidden=128, layers=4), {"method": "dynamic"}),
        (graphs.plain_attention, {"method": "rtn"}),
        (graphs.plain_attention, {"method": "rtn", "format": "qdq"}),
    ],
)
def test_steps_shard_by_shard_give_the_whole_models_figure(tmp_path, request, build, settings):
    model = build(tmp_path / "m")
    whole = run(model, tmp_path / "whole", seq_len=128, **settings).validation
    sizes = request.getfixturevalue("no_room")
    report = run(model, tmp_path / "chained", seq_len=128, **settings)
    assert report.validation.decode_check == "cached steps against a full pass, shard by shard"
    assert report.validation.decode_kl == pytest.approx(whole.decode_kl, rel=0.05, abs=1e-4)
    assert 0 < max(sizes) < 0.8 * report.output_bytes


def test_a_classifier_that_fits_no_worker_has_its_other_outputs_compared(tmp_path, request):
    model, feeds = picture_classifier(tmp_path / "m"), [{"pixels": pictures(32)}]
    whole = run(model, tmp_path / "whole", feeds).validation.outputs
    request.getfixturevalue("no_room")
    chained = run(model, tmp_path / "chained", feeds).validation.outputs
    assert chained.other_snr_db == {"features": pytest.approx(whole.other_snr_db["features"], abs=0.01)}


@pytest.mark.parametrize(
    ("settings", "advised", "not_advised"),
    [
        ({}, "--accuracy-level 0", "--method"),
        ({"accuracy_level": 0}, "--format", "--accuracy-level"),
        ({"method": "dynamic"}, "--method smoothquant", "--accuracy-level"),
        ({"method": "static"}, "--method gptq", "--accuracy-level"),
    ],
)
def test_the_remedy_for_steps_is_one_that_the_job_lacks(settings, advised, not_advised):
    differing, agreeing = Divergence((np.ones(4),)), Divergence((np.zeros(4),))
    message = verdict.on_steps(Job("m", "o", **settings), differing, agreeing)
    assert advised in message
    assert not_advised not in message


@pytest.mark.parametrize("target", ["cpu", "cuda", "webgpu", "dml", "tensorrt"])
@pytest.mark.parametrize("method", ["gptq", "rtn"])
def test_every_remedy_for_error_is_legal_and_changes_the_job(target, method):
    job = Job("m", "o", target=target, method=method)
    for option in remedies.for_error(job, is_language_model=True):
        flag, value = option.split()[:2]
        setting = {flag[2:].replace("-", "_"): value}
        assert Job("m", "o", **{"target": target, "method": method} | setting) != job


def test_a_collapsed_embedding_model_fails(tmp_path, out):
    weights = drawn(w1=(64, 64), w2=(64, 64)) | {"shared": np.random.default_rng(1).normal(0, 4, 64).astype("f4")}
    # One huge input that is never used takes each block's whole range, so all the other weights round to zero.
    weights["w1"][::32] = 1e3
    nodes = [("MatMul", "x w1", "a", {}), ("MatMul", "a w2", "b", {}), ("Add", "b shared", "embedding", {})]
    model = save(tmp_path / "m", nodes, [("x", 1, ["batch", 64])], {"embedding": ["batch", 64]}, weights)
    x = np.random.default_rng(0).normal(size=(32, 64)) * (np.arange(64) % 32 > 0)
    gate = failure(model, out, method="rtn", validation=[{"x": x}])
    assert gate.outputs.snr_db > gate.outputs.min_snr_db
    assert "has collapsed" in gate.failure


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", [(1, 64), (1, None, 64), (1, 64, 256), (1, 3, 80, 80), (1, 50_000), (1, None), ()])
def test_collapse_is_found_in_outputs_of_any_shape_and_noise_is_not_taken_for_it(shape, seed):
    random, sound, collapsed = np.random.default_rng(seed), Fidelity(), Fidelity()
    shared = random.normal(0, 10, [size or 1 for size in shape])
    for _ in range(8):
        varying = random.normal(size=[size or random.integers(3, 9) for size in shape])
        sound += compare_outputs("y", shared + varying, shared + 1 + varying + random.normal(0, 0.1, varying.shape))
        collapsed += compare_outputs("y", shared + varying, shared + 0 * varying)
    assert sound.variation.snr_db > 10
    assert collapsed.variation.snr_db == pytest.approx(0, abs=0.01)


def test_labels_collapse_when_they_are_all_one_and_not_when_a_rare_one_is_missed():
    def variation(labels, chosen):
        pairs = zip(labels, chosen, strict=True)
        return sum((compare_outputs("label", np.array([a]), np.array([b])) for a, b in pairs), Fidelity()).variation

    assert variation([0, 1, 2] * 21 + [999], [0, 1, 2] * 21 + [1]).snr_db > 10
    assert variation([0] * 58 + [1] * 6, [0] * 64).snr_db == pytest.approx(0, abs=0.01)
