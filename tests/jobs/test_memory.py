"""Peak resident memory of a whole process, at one size and at many times that size."""

import json
import subprocess
import sys

import pytest

from tests.support import graphs
from tests.support.helpers import RTN, write_rows

MIB = 2**20
MEASURED = """
import json, re, sys
from pipeline import Job, quantize
quantize(Job(**json.loads(sys.argv[1])), quiet=True)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def peak(model, output, **settings):
    job = json.dumps({"model": model, "output": output, "executor": "process", "workers": 1} | settings, default=str)
    return 1024 * int(subprocess.run([sys.executable, "-c", MEASURED, job], check=True, capture_output=True).stdout)


def test_rounding_and_stitching_do_not_grow_with_depth(tmp_path):
    few, many = (peak(graphs.sparse_chain(tmp_path / f"m{n}", n, 4096), tmp_path / f"o{n}", **RTN) for n in (2, 24))
    # The deeper model has 1,408 MiB more weights, and 200 MiB more output.
    assert many < few + 110 * MIB


def test_calibration_does_not_grow_with_depth(tmp_path, data):
    def body(layers):
        def build(b, x):
            for _ in range(layers):
                x = b.op("Add", x, b.op("Tanh", b.linear(x, 1024, 1024)))
            return x

        return graphs.token_model(tmp_path / f"m{layers}", build, hidden=1024)

    few, many = (peak(body(n), tmp_path / f"o{n}", calibration=data, samples=4, validate=False) for n in (4, 52))
    # 192 MiB more weights, and as much again in Hessians. The allocator alone moves the peak by 60 MiB.
    assert many < few + 110 * MIB


def test_calibration_does_not_grow_with_samples_or_unused_outputs(tmp_path):
    def with_a_wide_output(b, x):
        y = b.linear(x, 256, 256)
        b.output(b.op("Tile", y, [1, 1, 4096]), "wide", ["batch", "length", 2**20])
        return y

    model = graphs.token_model(tmp_path / "m", with_a_wide_output, hidden=256)
    data = write_rows(tmp_path / "d.parquet", graphs.token_rows(384, 512))
    few, many = (peak(model, tmp_path / f"o{n}", calibration=data, samples=n, validate=False) for n in (8, 384))
    # 192 MiB of activations pass, and the wide output would take 2 GiB for one row.
    assert many < few + 110 * MIB < 1024 * MIB
