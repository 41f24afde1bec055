"""Turn a safetensors checkpoint into ONNX with the onnxruntime-genai builder."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from pipeline.models.source import GRAPH_FILE, Source, open_source, read_companions
from pipeline.progress import Progress
from pipeline.redaction import redacted
from pipeline.storage.folders import Folder, LocalFolder
from pipeline.storage.store import WorkStore, key_of
from shards.errors import InputError

CHECKPOINT_FILES = (".safetensors", ".json", ".jinja", ".model", ".tiktoken", ".txt")
BUILDER = Path(__file__).with_name("genai_builder.py")
COMPLETE_FILE = "complete"  # says that the checkpoint held every tensor, and that all of its export is stored


def open_checkpoint(checkpoint: Folder, store: WorkStore, progress: Progress) -> Source:
    """The export, with the configs and licence that the builder leaves behind."""
    companions = dict(read_companions(checkpoint, "config.json"))
    source = open_source(_exported(checkpoint, store, progress), [GRAPH_FILE])
    return replace(source, companions=companions | source.companions)


def _exported(checkpoint: Folder, store: WorkStore, progress: Progress) -> Folder:
    """The fp32 export of `checkpoint`, which is kept in the work store."""
    names = sorted(name for name in checkpoint.listing() if name.endswith(CHECKPOINT_FILES) and name[0] != ".")
    folder = store.export(key_of({name: checkpoint.fingerprint(name) for name in names}))
    stored = folder.listing()
    if GRAPH_FILE in stored and COMPLETE_FILE in stored:
        return folder
    if not all(find_spec(package) for package in ("onnxruntime_genai", "torch", "transformers")):
        raise InputError(
            f"{checkpoint.label()} is a safetensors checkpoint, and converting it needs shardquant's `export` extra. "
            "Install that, or pass an ONNX model."
        )
    progress.say(f"Converting {checkpoint.label()} to ONNX")
    with checkpoint.on_disk(names) as downloaded, _scratch(folder) as scratch:
        built = LocalFolder(Path(scratch, "model"))
        command = [sys.executable, "-P", str(BUILDER), str(downloaded), str(built.path), str(Path(scratch, "cache"))]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if result.returncode or built.size(GRAPH_FILE) is None:
            cause = redacted((result.stderr.strip().splitlines() or [f"exit status {result.returncode}"])[-1])
            raise InputError(
                f"{checkpoint.label()} cannot be converted: {cause.rstrip('.')}. "
                "Pass a whole checkpoint of a family that onnxruntime-genai knows, or an ONNX export."
            )
        if GRAPH_FILE not in stored:  # solved shards belong to the files that are there
            for name in sorted(built.listing(), key=GRAPH_FILE.__eq__):
                folder.take(name, built)
    folder.write(COMPLETE_FILE, [b"."])
    return folder


def _scratch(folder: Folder) -> tempfile.TemporaryDirectory[str]:
    """Beside a local work store, which is likelier to have the room than the system's temporary folder."""
    home = folder.path.parent if isinstance(folder, LocalFolder) else None
    if home:
        home.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="shardquant-", dir=home)
