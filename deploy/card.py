"""The model card."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from deploy.text import render

CARD_FILE = "README.md"
PROVIDERS = {"cuda": "CUDA", "dml": "Dml", "tensorrt": "Tensorrt", "webgpu": "WebGpu"}


@dataclass(frozen=True)
class Feed:
    """A graph input. `shape` is that of an empty cache."""

    name: str
    role: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Usage:
    """What the snippet must know. With no `feeds`, it can only load the graphs."""

    repo_id: str
    revision: str
    files: Sequence[str]
    graphs: Sequence[str]
    feeds: Sequence[Feed]
    output: str


def model_card(report: Mapping[str, Any], origin: Mapping[str, str], usage: Usage, size: Callable[[int], str]) -> str:
    """`report` is the content of report.json, and `origin` holds the Hub's base model and licence keys."""
    settings = report["settings"]
    metadata: dict[str, Any] = dict(origin)
    if "base_model" in origin:
        metadata["base_model_relation"] = "quantized"
    metadata["library_name"] = "transformers.js" if settings.get("layout") == "transformers.js" else "onnx"
    generates = {"genai_config.json", "tokenizer.json"} <= {*usage.files} and len(usage.graphs) == 1
    if generates or any(feed.role == "cache" for feed in usage.feeds):
        metadata["pipeline_tag"] = "text-generation"
    metadata["tags"] = ["onnx", "shardquant", str(settings["method"])]
    providers = [f"{name}ExecutionProvider" for name in (PROVIDERS.get(settings.get("target")), "CPU") if name]
    on_cuda = settings.get("target") in ("cuda", "tensorrt")
    snippet = render("usage.py.jinja", usage=usage, generates=generates, providers=providers, on_cuda=on_cuda)
    return render(
        "card.md.jinja",
        metadata=yaml.safe_dump(metadata, sort_keys=False, width=10**6),
        report=report,
        origin=origin,
        usage=usage,
        snippet=snippet,
        size=size,
    )
