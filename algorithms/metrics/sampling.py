"""A weight's error, measured on a sample of its columns."""

from functools import cache

import numpy as np

from algorithms.compute.tiles import sample_of

COLUMNS = 128
TUNING_TOKENS = 512
PROBES = 4
TINY = float(np.finfo(np.float32).tiny)


def sampled_columns(n: int) -> slice:
    return sample_of(n, COLUMNS)


@cache
def probes(k: int) -> np.ndarray:
    """Inputs of plus and minus one. Stored results depend on them, so they come from NumPy's frozen generator."""
    return np.random.RandomState(0).choice(np.array([-1, 1], np.float32), (PROBES, k))


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The squared error over the squared size."""
    miss, size = (float(np.square(values, dtype=np.float64).sum()) for values in (actual - expected, expected))
    return miss / max(size, TINY)
