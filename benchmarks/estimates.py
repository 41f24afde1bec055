"""`shardquant plan` against what then happens."""

import argparse
import json
from pathlib import Path

from benchmarks.measure import GIB, LIKE_FOR_LIKE, SHARDQUANT, fresh, measure

WORKS = {
    "gptq": LIKE_FOR_LIKE,
    "rtn": ["--method", "rtn", *LIKE_FOR_LIKE],
    "defaults": [],
    "rtn-defaults": ["--method", "rtn"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("works", nargs="+", choices=WORKS)
    parser.add_argument("--calibration", type=Path, required=True)
    options = parser.parse_args()
    output = options.model.with_name("benchmark-output")
    print("| work | size, bytes | largest process, GiB | seconds |\n|---|---|---|---|")
    for work in options.works:
        flags = ["--calibration", options.calibration, *WORKS[work]]
        plan = json.loads(measure([*SHARDQUANT, "plan", options.model, "--json", *flags]).log)
        run = measure([*SHARDQUANT, "quantize", options.model, fresh(output), *flags])
        size = sum(path.stat().st_size for path in output.glob("model.onnx*"))
        memory = max(plan["peak_memory_bytes"], plan["whole_model_check_bytes"] or 0)
        pairs = [
            (plan["output_bytes"], size),
            (memory / GIB, run.largest_process / GIB),
            (plan["seconds"], run.seconds),
        ]
        cells = [f"{planned:.4g} for {actual:.4g} ({planned / actual - 1:+.2%})" for planned, actual in pairs]
        print(f"| {options.model.name}, {work} | {' | '.join(cells)} |", flush=True)
    fresh(output)


if __name__ == "__main__":
    main()
