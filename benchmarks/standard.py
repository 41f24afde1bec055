"""The standard work, like for like, beside each peer and the arithmetic floor."""

import argparse
import json
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import GIB, LIKE_FOR_LIKE, SHARDQUANT, fresh, measure
from pipeline import machine
from shards.sessions import matrix_product

PEERS = Path(__file__).parent / "peers"
SMALL_CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLOOR_TFLOP = {"small": 2.7, "large": 53}
WORKS = ("small-gptq", "large-rtn", "large-gptq")


def best_gflops() -> float:
    """The faster of BLAS on all cores and ONNX Runtime on each, so that a slow BLAS cannot flatter the result."""
    square = np.ones((2048, 2048), np.float32)
    other = square.copy()
    seconds = min(timeit.repeat(lambda: square @ other, number=1, repeat=10))
    seconds = min(seconds, min(timeit.repeat(matrix_product(2048), number=1, repeat=10)) / machine.cores())
    return 2 * 2048**3 / seconds / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="+", choices=WORKS)
    parser.add_argument("--models", type=Path, required=True, help="holds the fp32 exports, as small/ and large/")
    parser.add_argument("--calibration", type=Path, required=True, help="Parquet rows of 512 input_ids")
    parser.add_argument("--evaluation", type=Path, required=True, help="the same, from other text")
    parser.add_argument("--judge", type=Path, help="a script that takes FLOAT QUANTIZED TOKENS and prints JSON with kl")
    parser.add_argument("--llm-compressor-python", help="the Python of an environment with llmcompressor")
    parser.add_argument("--runs", type=int, default=3, help="timed runs, of which the median is shown")
    parser.add_argument("--warm-ups", type=int, default=1)
    options = parser.parse_args()
    output = options.models / "benchmark-output"

    def kl_from(*command: object) -> str:
        printed = subprocess.run([str(word) for word in command], capture_output=True, check=True, text=True).stdout
        return f"{json.loads(printed.splitlines()[-1])['kl']:.4f}"

    def row(label: str, command: Sequence[object], kl: Callable[[], str]) -> None:
        runs = []
        for _ in range(options.warm_ups + options.runs):
            fresh(output)
            runs.append(measure(command))
        runs = runs[options.warm_ups :]
        seconds = sorted(run.seconds for run in runs)
        memory = f"{max(r.largest_process for r in runs) / GIB:.2f} | {max(r.whole_job for r in runs) / GIB:.2f}"
        timing = f"{statistics.median(seconds):.1f} ({seconds[0]:.1f} to {seconds[-1]:.1f})"
        print(f"| {label} | {timing} | {memory} | {kl()} |", flush=True)

    gflops = best_gflops()
    print(f"{machine.processor()}, {machine.cores()} cores, {gflops:.0f} GFLOP/s\n")
    print("| work | seconds | largest process, GiB | whole job, GiB | KL |\n|---|---|---|---|---|")
    for work in options.works:
        size, method = work.split("-")
        model = options.models / size

        def judged(model: Path = model) -> str:
            graphs = (model / "model.onnx", output / "model.onnx")
            return kl_from(sys.executable, options.judge, *graphs, options.evaluation) if options.judge else ""

        ours = [*SHARDQUANT, "quantize", model, output, "--method", method, "--calibration", options.calibration]
        row(f"{size}, shardquant {method}", ours + LIKE_FOR_LIKE, judged)
        if method == "rtn":
            row(
                f"{size}, onnxruntime default",
                [sys.executable, PEERS / "onnxruntime_default.py", model, output],
                judged,
            )
            continue
        print(f"| {size}, arithmetic floor | {FLOOR_TFLOP[size] * 1000 / gflops:.1f} | | | |")
        if size == "small" and options.llm_compressor_python:
            peer = [options.llm_compressor_python, PEERS / "llm_compressor.py"]
            command = [*peer, "quantize", SMALL_CHECKPOINT, options.calibration, output]
            scoring = partial(kl_from, *peer, "kl", SMALL_CHECKPOINT, options.evaluation, output)
            row("small, llm-compressor", command, scoring)
    fresh(output)


if __name__ == "__main__":
    main()
