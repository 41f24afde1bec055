"""One worker against two, of one core each, on Ray; and ten times the samples."""

import argparse
import re
from pathlib import Path

from benchmarks.measure import GIB, LIKE_FOR_LIKE, SHARDQUANT, fresh, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--calibration", type=Path, required=True, help="rows of 512 tokens")
    parser.add_argument("--samples", type=int, default=160, help="for the last run")
    options = parser.parse_args()
    output = options.model.with_name("benchmark-output")
    print("| workers | samples | seconds | after start-up | largest process, GiB | whole job, GiB | data file |")
    print("|---|---|---|---|---|---|---|")
    for workers, samples in ((2, 16), (1, 16), (2, 16), (2, options.samples)):
        flags = ["--executor", "ray", "--threads", 1, "--workers", workers, "--samples", samples]
        command = [*SHARDQUANT, "quantize", options.model, fresh(output), "--calibration", options.calibration]
        # Without this, one worker's reading and writing, and Ray itself, would have a second core to themselves.
        cores = ["taskset", "--cpu-list", f"0-{workers - 1}"]
        run = measure([*cores, *command, *LIKE_FOR_LIKE, *flags], interval=4)  # watching memory takes a core's time too
        assert f"in {samples} rows" in run.log
        stamps = [float(stamp) for stamp in re.findall(r"\[ *([\d.]+) s\] (?:Quantizing|Stitching)", run.log)]
        names = " ".join(path.name for path in output.glob("*.data"))  # named by content
        memory = f"{run.largest_process / GIB:.2f} | {run.whole_job / GIB:.2f}"
        print(
            f"| {workers} | {samples} | {run.seconds:.1f} | {stamps[-1] - stamps[0]:.1f} | {memory} | {names} |",
            flush=True,
        )
    fresh(output)


if __name__ == "__main__":
    main()
