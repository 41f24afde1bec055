"""The output's file names, and the configs that must agree with them."""

import json
import posixpath
from collections.abc import Collection
from fnmatch import fnmatch
from typing import Any

from pipeline.models.source import GENAI_CONFIG, GRAPH_FILE, Source
from pipeline.settings import FIELDS, Job
from pipeline.targets import TARGETS
from shards.errors import InputError

# Named by content, so that a new model never overwrites the data of the one that it replaces.
DATA_FILE = "model.onnx.{}.data"
DATA_FILES = DATA_FILE.format("[0-9a-f]" * 12)
FILES_WANTED, SMALLEST_CAP = 16, 2**28
WEB_FOLDER, WEB_SETTINGS, MOST_WEB_CHUNKS = "onnx", "transformers.js_config", 100


def is_graph(name: str) -> bool:
    return name.endswith(".onnx")


def is_data(name: str) -> bool:
    return fnmatch(name, DATA_FILES) or ".onnx_data" in name


def file_cap(job: Job, output_bytes: int) -> int:
    """Workers write a file each, so unless told otherwise a model is divided. A browser's loader names every file."""
    if job.max_file_size != FIELDS["max_file_size"].default or job.layout == "transformers.js":
        return job.max_file_size
    return min(max(output_bytes // FILES_WANTED, SMALLEST_CAP), job.max_file_size)


class Naming:
    def __init__(self, job: Job, source: Source, is_half: bool) -> None:
        self._job, self._source, self._is_half = job, source, is_half
        self.for_web = job.layout == "transformers.js"
        self.graphs = list(source.graphs) if len(source.graphs) > 1 else [GRAPH_FILE]
        if self.for_web:
            if "config.json" not in source.companions:
                raise InputError("--layout transformers.js needs the model's config.json. Copy it beside the graph.")
            suffix = "_quantized" if job.bits == 8 else "_q4f16" if is_half else "_q4"
            self.graphs = [f"{WEB_FOLDER}/{name.removesuffix('.onnx')}{suffix}.onnx" for name in self.graphs]

    def data_file(self, graph: str, index: int) -> str | None:
        """None if it is to be named after its content."""
        return f"{graph}_data{f'_{index}' if index else ''}" if self.for_web else None

    def check_size(self, size: int) -> None:
        if self.for_web and size > MOST_WEB_CHUNKS * self._job.max_file_size:
            raise InputError(f"Transformers.js loads at most {MOST_WEB_CHUNKS} data files. Raise --max-file-size.")

    def companions(self, files: Collection[str] = ()) -> dict[str, bytes]:
        """The source's companions, with its configs changed where they describe the graph or its `files`."""
        changed = {}
        genai = self._source.config(GENAI_CONFIG)
        if decoder := genai.get("model", {}).get("decoder"):
            self._describe_to_genai(decoder)
            changed[GENAI_CONFIG] = genai
        if self.for_web:
            changed["config.json"] = self._source.config("config.json") | {WEB_SETTINGS: self._web_settings(files)}
        rewritten = {name: json.dumps(config, indent=4).encode() for name, config in changed.items()}
        return self._source.companions | rewritten

    def _describe_to_genai(self, decoder: dict[str, Any]) -> None:
        provider = TARGETS[self._job.target].provider
        options = decoder.setdefault("session_options", {})
        kept = [entry for entry in options.get("provider_options", []) if provider in entry]
        options["provider_options"] = kept or ([{provider: {}}] if provider else [])
        if self._job.format == "qdq":
            options["session.qdq_matmulnbits_accuracy_level"] = str(self._job.accuracy_level or 1)
        decoder["filename"] = self.graphs[-1]

    def _web_settings(self, files: Collection[str]) -> dict[str, Any]:
        counts = {
            posixpath.basename(graph): sum(name.startswith(f"{graph}_data") for name in files) for graph in self.graphs
        }
        return {"use_external_data_format": counts} | ({"kv_cache_dtype": "float16"} if self._is_half else {})


def same_config(stored: bytes, ours: bytes) -> bool:
    """Whether two companions differ at most in the count of data files, which is known only after stitching."""
    marker = f'"{WEB_SETTINGS}"'.encode()
    return stored == ours or (marker in ours and stored.partition(marker)[:2] == ours.partition(marker)[:2])
