"""One layer of a 70B model's shape, with seeded random weights and tokens."""

from pathlib import Path

import numpy as np
import onnx

from tests.support import graphs
from tests.support.helpers import write_rows

HIDDEN, INNER, VOCABULARY = 8192, 28672, 4096


def write_wide_layer(folder: Path, tokens: Path) -> None:
    graphs.llama_shapes(folder, 1, HIDDEN, INNER, VOCABULARY)
    random, graph = np.random.default_rng(0), onnx.load(folder / "model.onnx", load_external_data=False).graph
    with (folder / "weights.bin").open("wb") as file:
        for k, n in (tensor.dims for tensor in graph.initializer if tensor.external_data):
            (random.standard_normal((k, n), np.float32) / np.float32(k**0.5)).tofile(file)
    write_rows(tokens, graphs.token_rows(16, 512, vocabulary=VOCABULARY))
