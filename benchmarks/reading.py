"""How long it takes to read and tokenize a job's rows, from a data file as it is and from a much larger one."""

import argparse
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.measure import GIB, measure

READ = """
import sys, time
from pipeline import Job
from pipeline.models.finding import find_model
from pipeline.planning.plan import Planner
from pipeline.data.samples import choose_samples
from pipeline.models.source import open_source
job = Job(sys.argv[1], "unused", sys.argv[2], samples=16)
source = open_source(*find_model(job.model)[:2])
analysis, started = analyse(job, source), time.perf_counter()
choose_samples(job, source, analysis.feeder, analysis.inventory.vocabulary, True)
print(f"{time.perf_counter() - started:.2f}")
time.sleep(0.2)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path, help="Parquet with a text column")
    parser.add_argument("--gigabytes", type=float, default=5)
    options = parser.parse_args()
    table = pq.read_table(options.text)
    with tempfile.TemporaryDirectory(dir=options.model.parent) as folder:
        large = Path(folder, "large.parquet")
        with pq.ParquetWriter(large, table.schema, compression="none", use_dictionary=False) as writer:
            while large.stat().st_size < options.gigabytes * 1e9:
                writer.write_table(table)
        for path in (options.text, large):
            run = measure([sys.executable, "-c", READ, options.model, path], interval=0.05)
            print(f"{path.stat().st_size / 1e6:,.1f} MB: {run.log.strip()} s, {run.largest_process / GIB:.2f} GiB")


if __name__ == "__main__":
    main()
