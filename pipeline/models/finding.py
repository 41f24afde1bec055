"""From MODEL as users write it to a folder and the graph files in it."""

import re
from pathlib import Path
from typing import NamedTuple

from pipeline.errors import JobError
from pipeline.models.companions import decoder_file, texts_in
from pipeline.models.source import GENAI_CONFIG, GRAPH_FILE, Source
from pipeline.storage.folders import Folder
from pipeline.storage.locations import open_folder
from shards.errors import InputError

ENCODER_FILE = "encoder_model.onnx"
DECODER_FILE = "decoder_model.onnx"
MERGED_DECODER_FILE = "decoder_model_merged.onnx"
CACHED_DECODER_FILE = "decoder_with_past_model.onnx"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.@-]*(/[\w./-]+\.onnx)?")


class Found(NamedTuple):
    folder: Folder
    graphs: tuple[str, ...]  # one, an encoder and its decoder, or none for a safetensors checkpoint
    is_loose: bool = False  # if MODEL names the file, and not its folder


def find_model(url: str) -> Found:
    owner, _, rest = url.partition("/")
    if not HUB_ID.fullmatch(url) or Path(owner).exists() or rest.partition("/")[0].endswith(".onnx"):
        return _search(open_folder(url))
    try:
        return _search(open_folder(f"hf://{url}"))
    except (InputError, JobError) as error:
        raise InputError(f"There is no folder {url} here, so it was looked for on the Hub. {error}") from None


def _search(folder: Folder) -> Found:
    parent, name = folder.split()
    if name.startswith("models--") and folder.size("refs/main"):  # a repository in the Hub's cache
        folder = folder / "snapshots" / folder.read("refs/main").decode().strip()
    names = folder.listing()
    if not names and parent.size(name) is not None:
        return Found(parent, (name,), is_loose=True)
    if graphs := _graphs_among(folder, names):
        return Found(folder, graphs)
    if "config.json" in names and any(name.endswith(".safetensors") for name in names):
        return Found(folder.pinned(), ())
    if graphs := _graphs_among(folder / "onnx", (folder / "onnx").listing()):
        return Found(folder / "onnx", graphs)
    if names:
        raise InputError(f"{folder.label()} holds no .onnx file and no safetensors checkpoint. Pass a model's folder.")
    raise InputError(f"There is no model at {folder.label()}. Pass an .onnx file or its folder.")


def _graphs_among(folder: Folder, names: dict[str, int]) -> tuple[str, ...]:
    graphs = sorted(name for name in names if name.lower().endswith(".onnx") and not name.startswith("."))
    if len(graphs) < 2:
        return tuple(graphs)
    configs = {GENAI_CONFIG: folder.read(GENAI_CONFIG)} if GENAI_CONFIG in names else {}
    genai = Source(folder, {}, {}, configs).config(GENAI_CONFIG)
    decoder = decoder_file(genai)
    if GRAPH_FILE in graphs and (decoder not in graphs or GRAPH_FILE not in texts_in(genai)):
        return (GRAPH_FILE,)
    encoder = (ENCODER_FILE,) if ENCODER_FILE in graphs else ()
    if MERGED_DECODER_FILE in graphs:
        return (*encoder, MERGED_DECODER_FILE)
    if DECODER_FILE in graphs and CACHED_DECODER_FILE not in graphs:
        return (*encoder, DECODER_FILE)
    if decoder and decoder in graphs:
        return (decoder,)
    remedy = "Export it with a merged decoder, or pass" if DECODER_FILE in graphs else "Pass"
    raise InputError(f"{folder.label()} holds several models ({', '.join(graphs)}). {remedy} one of the files.")
