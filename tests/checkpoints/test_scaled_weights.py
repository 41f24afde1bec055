"""A checkpoint that is already FP8 or MXFP4 gives the bytes that its float values would."""

import json

import pytest

from pipeline import InputError
from tests.support.checkpoints import edited
from tests.support.families import tiny
from tests.support.helpers import RTN, digests, run

FP8_FORMS = {
    "blocks": ((32, 40), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [32, 40]}),
    "rows": ((1, 999), "_scale", {"quant_method": "compressed-tensors", "format": "float-quantized"}),
    "tensors": ((999, 999), "_scale", {"quant_method": "fp8", "activation_scheme": "static"}),
}


def assert_same_output(packed, floats):
    for folder in (packed, floats):
        run(folder, folder / "../out" / folder.name, **RTN)
    assert digests(packed / "../out" / packed.name, "*.data") == digests(floats / "../out" / floats.name, "*.data")
    assert "quantization_config" not in json.loads((packed / "../out" / packed.name / "config.json").read_text())


@pytest.mark.parametrize(("family", "form"), [*(("Llama", form) for form in FP8_FORMS), ("DeepSeek-V3", "blocks")])
def test_fp8(family, form, tmp_path):
    import torch

    (rows, columns), ending, settings = FP8_FORMS[form]
    floats = {}

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            n, k = tensors[name].shape
            scales = 0.002 + 0.002 * torch.rand(-(-n // rows), -(-k // columns))
            spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]
            tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
            tensors[name + ending] = scales.squeeze() if form == "tensors" else scales
            tensors[name.replace("weight", "input_scale")] = torch.tensor(0.1)
            floats[name] = tensors[name].float() * spread

    tiny(family, source := tmp_path / "m")
    packed = edited(source, tmp_path / "fp8", pack, quantization_config=settings)
    assert_same_output(packed, edited(source, tmp_path / "floats", lambda tensors: tensors.update(floats)))


def test_mxfp4(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    floats = {}

    def pack(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, k, n = tensors.pop(name).shape
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
            scales = tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, n, k // 32), dtype=torch.uint8)
            floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()

    tiny("gpt-oss", source := tmp_path / "m")
    packed = edited(source, tmp_path / "mxfp4", pack, quantization_config={"quant_method": "mxfp4"})
    assert len(floats) == 4
    assert_same_output(packed, edited(source, tmp_path / "floats", lambda tensors: tensors.update(floats)))


def test_an_fp8_tensor_with_no_scale_is_refused(checkpoint, tmp_path, out):
    import torch

    def pack(tensors):
        tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.float8_e4m3fn)

    with pytest.raises(InputError, match=r"no scale for the FP8 tensor 'lm_head\.weight'"):
        run(edited(checkpoint, tmp_path / "m", pack, quantization_config={"quant_method": "fp8"}), out, **RTN)
