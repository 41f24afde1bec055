"""usage: onnxruntime_int4.py MODEL_FOLDER OUTPUT HEAD_BITS ACCURACY_LEVEL symmetric|asymmetric. 4 bits, block 32."""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer


def main(source: str, output: str, head_bits: str, level: str, grid: str) -> None:
    model = onnx.load(Path(source, "model.onnx"))
    head = [node.name for node in model.graph.node if "logits" in node.output]
    # The quantizer takes one width at a time; the second pass finds only the head still in float.
    for bits, excluded in [(4, head)] + ([] if head_bits == "float" else [(int(head_bits), [])]):
        quantizer = MatMulNBitsQuantizer(
            model,
            bits=bits,
            block_size=32,
            is_symmetric=grid == "symmetric",
            accuracy_level=int(level),
            nodes_to_exclude=excluded,
        )
        quantizer.process()
        model = quantizer.model.model
    Path(output).mkdir()
    quantizer.model.save_model_to_file(str(Path(output, "model.onnx")), use_external_data_format=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
