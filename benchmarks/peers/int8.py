"""usage: int8.py SETTING GRAPH DATA SAMPLES OUTPUT.onnx. A peer's 8-bit quantizer.

SETTING is onnxruntime or neural-compressor, and then words, all joined by colons:
minmax, percentile, dynamic or smooth=ALPHA; strided, to calibrate one sample at a time; products, to quantize only
MatMul, Gemm and Conv; weighted, to leave the outputs of MatMul and Gemm in float; no-attention, to leave the products
of two activations in float; per-tensor. A language model's head stays float.
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import pyarrow.parquet as pq
from onnxruntime import quantization

PRODUCTS = ["MatMul", "Gemm", "Conv"]
WEIGHTED = {"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]}


def feeds_of(graph: Path, data: Path) -> Iterator[dict[str, np.ndarray]]:
    """One row at a time. A language model gets a full mask and an empty cache."""
    inputs = {value.name: value.type.tensor_type for value in onnx.load(graph, load_external_data=False).graph.input}
    table, config = pq.ParquetFile(data), graph.with_name("genai_config.json")
    head_size = json.loads(config.read_text())["model"]["decoder"]["head_size"] if config.exists() else 0
    for row in table.iter_batches(1, columns=[name for name in table.schema_arrow.names if name in inputs]):
        feed = {
            name: cell.to_numpy_ndarray() if hasattr(cell, "to_numpy_ndarray") else np.array(cell.to_pylist())
            for name, cell in zip(row.schema.names, row.columns, strict=True)
        }
        for name in inputs.keys() - feed.keys():
            empty = (1, inputs[name].shape.dim[1].dim_value, 0, head_size)
            feed[name] = np.zeros(empty, np.float32) if name.startswith("past") else np.ones_like(feed["input_ids"])
        yield feed


class Reader(quantization.CalibrationDataReader):
    def __init__(self, graph: Path, data: Path, samples: int) -> None:
        self._graph, self._data, self._samples = graph, data, samples
        self.rewind()

    def rewind(self) -> None:
        self._all = self._feeds = islice(feeds_of(self._graph, self._data), self._samples)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._feeds = islice(self._all, end_index - start_index)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)

    def __len__(self) -> int:
        return self._samples


def with_onnxruntime(words: dict[str, str], graph: Path, reader: Reader, kept: list[str], output: str) -> None:
    common = {
        "per_channel": "per-tensor" not in words,
        "nodes_to_exclude": kept,
        "weight_type": quantization.QuantType.QInt8,
    }
    with tempfile.TemporaryDirectory() as scratch:
        if not kept:  # the advised preparation cannot infer the shapes of a language model's fused operators
            quantization.quant_pre_process(graph, prepared := Path(scratch, "model.onnx"), skip_symbolic_shape=True)
            graph = prepared
        if "no-attention" in words:
            found = onnx.load(graph, load_external_data=False).graph
            constants = {tensor.name for tensor in found.initializer}
            kept += [node.name for node in found.node if node.op_type == "MatMul" and node.input[1] not in constants]
        if "dynamic" in words:
            quantization.quantize_dynamic(graph, output, ["MatMul", "Gemm"], **common)
            return
        quantization.quantize_static(
            graph,
            output,
            reader,
            op_types_to_quantize=PRODUCTS if "products" in words else None,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod["Percentile" if "percentile" in words else "MinMax"],
            extra_options=({"CalibStridedMinMax": 1} if "strided" in words else {})
            | (WEIGHTED if "weighted" in words else {}),
            **common,
        )


def with_neural_compressor(words: dict[str, str], graph: Path, reader: Reader, kept: list[str], output: str) -> None:
    from onnx_neural_compressor import data_reader
    from onnx_neural_compressor.quantization import CalibrationMethod, config, quantize

    data_reader.CalibrationDataReader.register(Reader)
    kind = config.StaticQuantConfig
    if "smooth" in words:  # its folding fails on GELU, and its smoothing on a 1-D Conv
        kind = partial(config.SmoothQuantConfig, float(words["smooth"]), False, PRODUCTS[:2], len(reader))
    settings = kind(
        calibration_data_reader=reader,
        calibrate_method=CalibrationMethod["Percentile" if "percentile" in words else "MinMax"],
        op_types_to_quantize=PRODUCTS if "products" in words else None,
        nodes_to_exclude=kept,
        per_channel="per-tensor" not in words,
        extra_options={"SmoothQuant": "smooth" in words},
        calibration_sampling_size=len(reader),
        execution_provider="CPUExecutionProvider",
    )
    quantize(str(graph), output, settings)


def main(setting: str, graph: str, data: str, samples: str, output: str) -> None:
    peer, *words = setting.split(":")
    nodes = onnx.load(graph, load_external_data=False).graph.node
    is_language_model = Path(graph).with_name("genai_config.json").exists()
    kept = [node.name for node in nodes if is_language_model and "logits" in node.output]
    quantizer = {"onnxruntime": with_onnxruntime, "neural-compressor": with_neural_compressor}[peer]
    reader = Reader(Path(graph), Path(data), int(samples))
    quantizer(dict(word.partition("=")[::2] for word in words), Path(graph), reader, kept, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
