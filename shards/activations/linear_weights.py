"""Solve the weights that meet quantized activations: one scale for each output channel, or for the whole."""

from dataclasses import replace

import numpy as np

from algorithms.methods import smoothquant
from algorithms.methods.smoothquant import Channels
from algorithms.metrics.sampling import sampled_columns
from shards import solving
from shards.activations.config import ActivationConfig
from shards.observers import Observers
from shards.solving import ColumnGains, Matrices, Results, SiteResults
from shards.spec import Shard, Site, SolveLog, Weight, result_key
from shards.tensors import Reader

# The most that quantizing a site's activation may add to a typical token's output, as a relative squared error.
LARGEST_ERROR = 0.005


def solve(
    shard: Shard, config: ActivationConfig, observers: Observers, reader: Reader, threads: int, solve_log: SolveLog
) -> Results:
    """Yield each solved tensor with its key. A site that saw too little keeps a float activation."""

    def solve_site(site: Site, matrices: Matrices, column_gains: ColumnGains) -> SiteResults:
        seen, grid = observers.sites[site.activation], site.weights[0].linear
        assert grid is not None
        if solving.accepts(site, seen, observers.tokens, solve_log):
            gains = _smooth(site, seen, matrices, observers.tuning[site.activation], config, solve_log)
            moments = seen.moments.over(gains)
        else:
            gains, moments = np.ones(site.k, np.float32), None
            solve_log.weight_only |= {name: solve_log.rounded.pop(name) for name in matrices}
        if site.weights[0].name in solve_log.weight_only:
            grid = replace(grid, paired=False)
        for weight in site.weights:
            W = matrices[weight.name] * gains[:, None]
            if weight.name in column_gains:
                W /= column_gains[weight.name]
            yield from _tensors(weight, grid.quantize(W, moments, threads))
        return gains

    solve_log.ranges |= config.ranges_of(observers.histograms)
    yield from solving.shard_tensors(shard, solve_site, reader, threads, solve_log)
    for weight in shard.plain:
        if weight.linear:
            W = solving.read_matrix(weight, reader)
            yield from _tensors(weight, weight.linear.quantize(W, observers.moments.get(weight.ends[0]), threads))


def _smooth(
    site: Site, seen: Channels, matrices: Matrices, X: np.ndarray, config: ActivationConfig, solve_log: SolveLog
) -> np.ndarray:
    """The site's gains. `solve_log` gets its range or, if the tuning tokens `X` show that none will do, the reason."""
    grid, weights = site.weights[0].linear, list(matrices.values())
    assert grid is not None
    strength, gains = smoothquant.smooth(seen, weights, config.grid, grid, config.strength)
    gains = solving.as_stored(gains, site)
    span = seen.range_after(gains)
    rounded = config.grid.rounded(X / gains, *config.grid.fit(*span)) * gains
    for name, W in matrices.items():
        sample = W[:, sampled_columns(W.shape[1])]
        solve_log.activation_errors[name] = smoothquant.token_error(rounded @ sample, X @ sample)
    error = max(solve_log.activation_errors[name] for name in matrices)
    if error <= LARGEST_ERROR:
        solve_log.ranges[site.activation] = list(span)
    else:
        reason = f"quantizing its activation would add a squared error of {error:.1%}, so only its weight is quantized"
        solve_log.weight_only |= dict.fromkeys(matrices, reason)
        strength, gains = smoothquant.smooth(seen, weights, None, grid, config.strength)
        gains = solving.as_stored(gains, site)
    solve_log.strengths |= dict.fromkeys(matrices, strength)
    return gains


def _tensors(weight: Weight, parts: Matrices) -> Results:
    for part, array in parts.items():
        yield result_key(part, weight.label), array.T if weight.by_rows else array
