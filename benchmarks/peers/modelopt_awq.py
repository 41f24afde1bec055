"""usage: modelopt_awq.py MODEL_FOLDER TOKENS OUTPUT. NVIDIA ModelOpt's awq_lite on its fast path, like for like."""

import json
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import pyarrow.parquet as pq
from modelopt.onnx.quantization.int4 import quantize

ROWS = 16


def main(source: str, tokens: str, output: str) -> None:
    config = json.loads(Path(source, "genai_config.json").read_text())["model"]["decoder"]
    empty = np.zeros((1, config["num_key_value_heads"], 0, config["head_size"]), np.float32)
    inputs = onnx.load(Path(source, "model.onnx"), load_external_data=False).graph.input
    caches = {value.name: empty for value in inputs if value.name.startswith("past")}
    rows = np.array(pq.read_table(tokens)["input_ids"].to_pylist()[:ROWS])
    model = quantize(
        str(Path(source, "model.onnx")),
        "awq_lite",
        [caches | {"input_ids": ids[None], "attention_mask": np.ones_like(ids)[None]} for ids in rows],
        ["cpu"],
        use_zero_point=True,
        block_size=32,
        enable_fast_path_using_high_sysram=True,
        awqlite_fuse_nodes=False,
    )
    Path(output).mkdir()
    onnx.save(model, Path(output, "model.onnx"), save_as_external_data=True, location="model.onnx.data")


if __name__ == "__main__":
    main(*sys.argv[1:])
