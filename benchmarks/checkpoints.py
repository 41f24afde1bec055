"""Jobs that start from a safetensors checkpoint. It rewrites their tables in the docs."""

import argparse
import re
import shutil
import statistics
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from huggingface_hub import snapshot_download

from benchmarks.measure import GIB, LIKE_FOR_LIKE, SHARDQUANT, FailedError, fresh, measure
from benchmarks.record import record
from benchmarks.shapes import SHAPES, write_shape
from benchmarks.standard import PEERS, SMALL_CHECKPOINT, best_gflops

DENSE = {"Small": SMALL_CHECKPOINT, "Large": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FLEET = "nodes=300,cores=64,memory=512GiB"
JUDGED_ROWS, ROW = 8, 512


def downloaded(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*"))


def divergences(checkpoint: Path, outputs: Sequence[Path], rows: np.ndarray) -> list[float]:
    """The mean KL from transformers, in stock ONNX Runtime."""
    import onnxruntime
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad():
        references = [model(torch.tensor(row[None])).logits[0, :-1].log_softmax(-1) for row in rows]
    head_size = model.config.hidden_size // model.config.num_attention_heads
    del model
    results = []
    for output in outputs:
        session, figures = onnxruntime.InferenceSession(output / "model.onnx", providers=["CPUExecutionProvider"]), []
        for row, p in zip(rows, references, strict=True):
            given = {"input_ids": row, "attention_mask": np.ones_like(row), "position_ids": np.arange(len(row))}
            feeds = {
                spec.name: given[spec.name][None]
                if spec.name in given
                else np.zeros((1, spec.shape[1], 0, head_size), np.float32)
                for spec in session.get_inputs()
            }
            q = torch.tensor(session.run(["logits"], feeds)[0][0, :-1]).log_softmax(-1)
            figures.append(float((p.exp() * (p - q)).sum(-1).mean()))
        results.append(statistics.mean(figures))
    return results


def bytes_in(*folders: Path) -> int:
    total = 0
    for path in (path for folder in folders for path in folder.rglob("*")):
        with suppress(OSError):  # the job removes files meanwhile
            total += path.stat().st_size * path.is_file()
    return total


@contextmanager
def disk_use(output: Path) -> Iterator[list[int]]:
    """That of the output and its work store, sampled."""
    sizes, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.25):
            sizes.append(bytes_in(output, output.with_name(f"{output.name}.work")))

    threading.Thread(target=sample).start()
    try:
        yield sizes
    finally:
        done.set()


def sources(options: argparse.Namespace) -> None:
    rows = np.array(pq.read_table(options.data / "evaluation-smollm2.parquet")["input_ids"].to_pylist()[:JUDGED_ROWS])
    flags = ["--calibration", options.data / "calibration-smollm2.parquet", *LIKE_FOR_LIKE]
    order = [f"{size}, from {form}" for size in DENSE for form in ("ONNX", "the checkpoint")]
    for size, name in DENSE.items():
        if not re.search(options.only, size):
            continue
        checkpoint, export = downloaded(name), options.models / size.lower()
        if not export.exists():
            subprocess.run([sys.executable, PEERS / "genai_export.py", checkpoint, export], check=True)
        cells, outputs = {}, []
        for form, source in (("ONNX", export), ("the checkpoint", checkpoint)):
            measure([*SHARDQUANT, "quantize", source, fresh(options.models / "warm"), "--method=rtn", "--no-validate"])
            outputs.append(fresh(options.models / f"{size} from {form}"))
            with disk_use(outputs[-1]) as sizes:
                run = measure([*SHARDQUANT, "quantize", source, outputs[-1], *flags])
            planned = re.findall(r"\[ *([0-9.]+) s\] Plan:", run.log)[0]
            cells[f"{size}, from {form}"] = {
                "Seconds": f"{run.seconds:.1f}",
                "Of them, up to the plan": planned,
                "Largest process, GiB": f"{run.largest_process / GIB:.2f}",
                "Disk, times the output": f"{max(sizes) / bytes_in(outputs[-1]):.2f}",
            }
        for (label, row), kl in zip(cells.items(), divergences(checkpoint, outputs, rows), strict=True):
            record("sources", label, row | {"KL": f"{kl:.4f}"}, order)


def plans(options: argparse.Namespace) -> None:
    for label, settings in SHAPES.items():
        folder, cells = write_shape(settings, options.models / f"{label} headers"), {}
        for column, fleet in (("One node", FLEET.replace("300", "1")), ("300 nodes", FLEET)):
            run = measure([*SHARDQUANT, "plan", folder, "--fleet", fleet], interval=0.2)
            cells[column] = f"{run.seconds:.1f} s, {run.whole_job / GIB:.2f} GiB"
        record("plans", label, cells, list(SHAPES))


def floor_flops(settings: dict[str, int], tokens: int) -> float:
    """One pass, half of each Hessian's products, its Cholesky factor, and the feedback of each weight."""
    width, inner = settings["hidden_size"], settings["intermediate_size"]
    shared = width * settings["num_key_value_heads"] // settings["num_attention_heads"]
    sites = [(width, width + 2 * shared), (width, width), (width, 2 * inner), (inner, width)]
    return settings["num_hidden_layers"] * sum(tokens * k * (2 * n + k) + k**3 / 3 + k * k * n for k, n in sites)


def llama_8b(options: argparse.Namespace) -> None:
    settings = SHAPES["Llama-3-8B"]
    folder, output = write_shape(settings, options.models / "8b", with_weights=True), fresh(options.models / "8b out")
    shutil.copy(downloaded(SMALL_CHECKPOINT) / "tokenizer.json", folder)
    flags = ["--calibration", options.data / "calibration-smollm2.parquet", "--samples", 16, "--seq-len", ROW]
    gflops = best_gflops()
    try:
        run, verdict = measure([*SHARDQUANT, "quantize", folder, output, *flags], interval=5), "passed"
    except FailedError as error:
        run, verdict = error.measurement, "noise" if "no better than chance" in error.measurement.log else error.cause
    print(run.log)
    cells = {
        "Minutes": f"{run.seconds / 60:.1f}",
        "Of them, solving": f"{float(re.findall(r'([0-9.]+) s. Stitching', run.log)[0]) / 60:.1f}",
        "Floor of solving": f"{floor_flops(settings, 16 * ROW) / max(gflops, best_gflops()) / 60e9:.1f}",
        "Largest process, GiB": f"{run.largest_process / GIB:.2f}",
        "Verdict on the source": verdict,
    }
    record("llama-8b", "Llama-3-8B's shape", cells, ["Llama-3-8B's shape"])


def experts(options: argparse.Namespace) -> None:
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    checkpoint = downloaded(MIXTURE)
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    articles = pq.read_table(options.data / "evaluation.parquet")["text"].to_pylist()
    methods, runs = ("gptq", "rtn"), {}
    outputs = [fresh(options.models / f"experts {method}") for method in methods]
    for method, output in zip(methods, outputs, strict=True):
        flags = ["--method", method, "--calibration", options.data / "calibration.parquet", *LIKE_FOR_LIKE]
        runs[method] = measure([*SHARDQUANT, "quantize", checkpoint, output, *flags])
    by_text = []
    for texts in (articles, topics.values()):
        encoded = (tokenizer.encode(text).ids for text in texts)
        rows = np.array([ids[:ROW] for ids in encoded if len(ids) >= ROW][:JUDGED_ROWS])
        by_text.append(divergences(checkpoint, outputs, rows))
    for (method, run), kl, other in zip(runs.items(), *by_text, strict=True):
        cells = {"Seconds": f"{run.seconds:.1f}", "Largest process, GiB": f"{run.largest_process / GIB:.2f}"}
        record("experts", method, cells | {"KL": f"{kl:.4f}", "KL, other text": f"{other:.4f}"}, list(methods))


TABLES = {"sources": sources, "plans": plans, "llama-8b": llama_8b, "experts": experts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--only", default="", help="a regular expression for the models of `sources`")
    parser.add_argument("--models", type=Path, required=True, help="gets the exports, the shapes and the outputs")
    parser.add_argument("--data", type=Path, required=True, help="holds {calibration,evaluation}{,-smollm2}.parquet")
    options = parser.parse_args()
    for table in options.tables:
        TABLES[table](options)


if __name__ == "__main__":
    main()
