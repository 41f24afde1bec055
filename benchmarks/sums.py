"""shardquant's command line with its sums in one type on any processor: `sums int8|fp32 quantize ...`.

Pass `--executor process`. Where the processor has no exact integer product, floats stand in for it.
"""

import sys
from unittest.mock import patch

import numpy as np

from pipeline.cli import main
from shards.inference.sessions import byte_product


def simulated_product(unsigned: np.ndarray, signed: np.ndarray) -> np.ndarray:
    return ((unsigned.T.astype(np.float32) - 128) @ signed.astype(np.float32)).astype(np.int32)


if __name__ == "__main__":
    product = {"int8": byte_product() or simulated_product, "fp32": None}[sys.argv.pop(1)]
    with patch("pipeline.workers.thread_pool.byte_product", lambda: product):
        main()
