"""A sample of each method's bytes, by recipe. `python -m tests.support.recipes` records a new recipe's."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from algorithms.methods.registry import METHODS
from pipeline.schedules.job_store import CUTS
from tests.support import graphs
from tests.support.helpers import ROOT, run

RECORDED = ROOT / "tests/stored/recipes.npz"
JOBS = {name: {"method": name} for name in METHODS} | {"sequential": {"method": "gptq", "schedule": "sequential"}}
KEPT = 1500


def key_of(job):
    return f"{job}, recipe {METHODS[JOBS[job]['method']].recipe}, cuts {CUTS}"


def sample_of(job, folder):
    """Evenly spaced codes, and then as many scales and gains."""
    model = graphs.decoder(folder / "model", layers=1, inner=96)
    rows = [{"input_ids": row} for row in graphs.token_rows(16, 128)]
    run(model, folder / "out", rows, samples=16, validate=False, **JOBS[job])
    tensors = [tensor for tensor in onnx.load(folder / "out/model.onnx").graph.initializer if "." in tensor.name]
    arrays = [onnx.numpy_helper.to_array(tensor).reshape(-1) for tensor in tensors]
    kinds = (np.concatenate([array for array in arrays if array.dtype.kind in kind]) for kind in ("iu", "f"))
    return np.stack([values[np.linspace(0, len(values) - 1, KEPT, dtype=int)] for values in kinds]).astype(np.float32)


if __name__ == "__main__":
    recorded, samples = dict(np.load(RECORDED)) if RECORDED.exists() else {}, {}
    for job in JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            key = key_of(job)
            samples[key] = recorded[key] if key in recorded else sample_of(job, Path(scratch))
    np.savez_compressed(RECORDED, **samples)
