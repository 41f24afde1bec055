"""The output's file names, and the configs that must agree with them."""

import json
import posixpath
import re
from collections.abc import Collection
from fnmatch import fnmatch
from functools import cached_property
from typing import Any

from pipeline.job import FIELDS, Job
from pipeline.models.companions import USUAL_PARTS
from pipeline.models.source import GENAI_CONFIG, GRAPH_FILE, Attachment, Source
from pipeline.report import File
from pipeline.storage.folders import Folder, described
from pipeline.targets import TARGETS
from shards.errors import InputError

# Named by content, so that a new model never overwrites the data of the one that it replaces.
DATA_FILE = "model.onnx.{}.data"
DATA_FILES = DATA_FILE.format("[0-9a-f]" * 12)
FILES_WANTED, SMALLEST_CAP = 16, 2**28
WEB_FOLDER, WEB_SETTINGS, MOST_WEB_CHUNKS = "onnx", "transformers.js_config", 100


def is_graph(name: str) -> bool:
    return name.endswith(".onnx")


def is_named_by_content(name: str) -> bool:
    return fnmatch(name, DATA_FILES)


def is_data(name: str) -> bool:
    return name.endswith(".data") or ".onnx_data" in name


def file_cap(job: Job, output_bytes: int) -> int:
    """Workers write a file each, so unless told otherwise a model is divided. A browser's loader names every file."""
    if job.max_file_size != FIELDS["max_file_size"].default or job.layout == "transformers.js":
        return job.max_file_size
    return min(max(output_bytes // FILES_WANTED, SMALLEST_CAP), job.max_file_size)


class Naming:
    def __init__(self, job: Job, source: Source, is_fp16: bool) -> None:
        self._job, self._source, self._is_fp16 = job, source, is_fp16
        self.for_web = job.layout == "transformers.js"
        keeps_names = len(source.graphs) > 1 or not source.attachments.keys().isdisjoint((GRAPH_FILE, *USUAL_PARTS))
        self.graphs = list(source.graphs) if keeps_names else [GRAPH_FILE]
        if job.dtype == "fp16" and (fellow := next(filter(is_graph, source.attachments), None)):
            raise InputError(f"--dtype fp16 would leave {fellow} in another type than the model. Export both as fp16.")
        if self.for_web:
            if "config.json" not in source.companions:
                raise InputError("--layout transformers.js needs the model's config.json. Copy it beside the graph.")
            suffix = "_quantized" if job.bits == 8 else "_q4f16" if is_fp16 else "_q4"
            self.graphs = [f"{WEB_FOLDER}/{name.removesuffix('.onnx')}{suffix}.onnx" for name in self.graphs]

    def data_file(self, graph: str, index: int) -> str | None:
        """None if it is to be named after its content."""
        return f"{graph}_data{f'_{index}' if index else ''}" if self.for_web else None

    def file_cap(self, size: int) -> int:
        return file_cap(self._job, size)

    def check_size(self, size: int) -> None:
        if self.for_web and size > MOST_WEB_CHUNKS * self._job.max_file_size:
            raise InputError(f"Transformers.js loads at most {MOST_WEB_CHUNKS} data files. Raise --max-file-size.")

    @cached_property
    def attachments(self) -> dict[str, Attachment]:
        """A file that is named after its graph, as a Piper voice's `.onnx.json` is, follows the graph's new name."""
        renamed = {}
        for name, attachment in self._source.attachments.items():
            graph = "".join(name.partition(".onnx")[:2])
            if self.for_web and graph in USUAL_PARTS:
                renamed[f"{WEB_FOLDER}/{name}"] = attachment
            else:
                renamed[self._new_names.get(graph, graph) + name.removeprefix(graph)] = attachment
        return renamed

    @property
    def _new_names(self) -> dict[str, str]:
        return dict(zip(self._source.graphs, self.graphs, strict=True))

    def coming(self, output: Folder) -> dict[str, File | None]:
        """Each file that could meet one in `output`, with its content if that is known before the work."""
        files: dict[str, File | None] = {name: described(content) for name, content in self.companions().items()}
        for name, attachment in self.attachments.items():
            files[name] = attachment.folder.describe(attachment.name) if output.size(name) is not None else None
        unknown = [*self.graphs, *(self._source.built.fellows if self._source.built else ())]
        if self.for_web:
            present = (f"{WEB_FOLDER}/{name}" for name in (output / WEB_FOLDER).listing())
            data = [name for name in present if re.sub(r"_data(_[0-9]+)?$", "", name) in self.graphs]
            unknown += ["config.json", *data]
        return files | dict.fromkeys(unknown)

    def companions(self, files: Collection[str] = ()) -> dict[str, bytes]:
        """The source's companions, with its configs changed where they describe the graph or its `files`."""
        changed = {}
        genai = self._source.config(GENAI_CONFIG)
        if genai.get("model", {}).get("decoder"):
            self._describe_to_genai(genai["model"])
            changed[GENAI_CONFIG] = genai
        if self.for_web:
            changed["config.json"] = self._source.config("config.json") | {WEB_SETTINGS: self._web_settings(files)}
        rewritten = {name: json.dumps(config, indent=4).encode() for name, config in changed.items()}
        return self._source.companions | rewritten

    def _describe_to_genai(self, model: dict[str, Any]) -> None:
        parts = [part for part in model.values() if isinstance(part, dict) and part.get("filename") in self._new_names]
        for part in parts:
            part["filename"] = self._new_names[part["filename"]]
        decoder, provider = model["decoder"], TARGETS[self._job.target].provider
        if decoder.get("filename") in self._source.attachments and not any(part is decoder for part in parts):
            return  # another part of the model was quantized
        options = decoder.setdefault("session_options", {})
        kept = [entry for entry in options.get("provider_options", []) if provider in entry]
        options["provider_options"] = kept or ([{provider: {}}] if provider else [])
        if self._job.format == "qdq":
            options["session.qdq_matmulnbits_accuracy_level"] = str(self._job.qdq_level)
        decoder["filename"] = self.graphs[-1]

    def _web_settings(self, files: Collection[str]) -> dict[str, Any]:
        graphs, files = [*self.graphs, *filter(is_graph, self.attachments)], [*files, *self.attachments]
        counts = {
            posixpath.basename(graph): sum(name.startswith(f"{graph}_data") for name in files) for graph in graphs
        }
        return {"use_external_data_format": counts} | ({"kv_cache_dtype": "float16"} if self._is_fp16 else {})
