"""A checkpoint is read where it lies, by every command, and no float copy is made."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from pipeline import Job
from pipeline.evaluation.comparison import evaluate
from pipeline.preview import preview
from pipeline.storage.folders import LocalFolder
from pipeline.storage.store import key_of
from shards import solving
from tests.support import graphs
from tests.support.checkpoints import edited, reference_logits
from tests.support.helpers import RTN, SHORT, cli, digests, files_in, logits, relative_error, run, write_rows
from tests.support.hub import hub_server

IDS = range(3, 30)
pytestmark = pytest.mark.usefixtures("short_gate")


@pytest.fixture(scope="module")
def in_parts(checkpoint, tmp_path_factory):
    import transformers

    folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("parts") / "m")
    (folder / "model.safetensors").unlink()
    transformers.AutoModelForCausalLM.from_pretrained(checkpoint).save_pretrained(folder, max_shard_size="200KB")
    return folder


@pytest.fixture(scope="module")
def plain_digests(checkpoint, tmp_path_factory):
    """From the command, whose builders have a process of their own."""
    output = tmp_path_factory.mktemp("plain") / "out"
    result = cli("quantize", checkpoint, output, "--method", "rtn", "--no-validate")
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    return digests(output, "*.data")


def test_it_passes_the_gate_and_keeps_its_configs_and_licence(checkpoint, data, tmp_path, out):
    folder = edited(checkpoint, tmp_path / "m", lambda tensors: tensors.update(v_head=tensors["model.norm.weight"]))
    for name in ("LICENSE", "Licence.md", "COPYING"):
        (folder / name).write_text("Terms")
    (folder / "driver_licence_holders.csv").write_text("Private")
    report = run(folder, out, data, bits=8, **SHORT)
    assert not (out / "driver_licence_holders.csv").exists()
    assert relative_error(logits(out, IDS), reference_logits(checkpoint, IDS)) < 0.03
    assert report.validation.sets[-1].data == "held-back built-in text"
    assert {"genai_config.json", "tokenizer.json"} <= report.files.keys()
    for name in ("config.json", "generation_config.json", "LICENSE", "Licence.md", "COPYING"):
        assert (out / name).read_bytes() == (folder / name).read_bytes()
    stored = sum(map(len, files_in(tmp_path / "out.work").values()))
    assert stored < (folder / "model.safetensors").stat().st_size / 2
    assert run(folder, out, data, bits=8, **SHORT) == report


def test_the_gate_runs_it_shard_by_shard_where_it_does_not_fit(checkpoint, out, no_room):
    assert run(checkpoint, out, method="rtn").status == "passed"
    assert no_room


@pytest.mark.parametrize(
    "settings",
    [{"method": "awq"}, {"schedule": "sequential"}, {"budget_bits": 6}, {"method": "smoothquant"}, {"dtype": "fp16"}],
    ids=str,
)
def test_other_methods_and_schedules_take_it(checkpoint, data, out, settings):
    assert run(checkpoint, out, data, **SHORT | settings).status == "passed"


def test_one_in_several_files_gives_the_same_bytes(in_parts, out, plain_digests):
    assert len(list(in_parts.glob("*.safetensors"))) > 2
    run(in_parts, out, **RTN)
    assert digests(out, "*.data") == plain_digests


def test_one_on_s3_is_read_by_ray_workers(s3, cluster, in_parts, plain_digests):
    url = s3.folder(model=in_parts)
    flags = ["--method", "rtn", "--executor", "ray"]
    result = cli("quantize", f"{url}/model", f"{url}/out", *flags, env=s3.environment | cluster.environment)
    assert result.returncode == 0, result.stderr
    assert plain_digests.items() <= s3.digests(f"{url}/out").items()


@pytest.mark.servers
def test_one_on_the_hub_is_read_at_one_commit_and_from_the_cache(in_parts, tmp_path, out, plain_digests):
    from huggingface_hub import snapshot_download

    with hub_server(tmp_path / "home") as hub:
        hub.add("owner/model", files := files_in(in_parts))
        ruined = {name: bytes(len(content)) for name, content in files.items() if name.endswith(".safetensors")}
        cached = sorted(ruined)[0]
        options = {"endpoint": hub.url, "token": hub.token, "cache_dir": tmp_path / "home/hub"}
        snapshot_download("owner/model", allow_patterns=[cached], **options)
        hub.downloads.clear()
        hub.after["download"] = [lambda: hub.add("owner/model", ruined)]
        environment = hub.environment | {"HF_HUB_CACHE": str(options["cache_dir"])}
        command = ["quantize", "hf://owner/model", out, "--method", "rtn", "--no-validate"]
        result = cli(*command, env=environment)
        assert result.returncode == 0, result.stderr
        assert digests(out, "*.data") == plain_digests
        assert ruined.keys() - hub.downloads == {cached}
        hub.add("owner/model", files)  # the same files again, in another commit
        assert "Nothing to do" in cli(*command, env=environment).stderr


def test_a_plan_needs_only_its_headers(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "m")
    content = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(content[: 8 + int.from_bytes(content[:8], "little")])
    whole, bare = (preview(Job(model, "unused")) for model in (checkpoint, folder))
    assert bare["output_bytes"] == whole["output_bytes"] < len(content) / 2
    assert (whole["missing_data_files"], bare["missing_data_files"]) == ([], ["model.safetensors"])


def test_evaluate_takes_it_as_the_original(checkpoint, tmp_path, out):
    run(checkpoint, out, **RTN)
    rows = graphs.token_rows(96, 128)[:2]
    result = evaluate(checkpoint, [out], write_rows(tmp_path / "rows.parquet", rows), quiet=True)
    both = (
        np.stack([each(folder, row) for row in rows])
        for each, folder in [(reference_logits, checkpoint), (logits, out)]
    )
    p, q = (x - np.logaddexp.reduce(x, axis=2, keepdims=True) for x in both)
    assert result.ranking[0].kl == pytest.approx((np.exp(p) * (p - q)).sum(axis=2)[:, :-1].mean(), rel=0.1)


def test_a_head_that_fine_tuning_parted_from_its_table_is_kept(checkpoint, tmp_path, out):
    run(edited(checkpoint, tmp_path / "m", tie_word_embeddings=True), out, bits=8, **RTN)
    assert relative_error(logits(out, IDS), reference_logits(checkpoint, IDS)) < 0.03
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False


def test_a_metric_scores_it_as_a_file(checkpoint, data, out):
    errors = []

    def metric(path):
        errors.append(relative_error(logits(Path(path), IDS), reference_logits(checkpoint, IDS)))
        return 1 - errors[-1]

    run(checkpoint, out, data, method="rtn", metric=metric, max_loss=0.5, **SHORT)
    assert errors[0] < 1e-4 < errors[1]


def test_shards_that_were_solved_from_an_earlier_releases_export_are_reused(
    checkpoint, model, tmp_path, out, monkeypatch
):
    folder = LocalFolder(checkpoint)
    key = key_of({name: folder.fingerprint(name) for name in folder.listing()})
    run(model, tmp_path / "first", work=tmp_path / "work", **RTN)
    (store,) = (tmp_path / "work").glob("**/solutions")
    shutil.copytree(model, store.parent / "exports" / key, copy_function=shutil.copy2)
    monkeypatch.delattr(solving, "solve")
    assert all(shard.resumed for shard in run(checkpoint, out, work=tmp_path / "work", **RTN).shards)
