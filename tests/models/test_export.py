import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pipeline import InputError
from tests.support import checkpoints
from tests.support.helpers import RTN, SHORT, cli, logits, relative_error, run

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return checkpoints.llama(tmp_path_factory.mktemp("checkpoint"))


def edited(checkpoint, folder, edit):
    tensors = load_file(shutil.copytree(checkpoint, folder) / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_checkpoint_is_converted_once_and_keeps_its_configs_and_licence(checkpoint, data, tmp_path, out, monkeypatch):
    import torch
    import transformers

    folder = edited(checkpoint, tmp_path / "m", lambda tensors: tensors.update({"v_head.weight": np.ones(4, "f4")}))
    for name in ("LICENSE", "Licence.md", "COPYING"):
        (folder / name).write_text("Terms")
    (folder / "driver_licence_holders.csv").write_text("Private")
    report = run(folder, out, data, bits=8, **SHORT)
    assert not (out / "driver_licence_holders.csv").exists()
    with torch.no_grad():
        expected = transformers.LlamaForCausalLM.from_pretrained(checkpoint)(torch.arange(3, 30)[None]).logits[0]
    assert relative_error(logits(out, range(3, 30)), expected.numpy()) < 0.03
    assert report.validation.sets[-1].data == "held-back built-in text"
    assert {"genai_config.json", "tokenizer.json"} <= report.files.keys()
    for name in ("config.json", "generation_config.json", "LICENSE", "Licence.md", "COPYING"):
        assert (out / name).read_bytes() == (folder / name).read_bytes()
    monkeypatch.delattr("subprocess.run")
    assert run(folder, out, data, bits=8, **SHORT) == report


def test_a_tensor_under_an_unknown_name_exits_2_and_both_names_are_given(checkpoint, tmp_path, out):
    folder = edited(checkpoint, tmp_path / "m", lambda tensors: tensors.update({"blocks.1.up": tensors.pop(UP)}))
    result = cli("quantize", folder, out, "--method", "rtn")
    assert result.returncode == 2
    assert f"it lacks '{UP}'" in result.stderr
    assert "has no place for 'blocks.1.up'" in result.stderr


def test_tensors_that_the_config_would_drop_or_replace_are_named(checkpoint, tmp_path, out):
    folder = edited(checkpoint, tmp_path / "m", lambda tensors: tensors.update({"model.norm.weight": np.ones(9, "f4")}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    with pytest.raises(InputError, match=r"no place for 'model.layers.1.*another shape to 'model.norm.weight'"):
        run(folder, out, **RTN)
