"""usage: onnxruntime_default.py MODEL_FOLDER OUTPUT [rtn|kquant|hqq]. 4 bits, block 32, asymmetric, float head."""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
from onnxruntime.quantization import matmul_nbits_quantizer as peer


def main(source: str, output: str, method: str = "rtn") -> None:
    model = onnx.load(Path(source, "model.onnx"))
    head = [node.name for node in model.graph.node if "logits" in node.output]
    configs = {"kquant": peer.KQuantWeightOnlyQuantConfig(), "hqq": peer.HQQWeightOnlyQuantConfig(block_size=32)}
    quantizer = peer.MatMulNBitsQuantizer(
        model, bits=4, block_size=32, is_symmetric=False, nodes_to_exclude=head, algo_config=configs.get(method)
    )
    quantizer.process()
    Path(output).mkdir()
    quantizer.model.save_model_to_file(str(Path(output, "model.onnx")), use_external_data_format=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
