"""The float model and its companions, checked before any work."""

import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx_ir as ir
import xxhash

from pipeline.storage.folders import Folder, LocalFolder
from shards import views
from shards.errors import InputError
from shards.graph import onnx_graph
from shards.graph.inline_weights import without_weights
from shards.inputs.token_feeder import EMBEDDINGS
from shards.recipes import files_behind
from shards.spec import Shard
from shards.tensors import Reader

GRAPH_FILE = "model.onnx"
GENAI_CONFIG = "genai_config.json"
TOKENIZER_FILE = "tokenizer.json"
MADE_FILE = "made-tensors"  # those that a graph builder computed, such as rotary tables
PROTOBUF_LIMIT = 2**31
COMPANION_LIMIT = 2**28
CONFIGS = ("config.json", GENAI_CONFIG, "tokenizer_config.json")
# These are read whole, and are never left behind.
ESSENTIALS = (
    "added_tokens.json", "chat_template.j*", "config.json", GENAI_CONFIG, "generation_config.json", "merges.txt",
    "*processor_config.json", "special_tokens_map.json", "spiece.model", "*.tiktoken", TOKENIZER_FILE,
    "tokenizer.model", "tokenizer_config.json", "vocab.json", "vocab.txt",
    "licen[cs]e*", "*[-_]license", "*[-_]license.md", "*[-_]license.txt", "copying*", "notice*", "use_policy*",
    "model_card",
)  # fmt: skip


@dataclass(frozen=True)
class Attachment:
    """A file that is copied to OUTPUT as it is."""

    folder: Folder
    name: str


@dataclass(frozen=True)
class WeightFiles:
    """Where a task reads its weights, with the files' quick digests as the job found them."""

    folder: Folder
    quick_digests: Mapping[str, str] = field(default_factory=dict)
    made: bytes | Folder = field(default=b"", repr=False)  # the content of `MADE_FILE`, or where workers find it

    @property
    def reads_ahead(self) -> int:
        return self.folder.reads_ahead

    def read_range(self, name: str, offset: int, length: int) -> np.ndarray:
        if name != MADE_FILE or not self.made:
            return self.folder.read_range(name, offset, length)
        if isinstance(self.made, bytes):
            return np.frombuffer(self.made, np.uint8, length, offset)
        return self.made.read_range(name, offset, length)

    def check(self, shard: Shard) -> None:
        """Nothing made from other bytes may be stored under this job's key, even if the driver dies."""
        tensors = (*shard.program.tensors, *(weight.tensor for weight in shard.weights))
        used = {name for tensor in tensors for name in files_behind(tensor.location)}
        if any(self.folder.quick_digest(name) != self.quick_digests[name] for name in used & self.quick_digests.keys()):
            raise InputError(f"The model in {self.folder.label()} changed during the run. Run again.")


@dataclass(frozen=True)
class ModelFiles:
    """A saved model, as a runtime loads it."""

    folder: Folder
    names: Sequence[str]
    graphs: Sequence[str]  # those of the names

    @contextmanager
    def graphs_on_disk(self) -> Iterator[list[Path]]:
        with self.folder.on_disk(self.names) as directory:
            yield [directory / name for name in self.graphs]


@dataclass(frozen=True)
class BuiltParts:
    """What a source has if its graph was built for a checkpoint. Its weights are then recipes."""

    made: bytes = field(repr=False)  # the content of `MADE_FILE`
    fellows: dict[str, bytes] = field(repr=False)  # the graphs that go to OUTPUT in float, such as a vision encoder
    float_bytes: int  # that an export of the decoder would have
    becomes_fp16: bool  # for its target's sake
    home: Folder | None = None  # of `MADE_FILE`, once the job has a place for it


