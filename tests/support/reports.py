"""Made-up reports of any depth, with every section filled."""

import numpy as np

from pipeline.report import Report

WEIGHTS = ("attn.qkv_proj", "attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
SETTINGS = {"method": "gptq", "bits": 4, "block_size": 32, "head_bits": 8, "target": "cpu", "symmetric": False}


def full_report(layers, workers=4, text="", failure=None):
    """`text` goes into every field that can come from a user's files."""
    random = np.random.default_rng(0)

    def shard(layer):
        level = 0.006 * np.exp(random.normal(0, 0.2) + 0.5 * np.sin(5 * layer / layers))
        results = {
            f"model.layers.{layer}.{name}.MatMul.weight{text}": {
                "bits": 8 if random.random() < 0.15 else 4,
                "block_size": 32,
                "parameters": 10**6,
                "error": level * random.uniform(0.2, 0.5),
                "rounding_error": level,
            }
            for name in WEIGHTS
        }
        rounded = {f"expert{text}": f"it saw 3 tokens{text}"} if layer == 1 else {}
        shared = {"tokens": {}, "seconds": 9, "resumed": False}
        return {"weights": list(results), "results": results, "rounded": rounded} | shared

    timeline, free = [], np.zeros(workers)
    for stage, count, length in (("Solving", layers, 9), ("Stitching", 2, 4), (f"Validating{text}", layers, 1)):
        free[:] = free.max()
        for index in range(count):
            worker, start = int(free.argmin()), free.min()
            free[worker] += length * random.uniform(0.8, 1.3)
            task = f"shard {index}{text}"
            timeline.append({"worker": worker, "stage": stage, "task": task, "start": start, "end": free[worker]})
    checks = [{"shard": layer, "predicted": 0.002, "measured": 0.002, "passed": True} for layer in range(layers)]
    if failure:
        checks[2] |= {"measured": None, "passed": False}
    generations = [
        {"prompt": f"Water boils{text}", "original": f" at 100 °C.{text}", "quantized": f" at sea level.{text}"},
        {"prompt": "def add(a, b):", "original": None, "quantized": "\n    return a + b"},
    ]
    validation = {"passed": not failure, "failure": failure, "data": "held-out calibration rows", "tokens": 4096}
    validation |= {"kl": None if failure else 0.0402, "kl_standard_error": 0.0011, "kl_p99": 0.31, "max_kl": 0.5}
    validation |= {"top1_agreement": 0.884, "perplexity": None if failure else 18.9, "float_perplexity": 18.2}
    validation |= {"decode_check": "cached steps against a full pass", "decode_kl": 0.001, "onnxruntime": "1.32.0"}
    return Report(
        shardquant="0.2.0",
        job_key="key",
        status="failed" if failure else "passed",
        settings=SETTINGS | {"format": f"nbits{text}"},
        source_bytes=18_000_000 * layers,
        output_bytes=3_300_000 * layers,
        seconds=free.max(),
        calibration={"rows": 64, "tokens": 32_768},
        validation=validation | {"processor": f"x86-64{text}", "shard_checks": checks, "generations": generations},
        shards=[shard(layer) for layer in range(layers)],
        float_weights=[{"name": f"norm{text}", "shape": [576], "bytes": 2304, "reason": f"it is not a matrix{text}"}],
        mix={"mean_bits": 4.6},
        timeline=timeline,
        kept_in_fp32=[f"square{text}"],
        fp16_overflows={f"score{text}": 1e5} if text else {},
        files={},
    )
