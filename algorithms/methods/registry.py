"""The quantization methods. One for weights alone is the module of its name here, which only workers import.

A method that needs no data has `quantize(W, grid)`. A calibrated one has `gains(hessian, weights, grid)`, which
equalizes a site's channels, and `Solver(hessian, gains, block_size, device)`, whose `quantize(W, grid)` rounds one.

Those that quantize activations too share `algorithms.grids.linear`, and differ in the statistics that they take.
"""

from dataclasses import dataclass
from importlib import import_module
from typing import Any


@dataclass(frozen=True)
class Method:
    calibrated: bool
    recipe: int = 1  # raise it with any change to the method's maths, so that no stored shard is reused
    activations: bool = False


METHODS = {
    "gptq": Method(calibrated=True, recipe=3),
    "awq": Method(calibrated=True, recipe=2),
    "rtn": Method(calibrated=False),
    "kquant": Method(calibrated=False),
    "hqq": Method(calibrated=False),
    "smoothquant": Method(calibrated=True, activations=True),
    "static": Method(calibrated=True, activations=True),
    "dynamic": Method(calibrated=False, activations=True),
}


def rounding_of(name: str) -> str:
    """The method that rounds those weights of a job for which there is no data."""
    return "rtn" if METHODS[name].calibrated or METHODS[name].activations else name


def load(name: str) -> Any:
    return import_module(f"algorithms.methods.{name}")