@dataclass(frozen=True)
class Source:
    folder: Folder
    graphs: dict[str, bytes]  # an encoder comes before its decoder
    data_sizes: dict[str, int]  # how much of each data file the graph needs
    companions: dict[str, bytes]  # the tokenizer, configs and licence
    # A graph can take a second to parse, so the first to ask gets the copy that was checked.
    unclaimed: dict[bytes, ir.Model] = field(default_factory=dict, repr=False)
    attachments: dict[str, Attachment] = field(default_factory=dict)  # the other files that its loaders may need
    left_behind: dict[str, str] = field(default_factory=dict)  # the rest of its folder, with the reasons
    embedding_graph: str | None = None  # the file that is to turn token ids into this decoder's input
    built: BuiltParts | None = None

    def load(self) -> list[ir.Model]:
        """Fresh copies of the graphs, without their weights."""
        models = [
            self.unclaimed.pop(content)
            if content in self.unclaimed
            else onnx_graph.load(content, self.folder.label(name))
            for name, content in self.graphs.items()
        ]
        for node, name, tensor in (entry for model in models for entry in onnx_graph.external_attributes(model)):
            inline = onnx_graph.inline_tensor(tensor, Reader(self.folder).raw(tensor).tobytes())
            node.attributes[name] = ir.AttrTensor(name, ir.serde.deserialize_tensor(inline))
        for encoder in models[:-1]:
            views.mark_as_encoder(encoder)
        return models

    @property
    def takes_embeddings(self) -> bool:
        return any(EMBEDDINGS.encode() in content for content in self.graphs.values())

    @property
    def size(self) -> int:
        data_bytes = self.built.float_bytes if self.built else sum(self.data_sizes.values())
        return sum(map(len, self.graphs.values())) + data_bytes

    @property
    def files(self) -> list[str]:
        return list(self.graphs | self.data_sizes)

    @property
    def fellows(self) -> dict[str, ir.Model]:
        """Fresh copies of the built graphs that are not quantized."""
        return (
            {name: onnx_graph.load(content, name) for name, content in self.built.fellows.items()} if self.built else {}
        )

    @property
    def saved(self) -> ModelFiles:
        return ModelFiles(self.folder, self.files, list(self.graphs))

    @cached_property
    def weights(self) -> WeightFiles:
        digests = {name: self.folder.quick_digest(name) for name in self.data_sizes}
        return WeightFiles(self.folder, digests, self.built.home or self.built.made if self.built else b"")

    def fingerprint(self) -> list[str]:
        contents = [*self.graphs.values(), *([self.built.made, *self.built.fellows.values()] if self.built else [])]
        return [*map(xxhash.xxh3_128_hexdigest, contents), *map(self.folder.fingerprint, self.data_sizes)]

    def first_not_finite(self) -> str | None:
        """The first weight that holds NaN or infinities. It may read them all, so it is for explaining a failure."""
        for model in self.load():
            used = (value for node in model.graph.all_nodes() for value in node.inputs if value is not None)
            for value in dict.fromkeys(value for value in used if value.is_initializer()):
                if value.const_value is not None and value.const_value.dtype.is_floating_point():
                    values = Reader(self.weights).array(onnx_graph.stored(value))
                    # Masks and the bounds of a Clip are infinite on purpose, but hold few distinct values.
                    if np.isnan(values).any() or (np.isinf(values).any() and len(np.unique(values)) > 3):
                        return value.name
        return None

    def config(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.companions.get(name, b"{}")))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{self.folder.label(name)} is not valid JSON ({error}). Repair or remove it.") from None

    def setting(self, *keys: str) -> int | None:
        """The first of these whole numbers that the model's configs hold."""
        genai = self.config(GENAI_CONFIG).get("model", {})
        merged = self.config("generation_config.json") | self.config("config.json") | genai | genai.get("decoder", {})
        return next((merged[key] for key in keys if isinstance(merged.get(key), int)), None)


