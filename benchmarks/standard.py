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

from benchmarks import interfaces
from benchmarks.measure import GIB, LIKE_FOR_LIKE_GRID, SHARDQUANT, FailedError, Measurement, fresh, measure
from benchmarks.record import Row, plot, record
from benchmarks.wide_layer import write_wide_layer
from benchmarks.works import EXAMPLE_DATA, NO_DATA, PLANNED, TABLES, UNJUDGED, UNTIMED, WIDE, Work
from pipeline.workers import machine
from shards.inference.sessions import matrix_product

PEERS = Path(__file__).parent / "peers"
SMALL_CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLOOR_TFLOP = {"small": 2.7, "large": 53}
FLOOR = "arithmetic floor of gptq"
INTERFACES = {f"interfaces-{size}": size for size in interfaces.JOBS}
BRIEF_SECONDS = 20  # a shorter work is timed three times, after a warm-up


def best_gflops() -> float:
    """The faster of BLAS on all cores and ONNX Runtime on each, so that a slow BLAS cannot flatter the result."""
    square = np.ones((2048, 2048), np.float32)
    other = square.copy()
    seconds = min(timeit.repeat(lambda: square @ other, number=1, repeat=10))
    seconds = min(seconds, min(timeit.repeat(matrix_product(2048), number=1, repeat=10)) / machine.cores())
    return 2 * 2048**3 / seconds / 1e9


def timing(command: list[object], output: Path, brief: float, patience: float) -> Row:
    runs: list[Measurement] = []
    while not runs or (len(runs) < 4 and runs[0].seconds < brief):
        fresh(output)
        runs.append(measure(command, time_cap=patience))
    return {
        "Seconds": f"{statistics.median(run.seconds for run in runs[1:] or runs):.1f}",
        "Largest process, GiB": f"{max(run.largest_process for run in runs) / GIB:.2f}",
    }


def judged(work: Work, output: Path, options: argparse.Namespace) -> Row:
    row = {}
    if work.peer == "llm_compressor":  # it writes no ONNX
        judge = [*script_of(work, options), "kl", SMALL_CHECKPOINT, output]
    else:
        row["MB"] = f"{sum(path.stat().st_size for path in output.glob('*onnx*')) / 1e6:.0f}"
        judge = [sys.executable, options.judge, options.models / work.model / "model.onnx", output / "model.onnx"]
    for column, text in {"KL": "test", "KL, other text": "other"}.items():
        command = [*map(str, judge), str(options.data / f"{work.model}-{text}.parquet")]
        printed = subprocess.run(command, capture_output=True, check=True, text=True).stdout
        row[column] = f"{json.loads(printed.splitlines()[-1])['kl']:.4f}"
    return row


def planned(arguments: list[object]) -> Row:
    plan = json.loads(measure([*SHARDQUANT, "plan", *arguments, "--json"]).log)
    memory = max(plan["peak_memory_bytes"], plan["whole_model_check_bytes"] or 0)
    return {"Planned seconds": f"{plan['seconds']:.1f}", "Planned GiB": f"{memory / GIB:.2f}"}


def script_of(work: Work, options: argparse.Namespace) -> list[object]:
    return [dict(options.python).get(work.peer, sys.executable), PEERS / f"{work.peer}.py"]


def flags_of(work: Work, calibration: Path) -> list[object]:
    data = {NO_DATA: None, EXAMPLE_DATA: Path(__file__).parent.parent / EXAMPLE_DATA}.get(work.data, calibration)
    flags: list[object] = ["--calibration", data] if data else []
    flags += ["--samples", work.samples] if work.samples else []
    flags += ["--executor", "process"] if work.sums else []
    return [*flags, *LIKE_FOR_LIKE_GRID, *work.flags.split()]


def run(table: str, work: Work, options: argparse.Namespace) -> Row:
    model, output = options.models / work.model, options.models / "benchmark-output"
    calibration = options.data / f"{work.data or f'{work.model}-calibration'}.parquet"
    if work.model == WIDE and not model.exists():
        write_wide_layer(model, calibration)
    ours = [model, output, *flags_of(work, calibration)]
    program = [sys.executable, "-m", "benchmarks.sums", work.sums] if work.sums else SHARDQUANT
    theirs = {
        "llm_compressor": ["quantize", SMALL_CHECKPOINT, calibration, output],
        "modelopt_awq": [model, calibration, output],
    }.get(work.peer or "", [model, output])
    command = [*script_of(work, options), *theirs, *work.flags.split()] if work.peer else [*program, "quantize", *ours]
    try:
        row = timing(
            command, output, options.brief * (table not in UNTIMED), options.patience if work.peer else math.inf
        )
    except FailedError as error:
        if not work.peer:
            raise
        return {"Seconds": f"{error.measurement.seconds:.0f}, {error.cause}"}
    if table not in UNJUDGED:
        row |= judged(work, output, options)
    fresh(output)
    if table in PLANNED and not work.peer:
        row |= planned(ours)
    return {column: cell for column, cell in row.items() if "KL" in column or table not in UNTIMED}


def run_table(table: str, options: argparse.Namespace) -> None:
    order = [*(work.label for work in TABLES[table]), FLOOR]
    for work in TABLES[table]:
        if re.search(options.only, work.label):
            has_floor = work.label == "gptq" and table in FLOOR_TFLOP
            gflops = best_gflops() if has_floor else 0
            record(table, work.label, run(table, work, options), order)
            if has_floor:
                record(
                    table, FLOOR, {"Seconds": f"{FLOOR_TFLOP[table] * 1000 / max(gflops, best_gflops()):.1f}"}, order
                )
    if table == "small":
        plot({work.label for work in TABLES[table] if work.peer})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=[*TABLES, *INTERFACES])
    parser.add_argument("--only", default="", help="a regular expression for the rows, or the interfaces, to run")
    parser.add_argument("--models", type=Path, required=True, help="holds the exports: small/, large/ and so on")
    parser.add_argument("--data", type=Path, required=True, help="holds MODEL-{calibration,test,other}.parquet")
    parser.add_argument(
        "--judge", required=True, help="a script that takes FLOAT QUANTIZED TOKENS and prints JSON with kl"
    )
    parser.add_argument("--python", nargs=2, action="append", default=[], help="a peer, and its environment's Python")
    parser.add_argument("--patience", type=float, default=math.inf, help="seconds after which a peer is stopped")
    parser.add_argument("--brief", type=float, default=BRIEF_SECONDS, help="works under these seconds are repeated")
    options = parser.parse_args()
    print(f"{machine.processor()}, {machine.cores()} cores, {best_gflops():.0f} GFLOP/s")
    for table in options.tables:
        if table in INTERFACES:
            interfaces.run(INTERFACES[table], options)
        else:
            run_table(table, options)


if __name__ == "__main__":
    main()
