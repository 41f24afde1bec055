"""OUTPUT gets every file that the source's loaders may need, and none that is private or of no use."""

import json
import shutil
import zipfile

import numpy as np
import pytest

from pipeline import InputError, Job, package, quantize
from pipeline.models import companions
from pipeline.models.source import open_source
from pipeline.publishing import release
from pipeline.storage.folders import LocalFolder
from tests.support import decoder_forms, graphs
from tests.support.helpers import RTN, files_in, run, session, write_files

NEEDED = [
    "modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors", "sentence_bert_config.json", "source.spm",
    "sentencepiece.bpe.model", "tekken.json", "additional_chat_templates/tool_use.jinja", "tokens.txt", "voices.bin",
    "voices/af.bin", "espeak-ng-data/lang/gmw/en", "selected_tags.csv", "inference.yml", "style.onnx_adapter",
    "THIRD_PARTY_NOTICES.md", "LICENSES/MIT.txt", "never-seen-before.xyz", "Open_Model_License.pdf", "phonemes.tsv",
]  # fmt: skip
LEFT = [
    ".env", ".git/config", "._model.onnx", "hf_token.txt", "credentials.json", "id_rsa", "model.safetensors",
    "pytorch_model.bin", "model_fp16.onnx", "model_fp16.onnx_data", "model_fp16.onnx.json", "training_args.bin",
    "trainer_state.json", "runs/events", "checkpoint-500/config.json", "train.csv", "rows.parquet", "export.log",
    "calibration.txt", "export.py", "README.md", "int8/model.onnx", "report.json", "alpaca_data.json",
    "calib_inputs.npy", "args.pkl", "license.key",
]  # fmt: skip
OWN = {"model.onnx", "report.json", "report.html"}


@pytest.fixture
def source(tmp_path):
    return graphs.products(tmp_path / "m", [np.ones((64, 64))])


def copied(out):
    return {name for name in files_in(out).keys() - OWN if not name.endswith(".data")}


def test_what_is_copied_and_what_is_said(source, out, capsys):
    write_files(source, {name: name for name in NEEDED + LEFT})
    quantize(Job(source, out, **RTN))
    assert {name: files_in(out)[name].decode() for name in copied(out)} == {name: name for name in NEEDED}
    said = "".join(line for line in capsys.readouterr().err.splitlines() if "Not copied" in line)
    assert [name for name in LEFT if name.split("/")[0] not in said] == []
    assert "hf_token" not in (out / "report.json").read_text()


def test_a_changed_file_is_delivered_again(source, out):
    for content in ("before", "after!"):
        run(write_files(source, {"1_Pooling/config.json": content}), out, **RTN)
        assert (out / "1_Pooling/config.json").read_text() == content


def test_the_jobs_own_data_and_places_are_not_copied(model, tmp_path):
    source = write_files(shutil.copytree(model, tmp_path / "m"), {"mine.json": "[[3, 4, 5]]"})
    first, again = (run(source, source / "q", source / "min*.json", work=source / "w", validate=False) for _ in "12")
    assert first == again and copied(source / "q") == {"genai_config.json"}


def test_code_is_copied_only_if_a_config_asks_for_some(source, out):
    write_files(source, {"tokenization_own.py": "", "preprocessor_config.json": '{"auto_map": {}}'})
    assert "tokenization_own.py" in run(source, out, **RTN).files


def test_a_link_out_of_the_folder_is_not_followed(source, tmp_path, out):
    write_files(tmp_path, {"private/notes.json": "{}"})
    (source / "extra.json").symlink_to(tmp_path / "private/notes.json")
    (source / "extras").symlink_to(tmp_path / "private")
    run(source, out, **RTN)
    assert not copied(out)


def test_a_checkpoint_in_the_hubs_cache_is_all_links(source, tmp_path):
    blobs, snapshot = write_files(tmp_path / "blobs", {"1": "{}", "2": "words"}), tmp_path / "snapshot"
    snapshot.mkdir()
    for name, blob in {"config.json": "1", "tekken.json": "2"}.items():
        (snapshot / name).symlink_to(blobs / blob)
    export = open_source(LocalFolder(source), ["model.onnx"])
    assert "tekken.json" in companions.with_attachments(export, LocalFolder(snapshot), False, []).attachments


def test_a_file_among_strangers_takes_only_its_own_along(source, out):
    (source / "model.onnx").rename(source / "amy.onnx")
    write_files(source, {"amy.onnx.json": "amy", "john.onnx.json": "john", "MODEL_CARD": "terms", "taxes/2026.txt": ""})
    run(source / "amy.onnx", out, **RTN)
    assert copied(out) == {"model.onnx.json", "MODEL_CARD"}
    assert (out / "model.onnx.json").read_text() == "amy"


def test_a_repository_with_its_graph_in_a_folder(source, tmp_path, out):
    repository = write_files(tmp_path / "repository", {"config.json": "{}", "1_Pooling/config.json": "{}"})
    shutil.move(source, repository / "onnx")
    run(repository / "onnx/model.onnx", out, **RTN)
    assert copied(out) == {"config.json", "1_Pooling/config.json"}


@pytest.mark.parametrize("vision", ["vision.onnx", "model.onnx", "vision/model.onnx"])
def test_each_graph_that_the_config_names_comes_along(model, tmp_path, out, monkeypatch, vision):
    source = shutil.copytree(model, tmp_path / "m")
    (source / "model.onnx").rename(source / "text.onnx")
    encoder = graphs.products(tmp_path / "v", [np.eye(64)], location="seen.bin")
    write_files(source, {vision: (encoder / "model.onnx").read_bytes()})
    shutil.copy(encoder / "seen.bin", (source / vision).parent)
    config = json.loads((source / "genai_config.json").read_text())
    config["model"]["decoder"]["filename"], config["model"]["vision"] = "text.onnx", {"filename": vision}
    (source / "genai_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="another type"):
        run(source, out, dtype="fp16", **RTN)
    run(source, out, **RTN)
    monkeypatch.setattr(release, "SMALL_BYTES", 2000)
    package([out], tmp_path / "p.zip", allow_unvalidated=True)
    zipfile.ZipFile(tmp_path / "p.zip").extractall(tmp_path / "p")
    named = json.loads((tmp_path / "p/out/genai_config.json").read_text())["model"]
    x = np.ones((1, 64), np.float32)
    assert np.array_equal(session(tmp_path / "p/out" / named["vision"]["filename"]).run(None, {"x": x})[0], x)
    assert b"MatMulNBits" in (tmp_path / "p/out" / named["decoder"]["filename"]).read_bytes()


def test_countless_files_and_names_that_are_not_text_are_left(source, out, monkeypatch):
    monkeypatch.setattr(companions, "MOST_ENTRIES", 10)
    run(write_files(source, {f"a/{number}": "" for number in range(10)} | {"b/1": "", "caf\udce9.txt": ""}), out, **RTN)
    assert copied(out) == {"b/1"}


def test_the_parts_of_a_multimodal_model_for_the_web(tmp_path, out):
    source = write_files(tmp_path / "m", {"config.json": "{}"})
    decoder_forms.embeddings_decoder(source / "onnx", with_graph=True)
    (source / "onnx/genai_config.json").unlink()
    for old, new in {"model": "decoder_model_merged", "embedding": "embed_tokens"}.items():
        (source / f"onnx/{old}.onnx").rename(source / f"onnx/{new}.onnx")
    assert run(source, out, method="rtn", layout="transformers.js").validation.kl < 0.4
    assert {path.name for path in out.glob("onnx/*.onnx")} == {"decoder_model_merged_q4.onnx", "embed_tokens.onnx"}