def open_source(folder: Folder, names: Sequence[str], weights_needed: bool = True) -> Source:
    graphs, models, ends = {}, {}, dict[str, int]()
    for name in names:
        label = folder.label(name)
        if (folder.size(name) or 0) >= PROTOBUF_LIMIT:
            raise InputError(f"{label} is not an ONNX model (no graph file can reach 2 GiB). Pass the .onnx file.")
        with folder.on_disk([name]) as directory, (directory / name).open("rb") as file:
            graphs[name] = without_weights(file, name)
        model = models[graphs[name]] = onnx_graph.load(graphs[name], label)
        for tensor in [
            *onnx_graph.external_initializers(model),
            *(tensor for *_, tensor in onnx_graph.external_attributes(model)),
        ]:
            ends[tensor.location] = max(ends.get(tensor.location, 0), tensor.offset + tensor.nbytes)
    for location, end in ends.items():
        if location not in names:
            _check_data_file(folder, names[-1], location, end, weights_needed)
    return Source(folder, graphs, ends, dict(read_companions(folder, names[-1])), models)


def _check_data_file(folder: Folder, graph_name: str, location: str, needed: int, must_exist: bool) -> None:
    if _escapes(folder, graph_name, location):
        raise InputError(
            f"The model's data path {location!r} leads out of its folder, {folder.label()}. "
            "Export it again with the data beside the graph, or replace links with copies."
        )
    size = folder.size(location)
    if size is None and must_exist:
        raise InputError(f"The model's data file {folder.label(location)} is missing. Copy it beside the graph.")
    if size is not None and size < needed:
        raise InputError(
            f"The model's data file {folder.label(location)} has {size:,} bytes, but the graph needs {needed:,}. "
            "Download or export it again."
        )


def _escapes(folder: Folder, graph_name: str, location: str) -> bool:
    parts = PureWindowsPath(location)  # it splits at both kinds of slash
    if parts.anchor or ".." in PureWindowsPath(posixpath.normpath(parts.as_posix())).parts:
        return True
    return links_out(folder, location, folder, graph_name)


def links_out(home: Folder, name: str, graph_folder: Folder, graph_name: str) -> bool:
    if not isinstance(home, LocalFolder) or not isinstance(graph_folder, LocalFolder):
        return False
    path = home.path / name
    if path.resolve().is_relative_to(home.path.resolve()):
        return False
    # In a Hub cache, the graph and the other files are links into one `blobs` folder.
    graph_home = _link_home(graph_folder.path / graph_name)
    return graph_home is None or graph_home != _link_home(path)


def leads_out(home: Folder, name: str, graph_folder: Folder, graph_name: str) -> bool:
    """Whether it is a link to something that is not a model's. A copy of that might be published."""
    return links_out(home, name, graph_folder, graph_name) and not _is_borrowed(home, name)


def _is_borrowed(home: Folder, name: str) -> bool:
    """Whether it links to another model's file of its own name. Other programs keep secrets in a config.json."""
    if not isinstance(home, LocalFolder) or (lender := _link_home(home.path / name)) is None:
        return False
    is_a_model = any(next(lender.glob(pattern), None) for pattern in ("*.onnx", "*.safetensors", "tokenizer*"))
    return is_a_model and (home.path / name).readlink().name == name and not lender.is_relative_to(home.path.resolve())


def _link_home(path: Path) -> Path | None:
    return (path.parent / path.readlink()).parent.resolve() if path.is_symlink() else None


def homes_of(folder: Folder) -> list[Folder]:
    """Hub repositories keep their graphs in `onnx/`, and the tokenizer above it."""
    parent, name = folder.split()
    return [parent, folder] if name == "onnx" else [folder]


def is_essential(name: str) -> bool:
    return (
        not name.startswith(".")
        and not name.endswith((".key", ".pem"))
        and any(fnmatch(name.lower(), pattern) for pattern in ESSENTIALS)
    )


def read_companions(folder: Folder, graph_name: str) -> Iterator[tuple[str, bytes]]:
    for home in homes_of(folder):
        for name, size in sorted(home.listing().items()):
            if not is_essential(name):
                continue
            if leads_out(home, name, folder, graph_name):
                raise InputError(f"{home.label(name)} links out of the model's folder. Replace it with a copy.")
            if size > COMPANION_LIMIT:
                raise InputError(f"{home.label(name)} is over {COMPANION_LIMIT:,} bytes, which no such file is.")
            yield name, home.read(name)
