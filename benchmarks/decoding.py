"""Decode speed of the default output, beside fp32 and onnxruntime's int4 at the same head width and accuracy level."""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.measure import SHARDQUANT, measure
from benchmarks.standard import PEERS
from pipeline import Job
from pipeline.evaluation.comparison import evaluate

GRIDS = ("symmetric", "asymmetric")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with an fp32 model.onnx")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--quantized", type=Path, help="a default output of the model, to save making one")
    parser.add_argument("--also", type=Path, nargs="*", default=[], help="other builds, such as the genai builder's")
    parser.add_argument("--runs", type=int, default=5, help="the models take turns; the median is shown")
    options = parser.parse_args()
    defaults = Job(str(options.model), "unused")

    with tempfile.TemporaryDirectory(prefix="shardquant-") as scratch:
        builds = {"fp32": options.model, "shardquant": options.quantized or Path(scratch, "shardquant")}
        if not options.quantized:
            measure(
                [*SHARDQUANT, "quantize", options.model, builds["shardquant"], "--calibration", options.calibration]
            )
        for grid in GRIDS:
            output = builds[f"onnxruntime, {grid}"] = Path(scratch, grid)
            like = defaults.head_bits, defaults.accuracy_level
            measure([sys.executable, PEERS / "onnxruntime_int4.py", options.model, output, *like, grid])
        builds |= {path.name: path for path in options.also}

        labels, speeds = {str(path): label for label, path in builds.items()}, defaultdict(list)
        for _ in range(options.runs):
            result = evaluate(options.model, list(labels)[1:], options.calibration, samples=1, quiet=True)
            for score in (result.original, *result.ranking):
                speeds[labels[score.model]].append(score.decode_tokens_per_second or 0)

    ours = statistics.median(speeds["shardquant"])
    print(f"{result.processor}, {result.threads} threads, ONNX Runtime {result.onnxruntime}\n")
    print("| model | decode tokens/s | shardquant's speed over it |\n|---|---|---|")
    for label in builds:
        runs, median = sorted(speeds[label]), statistics.median(speeds[label])
        print(f"| {label} | {median:.1f} ({runs[0]:.1f} to {runs[-1]:.1f}) | {ours / median:.2f} |")


if __name__ == "__main__":
    main()
