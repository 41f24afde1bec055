import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import onnx
import pytest
import tokenizers
import yaml
from huggingface_hub import constants

import deploy.hub
from pipeline import GateError, InputError, JobError, publish
from pipeline.models.finding import find_model
from pipeline.models.origin import origin_of
from pipeline.storage.locations import open_folder
from tests.support import graphs
from tests.support.helpers import RTN, cli, logits, report_of, run, session
from tests.support.hub import Refusal, hub_server
from tests.support.services import free_ports

REPO = "owner/model"
OWN_LICENSE = "license: other\nlicense_name: own\nlicense_link: LICENSE\n---\n"
REPORTS = ("report.json", "report.html")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """For this process, in which the client has already read its settings, and for its children."""
    with hub_server(tmp_path / "hub-home") as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_CACHE": str(tmp_path / "hub-home/hub"),
            "HF_TOKEN_PATH": str(tmp_path / "hub-home/token"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(deploy.hub, "FIRST_PAUSE", 0)
        yield server


@pytest.fixture(scope="module")
def passed(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("passed") / "out"
    run(model, folder, method="rtn")
    return folder


@pytest.fixture
def copy(passed, out):
    return shutil.copytree(passed, out)


def download(hub, folder):
    huggingface_hub.HfApi(hub.url).snapshot_download(REPO, local_dir=folder)
    return folder


def metadata(hub):
    return yaml.safe_load(hub.files(REPO)["README.md"].decode().split("---\n")[1])


def refuse(status, headers=None):
    def hook():
        raise Refusal(status, "Injected", {}, headers or {})

    return hook


def add_tokenizer(folder):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet(), key=lambda letter: letter != "Ġ")
    vocabulary = ["Ġ", *sorted(letters[1:])][: graphs.VOCABULARY]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    return folder


def test_one_private_commit_holds_the_model_and_a_second_run_commits_nothing(hub, copy, tmp_path):
    (copy / "notes.txt").write_text("not part of the model")
    result = cli("publish", copy, REPO, "--base-model", "maker/base", "--license", "Apache-2.0")
    assert result.returncode == 0, result.stderr
    assert hub.repos[REPO].private
    assert hub.files(REPO).keys() == {".gitattributes", "README.md", *REPORTS, *report_of(copy)["files"]}
    assert metadata(hub).items() >= {"base_model": "maker/base", "license": "apache-2.0"}.items()
    assert f"{report_of(copy)['validation']['kl']:.3g}" in hub.files(REPO)["README.md"].decode()
    assert np.array_equal(logits(download(hub, tmp_path / "fresh"), [5, 6, 7]), logits(copy, [5, 6, 7]))
    assert not publish(copy, REPO, base_model="maker/base", license="apache-2.0").changed
    assert len(hub.commits(REPO)) == 1


def test_every_file_that_the_graph_names_is_published(hub, tmp_path, out):
    b = graphs.Builder()
    x = b.input("x", ["rows", 256])
    for name in "abc":
        x = b.linear(x, 256, 256, name)
    bias = onnx.numpy_helper.from_array(b.random.normal(size=(2, 256)).astype(np.float32), "bias")
    b.output(b.op("Add", x, b.op("Constant", value=bias)), "y", ["rows", 256])
    source = b.save(tmp_path / "m", all_tensors_to_one_file=False, convert_attribute=True, size_threshold=0)
    run(source, out, max_file_size=40_000, **RTN)
    hub.add(REPO, {".gitignore": "\n".join(report_of(out)["files"]).encode()})
    publish(out, REPO, allow_unvalidated=True)
    assert sum(name.endswith(".data") for name in hub.files(REPO)) >= 3
    assert "not validated" in hub.files(REPO)["README.md"].decode()
    feeds = {"x": np.ones((2, 256), np.float32)}
    assert np.array_equal(session(download(hub, tmp_path / "fresh")).run(None, feeds), session(out).run(None, feeds))


@pytest.mark.parametrize(
    ("build", "settings", "uses", "prints"),
    [
        (lambda folder: add_tokenizer(graphs.decoder(folder)), {}, "genai.Model", "The capital of France is"),
        (lambda folder: add_tokenizer(graphs.plain_attention(folder)), {}, "Tokenizer.from_file", None),
        (graphs.decoder, {"layout": "transformers.js"}, "onnx/model_q4.onnx", "(1, 3, 128)"),
        (lambda folder: graphs.products(folder, [np.ones((64, 64))]), {}, "get_inputs", "'x'"),
    ],
    ids=["genai", "plain", "web", "no tokens"],
)
def test_the_cards_snippet_runs(hub, tmp_path, out, build, settings, uses, prints):
    source = build(tmp_path / "m")
    (source / "config.json").write_text("{}")
    run(source, out, **RTN | settings)
    card = publish(out, REPO, revision="next/one", allow_unvalidated=True).card
    assert not hub.commits(REPO) and len(hub.commits(REPO, "next/one")) == 1
    (snippet,) = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    result = subprocess.run([sys.executable, "-c", snippet], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    if prints is None:  # the likeliest next token
        tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
        token = logits(out, tokenizer.encode("The capital of France is").ids)[-1].argmax()
        prints = f"{tokenizer.decode([token])}\n"
        assert result.stdout == prints
    assert uses in snippet and prints in result.stdout


def test_a_new_model_replaces_the_old_ones_files_and_no_others(hub, model, copy):
    hub.add(REPO, {"notes.md": b"mine"})
    publish(copy, REPO)
    (old,) = (name for name in hub.files(REPO) if name.endswith(".data"))
    run(model, copy, method="rtn", bits=8, publish=REPO)
    assert old not in hub.files(REPO)
    assert hub.files(REPO).keys() >= {"notes.md", *report_of(copy)["files"]}
    assert not hub.repos[REPO].private


def test_a_finished_job_still_publishes_and_then_sends_nothing(hub, model, copy):
    run(model, copy, method="rtn", publish=REPO)
    hub.requests.clear()
    run(model, copy, method="rtn", publish=REPO)
    assert len(hub.commits(REPO)) == 1
    assert hub.requests == ["whoami", "info"]


def test_an_output_on_s3_is_published_without_its_bucket(hub, s3, model, tmp_path):
    url = s3.folder(model=model)
    result = cli("quantize", f"{url}/model", f"{url}/out", "--method", "rtn", "--publish", REPO, env=s3.environment)
    assert result.returncode == 0, result.stderr
    assert np.isfinite(logits(download(hub, tmp_path / "fresh"), [5, 6])).all()
    assert not any(url[-32:].encode() in content for content in hub.files(REPO).values())


def test_paths_and_stack_traces_stay_behind_and_the_origin_is_carried(hub, model, tmp_path, out):
    source = shutil.copytree(model, tmp_path / "m")
    graph = onnx.load(source / "model.onnx", load_external_data=False)
    graph.doc_string = "from s3://secret-bucket/run"
    for node in graph.graph.node:
        node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value='File "/home/secret/net.py", line 3')
    onnx.save(graph, source / "model.onnx")
    config = {"_name_or_path": "secret/run-7", "inner": {"vocab_file": "/data/secret"}, "separator": "/"}
    (source / "config.json").write_text(json.dumps(config))
    (source / "README.md").write_text("---\nlicense: mit\nbase_model: [maker/base]\n---\nsecret notes")
    run(source, out, method="rtn")
    publish(out, REPO)
    assert [name for name, content in hub.files(REPO).items() if b"secret" in content] == []
    assert json.loads(hub.files(REPO)["config.json"]) == {"inner": {}, "separator": "/"}
    assert metadata(hub).items() >= {"base_model": "maker/base", "license": "mit"}.items()
    fresh = download(hub, tmp_path / "fresh")
    assert np.array_equal(logits(fresh, [5, 6]), logits(out, [5, 6]))
    assert publish(fresh, "owner/mirror").changed


@pytest.mark.parametrize("exists", [True, False])
def test_a_configs_name_is_the_base_model_only_if_the_hub_knows_it(hub, model, tmp_path, out, exists):
    source = shutil.copytree(model, tmp_path / "m")
    (source / "config.json").write_text('{"_name_or_path": "maker/base"}')
    hub.add("maker/base" if exists else "maker/other", {"README.md": b"---\nlicense: mit\nbase_model: a/b\n---\n"})
    run(source, out, **RTN)
    publish(out, REPO, allow_unvalidated=True)
    assert [metadata(hub).get(key) for key in ("base_model", "license")] == (
        ["maker/base", "mit"] if exists else [None, None]
    )


@pytest.mark.parametrize("name", ["cache/maker--base", "runs/v1..2", "runs/last-", "clones/base.git", "a/" + "b" * 97])
def test_a_configs_name_that_no_repository_can_have_is_passed_over(hub, model, tmp_path, out, name):
    source = shutil.copytree(model, tmp_path / "m")
    (source / "config.json").write_text(json.dumps({"_name_or_path": name}))
    run(source, out, **RTN)
    publish(out, REPO, allow_unvalidated=True)
    assert "base_model" not in metadata(hub)


@pytest.mark.parametrize(
    ("file", "text", "link"),
    [
        ("LICENSE", "terms", "LICENSE"),
        ("license.txt", "terms", f"https://huggingface.co/{REPO}/blob/main/license.txt"),
        ("README.md", f"---\nbase_model: a/b\n{OWN_LICENSE}", "https://huggingface.co/a/b/blob/main/LICENSE"),
        ("README.md", f"---\n{OWN_LICENSE}", None),
    ],
    ids=["usual name", "other name", "only in the base model", "nowhere"],
)
def test_the_licences_link_is_of_a_form_that_the_hub_takes_and_leads_to_a_file(model, tmp_path, out, file, text, link):
    source = shutil.copytree(model, tmp_path / "m")
    (source / file).write_text(text)
    run(source, out, **RTN)
    card = publish(out, REPO, allow_unvalidated=True, dry_run=True).card
    assert yaml.safe_load(card.split("---\n")[1]).get("license_link") == link


@pytest.mark.parametrize("cached", [False, True], ids=["by id", "in the cache"])
def test_a_source_on_the_hub_is_the_base_model(hub, cached):
    hub.add("maker/base", {"model.onnx": b"graph", "README.md": b"---\nlicense: mit\nbase_model: a/b\n---\n"})
    url = huggingface_hub.HfApi().snapshot_download("maker/base") if cached else "hf://maker/base"
    assert origin_of(find_model(url)) == {"base_model": "maker/base", "license": "mit"}


@pytest.mark.parametrize("exists", [True, False])
def test_a_card_that_the_hub_refuses_costs_no_upload(hub, passed, exists):
    if exists:
        hub.add(REPO, {})
    with pytest.raises(InputError, match=r"must be one of.*--license"):
        publish(passed, REPO, license="apache2")
    assert hub.requests == ["info", "validate"]


def test_a_hub_that_is_down_costs_no_work(hub, model, out, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(JobError, match="Run the same command again"):
        patch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{free_ports(1)[0]}")
        run(model, out, method="rtn", publish=REPO)
    assert publish(out, REPO).changed


def test_text_in_a_report_stays_text_in_the_card(hub, copy, monkeypatch):
    report = report_of(copy)
    report["validation"]["processor"] = "<img src=x>\n# [a](https://a.example) | ```"
    (copy / "report.json").write_text(json.dumps(report))
    monkeypatch.delenv("HF_TOKEN")
    card = publish(copy, REPO, dry_run=True).card
    assert "<img" not in card and "[a]" not in card and card.count("```") == 2
    assert hub.requests == []


def test_a_failed_gate_publishes_nothing(hub, model, out):
    with pytest.raises(GateError):
        run(model, out, method="rtn", max_kl=1e-6, publish=REPO)
    result = cli("publish", out, REPO, "--allow-unvalidated")
    assert result.returncode == 3 and "failed validation" in result.stderr
    assert not hub.repos


def test_an_unvalidated_output_needs_the_flag(hub, model, out):
    run(model, out, **RTN)
    with pytest.raises(GateError, match="--allow-unvalidated"):
        publish(out, REPO)
    assert not hub.repos


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("pattern", ["*.data", "model.onnx", "genai_config.json"])
@pytest.mark.parametrize("harm", [flip_a_byte, os.remove])
def test_files_that_changed_since_the_gate_are_refused(hub, copy, pattern, harm):
    (path,) = copy.glob(pattern)
    harm(path)
    with pytest.raises(GateError, match=path.name):
        publish(copy, REPO)
    assert not hub.repos


def test_a_rerun_does_not_publish_data_that_was_damaged_since(hub, model, copy):
    flip_a_byte(*copy.glob("*.data"))
    with pytest.raises(InputError, match="damaged or edited"):
        run(model, copy, method="rtn", publish=REPO)
    assert not hub.commits(REPO)


def test_a_report_cannot_name_a_file_outside_its_folder(hub, copy):
    report = report_of(copy)
    shutil.copy(copy / "genai_config.json", copy.parent / "private")
    report["files"]["../private"] = report["files"]["genai_config.json"]
    (copy / "report.json").write_text(json.dumps(report))
    with pytest.raises(InputError, match="outside its folder"):
        publish(copy, REPO)


@pytest.mark.parametrize(
    ("settings", "token", "cause"),
    [
        ({"publish": "no-owner"}, None, "owner/name"),
        ({"publish": "a/b/c"}, None, "owner/name"),
        ({"publish": ""}, None, "owner/name"),
        ({"publish": REPO, "validate": False}, None, "--no-validate"),
        ({"publish": REPO}, "", "HF_TOKEN"),
        ({"publish": REPO}, "hf_wrong", "rejects the token"),
    ],
)
def test_a_job_that_could_not_publish_is_refused_before_any_work(hub, model, out, monkeypatch, settings, token, cause):
    monkeypatch.setenv("HF_TOKEN", hub.token if token is None else token)
    with pytest.raises(InputError, match=cause):
        run(model, out, method="rtn", **settings)
    assert not list(out.parent.glob("out*"))


def test_a_token_that_can_only_read_is_refused_before_any_work(hub, model, out):
    hub.role = "read"
    with pytest.raises(InputError, match="can only read"):
        run(model, out, method="rtn", publish=REPO)
    assert not list(out.parent.glob("out*"))


def test_a_stored_token_is_used(hub, passed, monkeypatch, tmp_path):
    monkeypatch.delenv("HF_TOKEN")
    (tmp_path / "hub-home").mkdir(exist_ok=True)
    (tmp_path / "hub-home/token").write_text(hub.token)
    publish(passed, REPO, public=True)
    assert not hub.repos[REPO].private


@pytest.mark.parametrize("fault", ["create", "commit", "lost answer", "overtaken"])
def test_retries_end_in_one_commit(hub, passed, fault):
    if fault == "lost answer":
        hub.after["commit"] = [refuse(504)]
    elif fault == "overtaken":
        hub.before["commit"] = [lambda: hub.add(REPO, {"notes.md": b"mine"})]
    else:
        hub.before[fault] = [refuse(503)]
    assert publish(passed, REPO).changed
    assert sum("shardquant" in commit.message for commit in hub.commits(REPO)) == 1
    assert hub.requests.count("store") == len(hub.blobs)


@pytest.mark.parametrize(("handler", "status", "error"), [("store", 403, InputError), ("commit", 500, JobError)])
def test_a_lasting_failure_commits_nothing_and_shows_no_secret(hub, passed, handler, status, error):
    hub.before[handler] = [refuse(status)] * 50
    with pytest.raises(error) as caught:
        publish(passed, REPO)
    assert str(status) in str(caught.value)
    assert hub.token not in str(caught.value) and "signed-secret" not in str(caught.value)
    assert not hub.commits(REPO)


@pytest.mark.parametrize(
    ("handler", "headers", "pause"),
    [
        ("info", {"RateLimit": '"api";r=0;t=200'}, 201),
        ("commit", {"RateLimit": '"api";r=600;t=200', "Retry-After": "30"}, 30),
        ("commit", {"Retry-After": "86400"}, 300),
    ],
)
def test_a_rate_limit_is_waited_out(hub, passed, monkeypatch, handler, headers, pause):
    pauses = []
    monkeypatch.setattr(deploy.hub, "time", SimpleNamespace(sleep=pauses.append))
    hub.before[handler] = [refuse(429, headers)]
    assert publish(passed, REPO).changed
    assert pauses == [pause]


def test_a_source_on_the_hub_is_seen_to_change(hub):
    hub.add("maker/moving", {"model.onnx": b"before"})
    folder = open_folder("hf://maker/moving")
    before = folder.fingerprint("model.onnx")
    hub.add("maker/moving", {"model.onnx": b"after!"})
    assert folder.fingerprint("model.onnx") != before
