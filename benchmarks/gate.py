"""What the default gate says of sound models and of bad ones. It rewrites the table in docs/validation.md."""

import argparse
import json
import random
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from benchmarks.measure import SHARDQUANT, fresh
from benchmarks.record import Row, record

MODELS = {"small": "Small", "medium": "Medium", "granite": "Granite"}
WEIGHT_METHODS = ("gptq", "awq", "kquant", "hqq", "rtn")
FEW = ["--samples", "16"]  # with it, the built-in text is not added to the data


def write_lines(path: Path, rows: list[dict[str, object]]) -> Path:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def log_lines(folder: Path) -> Path:
    line = "INFO gateway: GET /api/orders answered with status 200 by worker {}\n"
    draw = random.Random(0)
    texts = ["".join(line.format(draw.randrange(8)) for _ in range(24)) for _ in range(120)]
    return write_lines(folder / "logs.jsonl", [{"text": text} for text in texts])


def chats(folder: Path) -> Path:
    rules = "Answer questions about orders. Be brief and polite, and never promise a date of delivery. " * 20
    rows: list[dict[str, object]] = []
    for number in range(120):
        turns = {"system": rules, "user": f"Where is order {number}?", "assistant": "It has left our warehouse."}
        rows.append({"messages": [{"role": role, "content": content} for role, content in turns.items()]})
    return write_lines(folder / "chats.jsonl", rows)


def noise(model: Path, folder: Path) -> Path:
    """What an exporter makes of a checkpoint whose tensors it does not find."""
    graph, generator = onnx.load(model / "model.onnx"), np.random.default_rng(0)
    for tensor in (tensor for tensor in graph.graph.initializer if "MatMul" in tensor.name):
        tensor.raw_data = generator.normal(0, 0.02, tuple(tensor.dims)).astype(np.float32).tobytes()
    shutil.copytree(model, folder / "noise", ignore=shutil.ignore_patterns("model.onnx*"))
    onnx.save(graph, folder / "noise/model.onnx", save_as_external_data=True)
    return folder / "noise"


def jobs(models: Path, scratch: Path) -> Iterator[tuple[str, Path, list[object]]]:
    for name, label in MODELS.items():
        for method in WEIGHT_METHODS:
            yield f"{label}, {method}", models / name, ["--method", method]
    small, logs = models / "small", ["--calibration", log_lines(scratch)]
    yield "Small, smoothquant", small, ["--method", "smoothquant"]
    yield "Small, 2 bits, on log lines", small, ["--bits", 2, *logs]
    yield "Small, static, on log lines", small, ["--method", "static", *logs]
    yield "Small, static, on log lines alone", small, ["--method", "static", *logs, *FEW]
    two_bits: list[object] = ["--bits", 2, "--block-size", 16, "--calibration", chats(scratch)]
    yield "Small, 2 bits in blocks of 16, on chats with one long system prompt", small, two_bits
    yield "Small, dynamic", small, ["--method", "dynamic"]
    yield "Small with random weights, rtn", noise(small, scratch), ["--method", "rtn"]


def verdict(model: Path, output: Path, flags: list[object]) -> Row:
    command = [*SHARDQUANT, "quantize", model, fresh(output), *flags]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    print(result.stderr.splitlines()[-1])
    report = json.loads((output / "report.json").read_text())
    *own, built_in = (f"{judged['kl']:.3f}" for judged in report["validation"]["sets"])
    return {"KL, own rows": "".join(own), "KL, built-in text": built_in, "Verdict": report["status"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True, help="holds the exports: small/, medium/ and granite/")
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        listed = list(jobs(options.models, Path(scratch)))
        for label, model, flags in listed:
            if re.search(options.only, label):
                row = verdict(model, options.models / "gate-output", flags)
                record("gate", label, row, [label for label, *_ in listed])


if __name__ == "__main__":
    main()
