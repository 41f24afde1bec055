"""What goes to OUTPUT with the graph: all that is in the model's folder, but for what must not be copied."""

import posixpath
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from pipeline.models.source import (
    CONFIGS,
    GENAI_CONFIG,
    Attachment,
    Source,
    homes_of,
    is_essential,
    leads_out,
    open_source,
)
from pipeline.storage.folders import Folder, LocalFolder
from shards.errors import InputError

MOST_ENTRIES = 10_000  # files and folders
PRIVATE, OTHER_WEIGHTS = "hidden, or perhaps secret", "other copies of the model"
TRAINING, DATA, UNRELATED = "records of training", "data", "documents, scripts and media"
ABOUT_THE_SOURCE, LINK = "about the float model", "links out of the folder"
ELSEWHERE = "they may not be the model's; pass its folder as MODEL to copy them"
TOO_MANY = f"past the first {MOST_ENTRIES:,} files"
# Transformers.js finds these by their names, beside a decoder that takes embeddings.
USUAL_PARTS = ("embed_tokens.onnx", "vision_encoder.onnx", "audio_encoder.onnx")
DATA_WORDS = r"calib\w*|train\w*|tests?|eval\w*|val|valid\w*|dev|data|datasets?|samples?|corpus|rows|chats?|inputs"
TABLE_WORDS = "label|tag|class|vocab|token|phon|map|lexicon|dict|symbol|speaker"
TERMS = r"licen[cs]e|notice|policy|terms|copyright"
# Each is searched for in a file's name, in lower case.
LEFT_FILES = {
    PRIVATE: r"^\.|secret|credential|password|api.?key|^(rclone\.conf|kaggle\.json)$"
    r"|^id_[a-z0-9]+$|^(\w+[-_])?token(\.txt)?$|\.(env|pem|key|p12|pfx)$",
    OTHER_WEIGHTS: r"\.onnx$|\.onnx[._].*data(_\d+)?$|\.onnx_?data|\.(data|ort|gguf|ggml|tflite|engine|weight|bias)$"
    r"|^onnx__|attr__value$|\.(safetensors|bin)\.index\.json$",
    TRAINING: r"^(trainer_state|training_args|optimizer|scheduler\.pt|rng_state|events\.out)|results\.json$"
    r"|\.(log|out|err)$|(^|[-_])logs?\.\w+$",
    DATA: r"\.(parquet|arrows?|feather|jsonl|ndjson|db|sqlite3?|xlsx?)$"
    rf"|^(?!.*config)(.*[-_.])?({DATA_WORDS})([-_.].*)?\.(json|txt|np[yz]|pt)$"
    rf"|^(?!.*({TABLE_WORDS})).*\.(csv|tsv|pkl|pickle)$",
    ABOUT_THE_SOURCE: r"^readme|^report\.(json|html)$|^shardquant-|^job.*\.ya?ml$|\.(sig|sha\d*|md5)$",
    UNRELATED: r"\.(ipynb|sh|bat|ps1|pyc|pdf|docx?|pptx?|html?|png|jpe?g|gif|svg|webp|wav|mp[34]|flac|ogg|mov"
    r"|zip|tar|t?gz|bz2|xz|zst|7z|whl|exe|bak|tmp|part|incomplete)$|~$",
}
# Beside the graph, these are the float model again. Further down, they are another part of its pipeline, or voices.
CHECKPOINTS = (
    r"\.(safetensors|pth?|ckpt|h5|keras|msgpack|ot|pb|nemo)$|(model|weight|param|tensor|data).*\.(bin|npz|xml)$"
)
LEFT_FOLDERS = {
    PRIVATE: r"^\.|secret|credential",
    OTHER_WEIGHTS: r"^(original|openvino|coreml|tf.*|flax|metal|cache)$|\.(mlpackage|work)$|^checkpoint|^shardquant-",
    TRAINING: r"^(runs|logs?|wandb|mlruns|tensorboard|lightning_logs|failed)$",
    DATA: rf"^({DATA_WORDS})([-_].*)?$",
    UNRELATED: r"^(__pycache__|__macosx|node_modules|venv|env|docs?|images|figures|examples|scripts|notebooks)$",
}


def with_attachments(source: Source, folder: Folder, is_loose: bool, excluded: Collection[Folder]) -> Source:
    """`folder` holds the graphs or the checkpoint. A model `is_loose` if it was named by its file.

    `excluded` are the job's own places and data.
    """
    walk = _Walk(source, folder, excluded)
    for home in homes_of(folder):
        has_configs = any(map(_is_config, home.listing()))
        walk.enter(home, "", is_shared=not has_configs and (is_loose or home != folder))
    fellows = {} if source.built else dict(_named_graphs(source))
    attachments = {name: file for name, file in walk.kept.items() if name not in source.companions} | fellows
    taken = {*attachments, *source.companions, *source.files}
    left = {name: reason for name, reason in walk.left.items() if name not in taken}
    return replace(source, attachments=attachments, left_behind=left)


