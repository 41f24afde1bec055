"""Solve the weights that meet quantized activations: one scale for each output channel, or for the whole."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from algorithms.compute.device import Device
from algorithms.grids.balancing import Moments
from algorithms.methods import smoothquant
from algorithms.methods.smoothquant import Channels
from algorithms.metrics.sampling import sampled_columns
from shards import solving
from shards.activations.config import Scheme
from shards.solving import Matrices, Results
from shards.spec import Shard, Site, SolveLog, Weight, result_key
from shards.tensors import Reader

# The most that quantizing a site's activation may add to a typical token's output, as a relative squared error.
LARGEST_ERROR = 0.005


def solve(
    shard: Shard,
    seen: Mapping[str, Channels],
    tuning: Matrices,
    reader: Reader,
    device: Device,
    solve_log: SolveLog,
    averages: Mapping[str, Moments],
) -> Results:
    """Yield each solved tensor with its key. A site that is not in `seen` keeps a float activation."""
    assert shard.scheme is not None
    threads = device.threads
    column_gains: dict[str | None, np.ndarray] = {}
    for site in reversed(shard.sites):  # as in `solving.solve`, a producer comes after its consumer
        matrices, grid = solving.read_matrices(site, reader), site.weights[0].linear
        assert grid is not None
        gains, moments = np.ones(site.k, np.float32), None
        if site.activation in seen:
            gains = _smooth(site, seen[site.activation], matrices, tuning[site.activation], shard.scheme, solve_log)
            moments = seen[site.activation].moments.over(gains)
        else:
            solve_log.weight_only |= {name: solve_log.rounded.pop(name) for name in matrices}
        column_gains[site.producer] = gains
        if site.weights[0].name in solve_log.weight_only:
            grid = replace(grid, paired=False)
        for weight in site.weights:
            W = matrices.pop(weight.name) * gains[:, None]
            if weight.name in column_gains:
                W /= column_gains[weight.name]
            yield from _tensors(weight, grid.quantize(W, moments, threads))
        yield from solving.vector_tensors(site, gains, reader)
    for weight in shard.plain:
        if weight.linear:
            W = solving.read_matrix(weight, reader)
            yield from _tensors(weight, weight.linear.quantize(W, averages.get(weight.ends[0]), threads))
    yield from solving.plain_tensors(shard, reader, threads, solve_log)


def _smooth(
    site: Site, seen: Channels, matrices: Matrices, X: np.ndarray, scheme: Scheme, solve_log: SolveLog
) -> np.ndarray:
    """The site's gains. `solve_log` gets its range or, if the tuning tokens `X` show that none will do, the reason."""
    grid, weights = site.weights[0].linear, list(matrices.values())
    assert grid is not None
    strength, gains = smoothquant.smooth(seen, weights, scheme.grid, grid, scheme.strength)
    gains = solving.as_stored(gains, site)
    span = seen.range_after(gains)
    rounded = scheme.grid.rounded(X / gains, *scheme.grid.fit(*span)) * gains
    for name, W in matrices.items():
        sample = W[:, sampled_columns(W.shape[1])]
        solve_log.activation_errors[name] = smoothquant.token_error(rounded @ sample, X @ sample)
    error = max(solve_log.activation_errors[name] for name in matrices)
    if error <= LARGEST_ERROR:
        solve_log.ranges[site.activation] = list(span)
    else:
        reason = f"quantizing its activation would add a squared error of {error:.1%}, so only its weight is quantized"
        solve_log.weight_only |= dict.fromkeys(matrices, reason)
        strength, gains = smoothquant.smooth(seen, weights, None, grid, scheme.strength)
        gains = solving.as_stored(gains, site)
    solve_log.strengths |= dict.fromkeys(matrices, strength)
    return gains


def _tensors(weight: Weight, parts: Matrices) -> Results:
    for part, array in parts.items():
        yield result_key(part, weight.label), array.T if weight.by_rows else array
