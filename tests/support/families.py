"""Tiny random checkpoints of today's families, as transformers saves them."""

from tests.support import speakers

TEXT = {
    "vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 256, "initializer_range": 0.05,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED_EXPERT = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 64,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    },
}  # fmt: skip
WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = WINDOWED | {"query_pre_attn_scalar": 16}
QWEN_VISION = {
    "depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4,
    "num_position_embeddings": 16, "deepstack_visual_indexes": [0],
}  # fmt: skip
QWEN_TOKENS = {"image_token_id": 300, "video_token_id": 301, "vision_start_token_id": 302, "vision_end_token_id": 303}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 2.0}
ROTARY_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}

# Each family's model type, and what it has beside `TEXT`.
FAMILIES = {
    "Llama": ("llama", {"tie_word_embeddings": True}),
    "Mistral": ("mistral", {"sliding_window": 8}),
    "Phi-2": ("phi", {"num_key_value_heads": 4, "head_dim": 32, "hidden_size": 128}),
    "Phi-3": ("phi3", {"original_max_position_embeddings": 256}),
    "Qwen2": ("qwen2", {}),
    "Qwen3": ("qwen3", {}),
    "Qwen3-MoE": ("qwen3_moe", EXPERTS | {"num_experts": 4, "norm_topk_prob": True}),
    "Qwen3.5": ("qwen3_5", {"text_config": TEXT | HYBRID, "vision_config": QWEN_VISION} | QWEN_TOKENS),
    "Qwen3.5 text": ("qwen3_5_text", HYBRID),
    "Qwen3.5-MoE": ("qwen3_5_moe", {
        "text_config": TEXT | HYBRID | SHARED_EXPERT,
        "vision_config": QWEN_VISION,
    } | QWEN_TOKENS),
    "Qwen3.5-MoE text": ("qwen3_5_moe_text", HYBRID | SHARED_EXPERT),
    "Qwen3-VL": ("qwen3_vl", {
        "text_config": TEXT | {"rope_parameters": ROTARY_AXES}, "vision_config": QWEN_VISION,
    } | QWEN_TOKENS),
    "Gemma 2": ("gemma2", GEMMA),
    "Gemma 3 text": ("gemma3_text", GEMMA),
    "Gemma 3": ("gemma3", {
        "text_config": TEXT | GEMMA, "mm_tokens_per_image": 4, "image_token_index": 300, "boi_token_index": 301,
        "eoi_token_index": 302,
        "vision_config": {
            "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2,
            "image_size": 16, "patch_size": 4, "vision_use_head": False,
        },
    }),
    "gpt-oss": ("gpt_oss", WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}),
    "Mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "DeepSeek-V3": ("deepseek_v3", EXPERTS | {
        "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4,
        "q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 64, "beta_fast": 32.0, "beta_slow": 1.0,
        },
    }),
    "LFM2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "Granite": ("granite", GRANITE),
    "Granite-MoE": ("granitemoe", GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "GPT-2": ("gpt2", {"num_key_value_heads": 4, "intermediate_size": 256, "n_inner": 256}),
    "OLMo 2": ("olmo2", {}),
}  # fmt: skip
BY_MOBIUS = ("Qwen3-MoE", "Mixtral", "DeepSeek-V3", "Granite-MoE", "GPT-2", "OLMo 2")
# The real checkpoints that have been quantized.
REAL = {"Llama": "SmolLM2-135M-Instruct", "Granite-MoE": "granite-3.1-1b-a400m-instruct", "GPT-2": "gpt2"}


def tiny(family, folder, dtype="bfloat16", **changes):
    """Returns the model as transformers reads it back, in fp32."""
    import torch
    import transformers

    model_type, own = FAMILIES[family]
    is_multimodal = "text_config" in own
    config = transformers.AutoConfig.for_model(model_type, **(own if is_multimodal else TEXT | own) | changes)
    kind = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = kind.from_config(config)
    with torch.no_grad():
        for vector in (tensor for name, tensor in model.state_dict().items() if tensor.ndim == 1 or tensor.std() == 0):
            vector += 0.1 * torch.randn_like(vector)  # these start as constants, which would hide a fault
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    tokenizer = speakers.byte_tokenizer()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def table():
    """For docs/models.md. `python -m tests.support.families` prints it."""
    lines = ["| Family | `model_type` | Graphs from | Also | Tried with real weights |", "|---|---|---|---|---|"]
    for family, (model_type, own) in FAMILIES.items():
        builder = "mobius" if family in BY_MOBIUS else "onnxruntime-genai"
        also = ["experts"] * has_experts(family) + ["vision"] * ("vision_config" in own)
        lines.append(f"| {family} | `{model_type}` | {builder} | {', '.join(also)} | {REAL.get(family, 'no')} |")
    return "\n".join(lines)


def has_experts(family):
    own = FAMILIES[family][1]
    return "num_experts_per_tok" in own.get("text_config", own)


if __name__ == "__main__":
    print(table())
