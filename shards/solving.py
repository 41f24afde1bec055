"""From a shard's weights and statistics to its packed tensors."""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from algorithms.compute.device import Device
from algorithms.compute.tiles import for_each, tiles
from algorithms.grids.grid import Grid, Quantized
from algorithms.methods import registry, rtn
from algorithms.methods.smoothquant import Channels
from algorithms.metrics.sampling import probes, relative_error, sampled_columns
from algorithms.statistics.hessian import Hessian
from algorithms.statistics.outliers import shrink_factors
from shards.errors import InputError
from shards.experts.pooling import top_up
from shards.observers import Observers
from shards.packing import packer_for
from shards.spec import FLOAT_RESPONSE, Shard, Site, SolveLog, Weight, result_key
from shards.tensors import Reader

Results = Iterator[tuple[str, np.ndarray]]
Matrices = Mapping[str, np.ndarray]  # by the weight's name
ColumnGains = dict[str | None, np.ndarray]  # what a weight's columns are divided by, for the site that it feeds
SiteResults = Generator[tuple[str, np.ndarray], None, np.ndarray]  # yields a site's tensors, and returns its gains
SolveSite = Callable[[Site, Matrices, ColumnGains], SiteResults]
Rounding = Callable[[np.ndarray, Grid], Quantized]
BAND_ITEMS = 2**21
FEWEST_ROUTED_TOKENS = 32
# A tied table's lookups want every channel equally exact. This is their say, as a multiple of the head's mean energy.
LOOKUP_SHARE = 1.0


@dataclass
class Solved:
    """A site's weights times its `gains`, at each of their widths."""

    gains: np.ndarray
    weights: dict[str, Quantized]  # by label


class SiteSolver:
    def __init__(
        self, site: Site, hessian: Hessian, matrices: Matrices, method: str, device: Device, **options: bool
    ) -> None:
        algorithm, grid = registry.load(method), site.weights[0].typical.grid
        self.gains = np.ones(site.k, np.float32)
        if site.is_table:
            hessian.add_to_diagonal(float(LOOKUP_SHARE * hessian.energy.mean()))
        else:
            self.gains = as_stored(algorithm.gains(hessian, list(matrices.values()), grid), site)
        sizes = {weight.grid.block_size for weight in site.weights}
        self._solvers = {size: algorithm.Solver(hessian, self.gains, size, device, **options) for size in sizes}

    def quantize(self, weight: Weight, W: np.ndarray, *cross_term: np.ndarray) -> Quantized:
        return self._solvers[weight.grid.block_size].quantize(W, weight.grid, *cross_term)


def as_stored(gains: np.ndarray, site: Site) -> np.ndarray:
    """The graph stores the inverse in the model's own type, so the gain is the inverse of that."""
    return 1 / (1 / gains).astype(site.weights[0].grid.scale_type).astype(np.float32)


def solve(shard: Shard, observers: Observers, reader: Reader, device: Device, solve_log: SolveLog) -> Results:
    """Yield each solved tensor with its key. `observers` give up their Hessians as they are used, to free memory."""

    def solve_site(site: Site, matrices: Matrices, column_gains: ColumnGains) -> SiteResults:
        solver = None
        if accepts(site, observers.sites[site.activation], observers.tokens, solve_log):
            solver = SiteSolver(site, observers.sites[site.activation], matrices, shard.method, device)
        solve_log.tokens |= dict.fromkeys(matrices, own_tokens[site.activation])
        del observers.sites[site.activation]
        matrices = {name: W / column_gains[name] if name in column_gains else W for name, W in matrices.items()}
        if solver:
            weights = {each.label: solver.quantize(each, matrices[each.name]) for each in site.variants}
            solved = Solved(solver.gains, weights)
            del solver
            solved = guarded(site, solved, matrices, observers.tuning[site.activation], {}, solve_log)
        else:
            solved = rounded(site, matrices)
        return site_tensors(site, solved, matrices, solve_log)

    own_tokens = {name: hessian.tokens for name, hessian in observers.sites.items()}
    top_up(shard.sites, observers.sites, observers.tokens)
    return shard_tensors(shard, solve_site, reader, device.threads, solve_log)


def shard_tensors(shard: Shard, solve_site: SolveSite, reader: Reader, threads: int, solve_log: SolveLog) -> Results:
    """Solve each site, fold its gains into whatever makes its activation, and then round the weights of no site."""
    column_gains: ColumnGains = {}
    # Last site first, so that a producer's scales are chosen with its consumer's gains already known.
    for site in reversed(shard.sites):
        gains = yield from solve_site(site, read_matrices(site, reader), column_gains)
        column_gains[site.producer] = gains
        vectors = [np.ones(site.k, site.weights[0].float_type)] if site.needs_mul else map(reader.array, site.vectors)
        for index, vector in enumerate(vectors):
            yield result_key(f"vector{index}", site.activation), (vector / gains).astype(vector.dtype)
        yield result_key("gains", site.activation), gains
    rounding = registry.load(registry.rounding_of(shard.method))
    for weight in shard.plain:
        if not weight.linear:
            yield from _round(weight, rounding.quantize, reader, threads, solve_log)


