"""A miniature of a checkpoint, with random weights, on which a builder's graph is compared with transformers.

The builders get some families and settings wrong without a word. The gate could not tell, since it would take their
graph for the original.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.checkpoints.headers import read_tensors
from pipeline.checkpoints.loading import kind_of
from pipeline.storage.folders import LocalFolder
from shards.recipes import Recipe

VOCABULARY, HEADS, WINDOW, MOST_LAYERS, MOST_EXPERTS = 256, 4, 16, 8, 16
INNER = 96
TOKENS = np.random.RandomState(0).randint(3, VOCABULARY, 3 * WINDOW)
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
INNER_SIZES = ("intermediate_size", "ffn_dim", "n_inner", "block_ff_dim")  # how their names end


@dataclass(frozen=True)
class Miniature:
    folder: LocalFolder
    tensors: dict[str, Recipe]
    logits: np.ndarray  # that transformers gives for `TOKENS`


def make_miniature(config: Any, folder: Path) -> Miniature:
    """It keeps the size of a head, the rotary settings, the routing and every switch."""
    settings = config.to_dict()
    settings.get("text_config", settings).update(_shrunk(config.get_text_config()))
    if vision := settings.get("vision_config"):
        vision |= {name: 1 for name in ("depth", "num_hidden_layers") if name in vision}
        vision |= {"deepstack_visual_indexes": []} if "deepstack_visual_indexes" in vision else {}
    small = type(config).from_dict(settings)
    torch.manual_seed(0)
    model = kind_of(small)._from_config(small, dtype=torch.float32, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and (tensor.ndim == 1 or "bias" in name):  # constants would hide a fault
                tensor += 0.1 * torch.randn_like(tensor)
        logits = model(input_ids=torch.tensor(TOKENS[None]), use_cache=False).logits[0].numpy()
    model.save_pretrained(folder)
    return Miniature(LocalFolder(folder), read_tensors(LocalFolder(folder), weights_needed=True)[0], logits)


def _shrunk(config: Any) -> dict[str, Any]:
    given, heads, layers = config.to_dict(), config.num_attention_heads, config.num_hidden_layers
    by_layer = {name: kinds for name, kinds in given.items() if isinstance(kinds, list) and len(kinds) == layers}
    by_layer = {name: kinds for name, kinds in by_layer.items() if "layer" in name}
    firsts = [kinds.index(kind) for kinds in by_layer.values() for kind in kinds]
    count = min(layers, MOST_LAYERS, 1 + max(1, given.get("first_k_dense_replace") or 0, *firsts))
    shared = given.get("num_key_value_heads") or heads
    width = HEADS * (config.hidden_size // heads)
    small = {name: kinds[:count] for name, kinds in by_layer.items()} | {
        "num_hidden_layers": count,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS if shared == heads else min(shared, 2),
        "hidden_size": width,
        "vocab_size": VOCABULARY,
        "sliding_window": WINDOW if given.get("sliding_window") else None,
        "initializer_range": width**-0.5,  # so that attention is far from even
        "pad_token_id": 0,
    }
    small |= {name: INNER for name in given if name.endswith(INNER_SIZES)}
    if (given.get("n_group") or 1) == 1:
        small |= {name: min(given[name], MOST_EXPERTS) for name in EXPERT_COUNTS if given.get(name)}
    named = {config.attribute_map.get(name, name): value for name, value in small.items()}
    return {name: value for name, value in named.items() if given.get(name)}
