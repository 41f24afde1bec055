"""Memory and time of `gptq` on one synthetic layer of a 70B model's shape."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.measure import GIB, LIKE_FOR_LIKE, SHARDQUANT, measure
from tests import graphs
from tests.helpers import write_rows

HIDDEN, INNER, VOCABULARY = 8192, 28672, 4096


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory(prefix="shardquant-") as scratch:
        model, random = (
            graphs.llama_shapes(Path(scratch, "model"), 1, HIDDEN, INNER, VOCABULARY),
            np.random.default_rng(0),
        )
        with (model / "weights.bin").open("wb") as file:
            for tensor in onnx.load(model / "model.onnx", load_external_data=False).graph.initializer:
                if tensor.external_data:
                    (random.standard_normal(tuple(tensor.dims), np.float32) / np.float32(tensor.dims[0] ** 0.5)).tofile(
                        file
                    )
        data = write_rows(Path(scratch, "rows.parquet"), graphs.token_rows(16, 512, vocabulary=VOCABULARY))
        run = measure([*SHARDQUANT, "quantize", model, Path(scratch, "out"), "--calibration", data, *LIKE_FOR_LIKE])
    print(f"{run.log}{run.seconds:.0f} s; largest process {run.largest_process / GIB:.2f} GiB")


if __name__ == "__main__":
    main()