def accepts(site: Site, hessian: Hessian | Channels, all_tokens: int, solve_log: SolveLog) -> bool:
    """Whether a site saw enough to be solved. `solve_log` gets its tokens and, if not, the reason."""
    names = [weight.name for weight in site.weights]
    solve_log.tokens |= dict.fromkeys(names, hessian.tokens)
    if hessian.tokens < min(FEWEST_ROUTED_TOKENS, all_tokens):
        solve_log.rounded |= dict.fromkeys(names, f"only {hessian.tokens} tokens were routed to it")
    elif not hessian.energy.any():
        solve_log.rounded |= dict.fromkeys(names, "its input was always zero")
    return names[0] not in solve_log.rounded


def rounded(site: Site, matrices: Matrices) -> Solved:
    weights = {each.label: rtn.quantize(matrices[each.name], each.grid) for each in site.variants}
    return Solved(np.ones(site.k, np.float32), weights)


def guarded(
    site: Site, solved: Solved, matrices: Matrices, X: np.ndarray, drifts: Matrices, solve_log: SolveLog
) -> Solved:
    """`solved`, or plain rounding if that is closer on the tuning tokens `X`.

    A weight's `drifts`, in its sampled columns, is how far the float model's output is from `X W`.
    """
    if not len(X):
        return solved
    # Unshrunk, one outlier token would be nearly all of both errors, and hide what happens to the others.
    factors = shrink_factors(X)[:, None]
    X = X * factors
    errors = {}
    for each in site.variants:
        columns = sampled_columns(each.n)
        W = matrices[each.name][:, columns]
        tried = solved.weights[each.label][columns].values(site.k) / solved.gains[:, None]
        expected = X @ W + factors * drifts.get(each.name, 0)
        ours, plain = (relative_error(X @ Q, expected) for Q in (tried, rtn.quantize(W, each.grid).values(site.k)))
        errors[each.label] = ours, plain
    # All widths share the site's gains, so one decides for all.
    ours, plain = np.sum([errors[weight.typical.label] for weight in site.weights], axis=0)
    is_better = ours <= plain
    for label, (ours, plain) in errors.items():
        solve_log.errors[label], solve_log.rounding_errors[label] = ours if is_better else plain, plain
    if is_better:
        return solved
    solve_log.rounded |= dict.fromkeys(matrices, "plain rounding was closer on the tuning tokens")
    return rounded(site, matrices)


def site_tensors(site: Site, solved: Solved, matrices: Matrices, solve_log: SolveLog) -> SiteResults:
    gains = solved.gains
    for each in site.variants:
        packer, quantized, columns = packer_for(each), solved.weights[each.label], sampled_columns(each.n)
        packer.put(quantized)
        W, Q = matrices[each.name][:, columns], quantized[columns].values(site.k)
        # The probes enter before any new Mul, and after a folded one.
        W, Q = (W, Q / gains[:, None]) if site.needs_mul else (W * gains[:, None], Q)
        yield from _weight_tensors(each, packer.parts(), W, Q, solve_log)
    return gains


def _round(weight: Weight, quantize: Rounding, reader: Reader, threads: int, solve_log: SolveLog) -> Results:
    """Round a band of stored rows at a time, so that even a token table is never in memory whole."""
    packers, block_size = [(each, packer_for(each)) for each in weight.variants], weight.grid.block_size
    step = sampled_columns(weight.n).step
    sample = np.empty((weight.k, -(-weight.n // step)), np.float32)

    def round_band(rows: slice) -> None:
        band = check_finite(weight, reader.rows(weight.tensor, rows).astype(np.float32, copy=False))
        if weight.transposed:
            sample[:, -(-rows.start // step) : -(-rows.stop // step)] = band[-rows.start % step :: step].T
        else:
            sample[rows] = band[:, ::step]
        for each, packer in packers:
            if weight.transposed:
                packer.put(quantize(band.T, each.grid), first_column=rows.start)
            else:
                packer.put(quantize(band, each.grid), first_block=rows.start // block_size)

    stored_rows, width = weight.tensor.shape
    whole_bytes = block_size * 4  # rows whose zero points fill bytes at any width
    band_rows = max(1, BAND_ITEMS // width // whole_bytes) * whole_bytes
    for_each(round_band, tiles(stored_rows, band_rows), threads + reader.reads_ahead)
    for each, packer in packers:
        yield from _weight_tensors(
            each, packer.parts(), sample, quantize(sample, each.grid).values(weight.k), solve_log
        )


def _weight_tensors(weight: Weight, parts: Matrices, W: np.ndarray, Q: np.ndarray, solve_log: SolveLog) -> Results:
    """The stored parts, and what the gate is to find when it probes the sampled columns, `W`, which became `Q`."""
    inputs = probes(weight.k)
    response = inputs @ W
    solve_log.predicted[weight.label] = relative_error(inputs @ Q, response)
    return ((result_key(part, weight.label), array) for part, array in {**parts, FLOAT_RESPONSE: response}.items())


def read_matrices(site: Site, reader: Reader) -> dict[str, np.ndarray]:
    return {weight.name: read_matrix(weight, reader) for weight in site.weights}


def read_matrix(weight: Weight, reader: Reader) -> np.ndarray:
    array = reader.array(weight.tensor).astype(np.float32, copy=False)
    return check_finite(weight, array.T if weight.transposed else array)


def check_finite(weight: Weight, values: np.ndarray) -> np.ndarray:
    if not np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
        raise InputError(f"The weight {weight.name!r} holds NaN or infinite values. Export the model again.")
    return values