class _Walk:
    def __init__(self, source: Source, folder: Folder, excluded: Collection[Folder]) -> None:
        self._source, self._folder = source, folder
        self._excluded = {place.address for place in excluded}
        self._runs_code = any(
            b'"auto_map"' in content for name, content in source.companions.items() if "config" in name
        )
        self._entries = 0
        self.kept: dict[str, Attachment] = {}
        self.left: dict[str, str] = {}

    def enter(self, home: Folder, place: str, is_shared: bool) -> None:
        here = home / place
        files, folders = sorted(here.listing()), here.subfolders()
        self._entries += len(files) + len(folders)
        if place and self._entries > MOST_ENTRIES:
            self._entries -= len(files) + len(folders) - 1
            self.left[f"{place}/"] = TOO_MANY
            return
        if place and any(re.search(r"\.onnx$|^report\.json$|^pyvenv\.cfg$", name.lower()) for name in files):
            self.left[f"{place}/"] = OTHER_WEIGHTS
            return
        for name in (posixpath.join(place, own) for own in files):
            if reason := self._obstacle(home, name, files, is_shared):
                self.left[name] = reason
            elif name not in self._source.files:
                self.kept[name] = Attachment(home, name)
        for own in folders:
            below, name = here / own, posixpath.join(place, own)
            if below.address in self._excluded or below == self._folder:
                continue
            is_link = isinstance(below, LocalFolder) and below.path.is_symlink()
            if reason := (is_shared and ELSEWHERE) or (is_link and LINK) or _matching(LEFT_FOLDERS, own):
                self.left[f"{name}/"] = reason
            else:
                self.enter(home, name, is_shared=False)

    def _obstacle(self, home: Folder, name: str, neighbours: Collection[str], is_shared: bool) -> str | None:
        own, graphs = posixpath.basename(name), self._source.graphs
        if (home / name).address in self._excluded:
            return DATA
        if not name.isprintable():
            return UNRELATED
        reason = _matching(LEFT_FILES, own)
        if reason and not is_essential(own) and not (reason == UNRELATED and re.search(TERMS, own.lower())):
            return reason
        if own == name and re.search(CHECKPOINTS, own.lower()):
            return OTHER_WEIGHTS
        if own.endswith(".py") and not self._runs_code:
            return UNRELATED
        owner = own.partition(".onnx.")[0] + ".onnx"
        if ".onnx." in own and owner in neighbours and owner not in graphs:  # such as another voice's .onnx.json
            return OTHER_WEIGHTS
        if is_shared and not own.startswith(tuple(f"{graph.removesuffix('.onnx')}." for graph in graphs)):
            return ELSEWHERE
        is_checkpoint = self._source.built or self._source.folder != self._folder
        own_file = "config.json" if is_checkpoint else next(iter(graphs))
        return LINK if leads_out(home, name, self._folder, own_file) else None


def _is_config(name: str) -> bool:
    return name in (*CONFIGS, "modules.json") or name.startswith(("token", "vocab", "preprocessor_config"))


def _matching(patterns: dict[str, str], name: str) -> str | None:
    return next((reason for reason, pattern in patterns.items() if re.search(pattern, name.lower())), None)


def _named_graphs(source: Source) -> Iterator[tuple[str, Attachment]]:
    """The other graphs that the configs name, such as a vision encoder, with their data files."""
    named = {text for config in CONFIGS for text in texts_in(source.config(config)) if text.endswith(".onnx")}
    if named.isdisjoint(source.graphs):  # then the source is another export of the decoder, and takes its place
        named.discard(decoder_file(source.config(GENAI_CONFIG)))
    if source.takes_embeddings:
        named.update(USUAL_PARTS)
    for name in sorted(map(posixpath.normpath, named - source.graphs.keys())):
        if name.startswith(("/", "..")):
            continue
        home = next((home for home in reversed(homes_of(source.folder)) if home.size(name) is not None), None)
        if home is None:
            continue
        if leads_out(home, name, source.folder, next(iter(source.graphs))):
            raise InputError(f"{home.label(name)} links out of the model's folder. Replace it with a copy.")
        place, own = posixpath.split(name)
        for file in open_source(home / place, [own]).files:
            path = posixpath.normpath(posixpath.join(place, file))
            yield path, Attachment(home, path)


def decoder_file(genai_config: dict[str, Any]) -> str | None:
    filename: str | None = genai_config.get("model", {}).get("decoder", {}).get("filename")
    return filename


def texts_in(config: Any) -> Iterator[str]:
    pending = [config]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
