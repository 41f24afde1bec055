"""Turn a safetensors checkpoint into ONNX with the onnxruntime-genai builder."""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from pipeline.models.source import GRAPH_FILE
from pipeline.progress import Progress
from pipeline.storage.folders import Folder, LocalFolder, redacted
from pipeline.storage.store import WorkStore, key_of
from shards.errors import InputError

CHECKPOINT_FILES = (".safetensors", ".json", ".jinja", ".model", ".tiktoken", ".txt")


def exported(checkpoint: Folder, store: WorkStore, progress: Progress) -> Folder:
    """The fp32 export of `checkpoint`, which is kept in the work store."""
    names = sorted(name for name in checkpoint.listing() if name.endswith(CHECKPOINT_FILES))
    folder = store.export(key_of({name: checkpoint.fingerprint(name) for name in names}))
    if folder.size(GRAPH_FILE) is not None:
        return folder
    if not all(find_spec(package) for package in ("onnxruntime_genai", "torch", "transformers")):
        raise InputError(
            f"{checkpoint.label()} is a safetensors checkpoint, and converting it needs shardquant's `export` extra. "
            "Install that, or pass an ONNX model."
        )
    progress.say(f"Converting {checkpoint.label()} to ONNX")
    with checkpoint.on_disk(names) as downloaded, _scratch(folder) as scratch:
        built = LocalFolder(Path(scratch, "model"))
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
        command += ["-i", str(downloaded), "-o", str(built.path), "-c", str(Path(scratch, "cache"))]
        # The builder would otherwise run Python files that a checkpoint's config names.
        command += ["--extra_options", "hf_token=false", "hf_remote=false"]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if result.returncode or built.size(GRAPH_FILE) is None:
            cause = redacted((result.stderr.strip().splitlines() or [f"exit status {result.returncode}"])[-1])
            raise InputError(f"The builder cannot convert {checkpoint.label()} ({cause}). Pass an ONNX export.")
        for name in sorted(built.listing(), key=GRAPH_FILE.__eq__):
            folder.take(name, built)
    return folder


def _scratch(folder: Folder) -> tempfile.TemporaryDirectory[str]:
    """Beside a local work store, which is likelier to have the room than the system's temporary folder."""
    home = folder.path.parent if isinstance(folder, LocalFolder) else None
    if home:
        home.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="shardquant-", dir=home)
