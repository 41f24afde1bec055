"""The quantization methods. Each is the module of its name in this package, which is imported only by workers.

A method that needs no data has `quantize(W, grid)`. A calibrated one has `gains(gram, weights, grid, device)`, which
equalizes a site's channels, and `Solver(gram, gains, block_size, device)`, whose `quantize(W, grid)` rounds a weight.
"""

from dataclasses import dataclass
from importlib import import_module
from typing import Any


@dataclass(frozen=True)
class Method:
    calibrated: bool
    recipe: int = 1  # raise it with any change to the method's codes, so that no stored shard is reused


METHODS = {
    "gptq": Method(calibrated=True, recipe=2),
    "awq": Method(calibrated=True),
    "rtn": Method(calibrated=False),
    "kquant": Method(calibrated=False),
    "hqq": Method(calibrated=False),
}


def load(name: str) -> Any:
    return import_module(f"algorithms.{name}")
