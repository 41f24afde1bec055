"""The standard work, like for like, beside each peer and the arithmetic floor. It rewrites the docs' figures."""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import timeit
from pathlib import Path

import numpy as np

from benchmarks.measure import GIB, LIKE_FOR_LIKE, SHARDQUANT, FailedError, Measurement, fresh, measure
from benchmarks.record import Row, plot, record
from benchmarks.works import TABLES, UNTIMED, Work
from pipeline import machine
from shards.sessions import matrix_product

PEERS = Path(__file__).parent / "peers"
SMALL_CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLOOR_TFLOP = {"small": 2.7, "large": 53}
FLOOR = "arithmetic floor of gptq"
BRIEF_SECONDS = 20  # a shorter work is timed three times, after a warm-up


def best_gflops() -> float:
    """The faster of BLAS on all cores and ONNX Runtime on each, so that a slow BLAS cannot flatter the result."""
    square = np.ones((2048, 2048), np.float32)
    other = square.copy()
    seconds = min(timeit.repeat(lambda: square @ other, number=1, repeat=10))
    seconds = min(seconds, min(timeit.repeat(matrix_product(2048), number=1, repeat=10)) / machine.cores())
    return 2 * 2048**3 / seconds / 1e9


def run(work: Work, options: argparse.Namespace, brief: float) -> Row:
    model, output = options.models / work.model, options.models / "benchmark-output"
    calibration, *texts = (options.data / f"{work.model}-{name}.parquet" for name in ("calibration", "test", "other"))
    script = [dict(options.python).get(work.peer, sys.executable), PEERS / f"{work.peer}.py"]
    command = {
        None: [*SHARDQUANT, "quantize", model, output, "--calibration", calibration, *LIKE_FOR_LIKE],
        "llm_compressor": [*script, "quantize", SMALL_CHECKPOINT, calibration, output],
        "modelopt_awq": [*script, model, calibration, output],
    }.get(work.peer, [*script, model, output])
    runs: list[Measurement] = []
    while not runs or (len(runs) < 4 and runs[0].seconds < brief):
        fresh(output)
        try:
            runs.append(measure([*command, *work.flags.split()], time_cap=options.patience if work.peer else math.inf))
        except FailedError as error:
            if not work.peer:
                raise
            return {"Seconds": f"{error.measurement.seconds:.0f}, {error.cause}"}
    row = {
        "Seconds": f"{statistics.median(run.seconds for run in runs[1:] or runs):.1f}",
        "Largest process, GiB": f"{max(run.largest_process for run in runs) / GIB:.2f}",
    }
    if work.peer == "llm_compressor":  # it writes no ONNX
        scorings = [[*script, "kl", SMALL_CHECKPOINT, text, output] for text in texts]
    else:
        sizes = (path.stat().st_size for path in output.iterdir() if "onnx" in path.name)
        row["MB"] = f"{sum(sizes) / 1e6:.0f}"
        graphs = model / "model.onnx", output / "model.onnx"
        scorings = [[sys.executable, options.judge, *graphs, text] for text in texts]
    for column, scoring in zip(("KL", "KL, other text"), scorings, strict=True):
        printed = subprocess.run([*map(str, scoring)], capture_output=True, check=True, text=True).stdout
        row[column] = f"{json.loads(printed.splitlines()[-1])['kl']:.4f}"
    fresh(output)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--models", type=Path, required=True, help="holds the fp32 exports: small/, large/ and gpt2/")
    parser.add_argument("--data", type=Path, required=True, help="holds MODEL-{calibration,test,other}.parquet")
    parser.add_argument(
        "--judge", required=True, help="a script that takes FLOAT QUANTIZED TOKENS and prints JSON with kl"
    )
    parser.add_argument("--python", nargs=2, action="append", default=[], help="a peer, and its environment's Python")
    parser.add_argument("--patience", type=float, default=math.inf, help="seconds after which a peer is stopped")
    parser.add_argument("--brief", type=float, default=BRIEF_SECONDS, help="works under these seconds are repeated")
    options = parser.parse_args()
    gflops = best_gflops()
    print(f"{machine.processor()}, {machine.cores()} cores, {gflops:.0f} GFLOP/s")
    for table in options.tables:
        order = [*(work.label for work in TABLES[table]), FLOOR]
        for work in TABLES[table]:
            if re.search(options.only, work.label):
                row = run(work, options, 0 if table in UNTIMED else options.brief)
                record(table, work.label, {k: v for k, v in row.items() if "KL" in k or table not in UNTIMED}, order)
                if work.label == "gptq" and table in FLOOR_TFLOP:
                    record(table, FLOOR, {"Seconds": f"{FLOOR_TFLOP[table] * 1000 / gflops:.1f}"}, order)
        if table == "small":
            plot({work.label for work in TABLES[table] if work.peer})


if __name__ == "__main__":
    main()
