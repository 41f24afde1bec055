"""Checkpoints with the shapes of large models: their headers alone, or with random bf16 weights."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

LLAMA_3 = {
    "model_type": "llama", "vocab_size": 128_256, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
    "rope_parameters": {
        "rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}  # fmt: skip
QWEN_3_MOE = {
    "model_type": "qwen3_moe", "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8,
    "norm_topk_prob": True, "max_position_embeddings": 40_960,
}  # fmt: skip
POOL = 2**27  # random weights, of which each tensor takes stretches


def _sized(family: dict[str, Any], layers: int, width: int, heads: int, **inner: int) -> dict[str, Any]:
    return family | {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads} | inner


SHAPES = {
    "Llama-3-8B": _sized(LLAMA_3, 32, 4096, 32, intermediate_size=14_336),
    "Llama-3-70B": _sized(LLAMA_3, 80, 8192, 64, intermediate_size=28_672),
    "Llama-3-405B": _sized(LLAMA_3, 126, 16_384, 128, intermediate_size=53_248),
    "Qwen3-30B-A3B": _sized(QWEN_3_MOE, 48, 2048, 32, moe_intermediate_size=768),
    "Qwen3-235B-A22B": _sized(QWEN_3_MOE, 94, 4096, 64, moe_intermediate_size=1536),
}


def write_shape(settings: dict[str, Any], folder: Path, with_weights: bool = False) -> Path:
    import torch
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    config = transformers.AutoConfig.for_model(**settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tensors = revert_weight_conversion(model, model.state_dict())
    entries, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + 2 * tensor.numel()
        entries[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    header, random = json.dumps(entries).encode(), np.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        if not with_weights:
            return folder
        pool = (0.02 * random.standard_normal(2 * POOL, np.float32)).astype(ml_dtypes.bfloat16)
        for tensor in tensors.values():
            for done in range(0, tensor.numel(), POOL):
                values = pool[random.integers(POOL) :][: min(POOL, tensor.numel() - done)]
                file.write((np.ones_like(values) if tensor.ndim == 1 else values).tobytes())
    return folder
