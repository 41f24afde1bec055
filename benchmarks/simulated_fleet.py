"""A simulation: the real scheduler on 80 layers and 128 batches, with costs measured on a real model's layer."""

import argparse
import json
import statistics
from dataclasses import replace
from pathlib import Path

from benchmarks.measure import LIKE_FOR_LIKE, SHARDQUANT, fresh, measure
from pipeline.planning.simulation import SimulatedWaveTask, simulate
from pipeline.workers.resources import EFFICIENCY, Cost, Worker

LAYERS, BATCHES = 80, 128
SLOWNESS = 20


def layer_seconds(model: Path, calibration: Path, samples: int) -> float:
    output = fresh(model.with_name("benchmark-output"))
    flags = [*LIKE_FOR_LIKE, "--samples", samples, "--workers", 1, "--threads", 1]
    measure([*SHARDQUANT, "quantize", model, output, "--calibration", calibration, *flags])
    shards = json.loads((output / "report.json").read_text())["shards"]
    fresh(output)
    return float(statistics.median(shard["seconds"] for shard in shards))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--calibration", type=Path, required=True)
    options = parser.parse_args()
    one, nine = (layer_seconds(options.model, options.calibration, samples) for samples in (1, 9))
    batch = (nine - one) / 8
    seconds = BATCHES * batch + (one - batch)
    print(f"measured for one layer on one core: {batch:.4f} s a batch, {one - batch:.4f} s to load and solve")

    layers = [SimulatedWaveTask(Cost(0, flops=seconds * EFFICIENCY * 1e9), BATCHES, BATCHES * batch / seconds)] * LAYERS
    worker = Worker("", threads=1, memory=0, gflops=1)
    slow = replace(worker, name="slow", gflops=1 / SLOWNESS)
    fleets = {count: [replace(worker, name=str(index)) for index in range(count)] for count in range(1, LAYERS + 1)}
    for count in (8, 32):
        print(f"{count} workers: {LAYERS * seconds / count / simulate(layers, fleets[count]):.1%} efficient")
    worst = max(simulate(layers, [slow, *fleet]) / simulate(layers, fleet) for fleet in fleets.values())
    print(f"adding a worker {SLOWNESS}x slower to 1 to {LAYERS} workers: at worst {worst:.4f} times as long")


if __name__ == "__main__":
    main()
