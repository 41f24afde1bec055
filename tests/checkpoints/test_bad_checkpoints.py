"""Each is refused before the work, with its cause."""

import json
import shutil

import pytest

from pipeline import InputError
from pipeline.checkpoints import opening
from tests.support.checkpoints import edited
from tests.support.helpers import RTN, cli, files_in, run
from tests.support.hub import Refusal, hub_server

UP, NORM = "model.layers.1.mlp.up_proj.weight", "model.norm.weight"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def refused(folder, message):
    with pytest.raises(InputError, match=message):
        run(folder, folder.parent / "out", **RTN)
    assert not files_in(folder.parent / "out") and not files_in(folder.parent / "out.work")


def with_header(content, edit):
    length = int.from_bytes(content[:8], "little")
    edit(header := json.loads(content[8 : 8 + length]))
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[8 + length :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "short or damaged header"),
        (lambda content: content[:100], "short or damaged header"),
        (lambda content: content[:20] + bytes(20) + content[40:], "short or damaged header"),
        (lambda content: b"\xff" * 8 + content[8:], "would take 18,446"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda content: content[:-1], "but its header needs"),
        (lambda content: with_header(content, lambda header: header[UP].update(shape=[96, 65])), "does not fit"),
        (lambda content: with_header(content, lambda header: header[UP].update(dtype="F3")), "unknown type 'F3'"),
        (lambda content: with_header(content, lambda header: header[UP].update(shape=[64, 96])), f"shape to '{UP}'"),
    ],
)
def test_a_damaged_file(checkpoint, tmp_path, damage, message):
    folder = shutil.copytree(checkpoint, tmp_path / "m")
    (folder / WEIGHTS).write_bytes(damage((folder / WEIGHTS).read_bytes()))
    refused(folder, message)


@pytest.mark.parametrize(
    ("homes", "message"),
    [
        ({UP: "part-2.safetensors"}, "part-2.safetensors is missing"),
        ({UP: "../outside.safetensors"}, "outside its folder"),
        ({UP: "..\\outside.safetensors"}, "outside its folder"),
        ({UP: "/outside.safetensors"}, "outside its folder"),
        ({UP: "link.safetensors"}, "links to a file outside"),
        ({"absent": "part-1.safetensors"}, "lacks the tensor 'absent'"),
        ({UP: 3}, "index.json is damaged"),
    ],
)
def test_a_wrong_index(checkpoint, tmp_path, homes, message):
    folder = shutil.copytree(checkpoint, tmp_path / "m")
    (folder / "link.safetensors").symlink_to(shutil.copy(folder / WEIGHTS, tmp_path / "outside.safetensors"))
    (folder / WEIGHTS).rename(folder / "part-1.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": {NORM: "part-1.safetensors"} | homes}))
    refused(folder, message)


def test_a_tensor_under_an_unknown_name_exits_2_and_both_names_are_given(checkpoint, tmp_path, out):
    folder = edited(checkpoint, tmp_path / "m", lambda tensors: tensors.update({"blocks.1.up": tensors.pop(UP)}))
    result = cli("quantize", folder, out, "--method", "rtn")
    assert result.returncode == 2
    assert f"it lacks '{UP}'" in result.stderr
    assert "has no place for 'blocks.1.up'" in result.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hidden_layers": 1}, r"no place for 'model.layers.1"),
        ({"num_hidden_layers": 3}, r"lacks 'model.layers.2"),
        ({"num_hidden_layers": 10**9}, "The limit is 1,024"),
        ({"max_position_embeddings": 10**12}, "The limit is 16,777,216"),
        ({"model_type": "never_heard_of"}, "never_heard_of.*Export it to ONNX"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "only decoders.*Export it to ONNX"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "already quantized, with gptq"),
        ({"quantization_config": {"quant_method": "AWQ"}}, "already quantized, with awq"),
        ({"quantization_config": {"load_in_4bit": True}}, "with bitsandbytes"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "with modelopt NVFP4"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized"}}, "pack-quantized"),
        ({"quantization_config": "fp8"}, "not an object"),
    ],
)
def test_a_config_that_does_not_fit(checkpoint, tmp_path, settings, message):
    refused(edited(checkpoint, tmp_path / "m", **settings), message)


@pytest.mark.parametrize("kind", ["AutoConfig", "AutoModelForCausalLM"])
def test_remote_code_is_refused_and_never_run(checkpoint, tmp_path, kind):
    folder = edited(checkpoint, tmp_path / "m", auto_map={kind: "own.Own"})
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    refused(folder, "asks for remote code")
    assert not (tmp_path / "ran").exists()


def test_the_missing_extra_is_named(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "BUILDERS", ["not_installed"])
    refused(shutil.copytree(checkpoint, tmp_path / "m"), "`export` extra")


@pytest.mark.servers
def test_a_gated_repository_exits_2(checkpoint, tmp_path, out):
    def gate():
        raise Refusal(401, "GatedRepo")

    with hub_server(tmp_path / "home") as hub:
        hub.add("owner/model", files_in(checkpoint))
        hub.before["download"] = [gate] * 100  # anyone may list its files
        result = cli("quantize", "hf://owner/model", out, env=hub.environment)
    assert result.returncode == 2
    assert "gated" in result.stderr and "HF_TOKEN" in result.stderr
