"""Solve each expert of an MoE node on its own tokens. Only the tokens are kept: a layer's Hessians would not fit."""

from dataclasses import dataclass, replace

import numpy as np

from algorithms.compute.device import Device
from algorithms.compute.tiles import sample_of
from algorithms.grids.grid import Quantized
from algorithms.methods import registry, rtn
from algorithms.metrics.sampling import TINY
from algorithms.statistics.hessian import Hessian
from algorithms.statistics.outliers import shrink_factors
from shards.experts.mixture import Expert, Mixture
from shards.experts.pooling import BORROWED_SHARE
from shards.observers import Observers, Routed
from shards.packing import ColumnPacker
from shards.readahead import ahead
from shards.solving import Results, as_stored, check_finite
from shards.spec import ExpertSite, SolveLog, result_key
from shards.tensors import Reader

POOLED_TOKENS, POOLED_EXPERTS = 4096, 4  # that the layer's gains are chosen on
FEWEST_TUNING_TOKENS, MOST_TUNING_TOKENS = 32, 128
type Pair = tuple[Quantized, Quantized]  # an up and a down projection


@dataclass(frozen=True)
class SolvedExpert:
    up: Quantized
    down: Quantized
    # Of its output on the tuning tokens: the squared error, that of plain rounding, and the squared size.
    sums: np.ndarray
    is_rounded: bool


def solve_experts(
    site: ExpertSite, observers: Observers, method: str, reader: Reader, device: Device, solve_log: SolveLog
) -> Results:
    mixture, (up, down) = site.mixture, site.weights
    routed, tuning = observers.routed.pop(site.activation), observers.routed_tuning[site.activation]
    solver = ExpertSolver(site, routed, tuning, method, reader, device)
    packers = [
        (ColumnPacker(first), ColumnPacker(second)) for first, second in zip(up.variants, down.variants, strict=True)
    ]
    sums, rounded = np.zeros((len(packers), 3)), 0
    for number, widths in enumerate(ahead(solver.solve, range(mixture.count), solver.at_once)):
        for (up_packer, down_packer), solved in zip(packers, widths, strict=True):
            up_packer.put(solved.up, first_column=number * mixture.up.shape[1])
            down_packer.put(solved.down, first_column=number * mixture.width)
        sums += [solved.sums for solved in widths]
        rounded += any(solved.is_rounded for solved in widths)

    counts = np.count_nonzero(solver.shares, axis=0).tolist()
    for side, weight in enumerate(site.weights):
        solve_log.tokens[weight.name], solve_log.expert_tokens[weight.name] = len(solver.X), counts
        if rounded:
            solve_log.rounded[weight.name] = f"plain rounding was closer for {rounded} of its {mixture.count} experts"
        for each, pair, (error, rounding_error, size) in zip(weight.variants, packers, sums.tolist(), strict=True):
            solve_log.errors[each.label] = solve_log.predicted[each.label] = error / max(size, TINY)
            solve_log.rounding_errors[each.label] = rounding_error / max(size, TINY)
            yield from ((result_key(part, each.label), array) for part, array in pair[side].parts().items())
    yield result_key("vector0", site.activation), (1 / solver.gains).astype(up.float_type)
    yield result_key("gains", site.activation), solver.gains


class ExpertSolver:
    """The experts share their input, and so its gains. Each has its own for the input of its down projection."""

    def __init__(
        self, site: ExpertSite, routed: Routed, tuning: Routed, method: str, reader: Reader, device: Device
    ) -> None:
        self._site, self._mixture, self._reader = site, site.mixture, reader
        self._algorithm, self._grid = registry.load(method), site.weights[0].typical.grid
        # An expert is too small to share among threads, so they take one each.
        is_cpu = device.name == "cpu"
        self._device = Device(1, device.byte_product) if is_cpu else device
        self.at_once = device.threads if is_cpu else 1
        self.X, self._logits = routed.joined()
        self.shares = self._mixture.shares(self._logits)
        self._tuning, self._tuning_logits = tuning.joined()
        self._tuning = self._tuning * shrink_factors(self._tuning)[:, None]

        pooled = self._hessian(self.X[sample_of(len(self.X), POOLED_TOKENS)])
        some = range(self._mixture.count)[sample_of(self._mixture.count, POOLED_EXPERTS)]
        self.gains = as_stored(self._gains(pooled, [self._expert(number).up for number in some]), site)

    def solve(self, number: int) -> list[SolvedExpert]:
        """At each of its widths."""
        mixture, expert = self._mixture, self._expert(number)
        X, shares = self._tokens_of(number)
        hessians = self._hessian(X * shares), self._hessian(mixture.hidden(X, expert) * shares)
        up, down_gains = expert.up, np.ones(len(expert.down), np.float32)
        # These gains are folded into the columns that the gate multiplies, which must reach it unchanged.
        if not mixture.beta and mixture.limit == np.inf and not np.any(expert.up_bias):
            down_gains = self._gains(hessians[1], [expert.down])
            up = up / np.stack([np.ones_like(down_gains), down_gains], axis=1).reshape(-1)
        solvers = None
        if all(hessian.energy.any() for hessian in hessians):
            solvers = [
                self._algorithm.Solver(hessian, gains, self._grid.block_size, self._device)
                for hessian, gains in zip(hessians, (self.gains, down_gains), strict=True)
            ]
        tuning = self._tuning[_nearest(self._tuning_logits, number, mixture, FEWEST_TUNING_TOKENS)[:MOST_TUNING_TOKENS]]
        widths = []
        for grid in (each.grid for each in self._site.weights[0].variants):
            plain = rtn.quantize(expert.up * self.gains[:, None], grid), rtn.quantize(expert.down, grid)
            solved = (solvers[0].quantize(up, grid), solvers[1].quantize(expert.down, grid)) if solvers else plain
            widths.append(self._guarded(expert, solved, plain, tuning))
        return widths

    def _tokens_of(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """With each one's share of the output. If it has fewer than inputs, it borrows those that it nearly got."""
        chosen = _nearest(self._logits, number, self._mixture, self._mixture.width, self.shares)
        shares = self.shares[chosen, number]
        typical = np.median(shares[shares > 0]) if shares.any() else 1
        return self.X[chosen], np.where(shares > 0, shares, np.float32(BORROWED_SHARE * typical))[:, None]

    def _guarded(self, expert: Expert, solved: Pair, plain: Pair, X: np.ndarray) -> SolvedExpert:
        expected = self._mixture.response(X, expert)

        def error(up: Quantized, down: Quantized) -> float:
            rounded = replace(expert, up=up.values(len(expert.up)), down=down.values(len(expert.down)))
            return float(np.square(self._mixture.response(X / self.gains, rounded) - expected, dtype=np.float64).sum())

        ours, rounding, size = error(*solved), error(*plain), np.square(expected, dtype=np.float64).sum()
        if ours <= rounding:
            return SolvedExpert(*solved, np.array([ours, rounding, size]), is_rounded=solved is plain)
        return SolvedExpert(*plain, np.array([rounding, rounding, size]), is_rounded=True)

    def _expert(self, number: int) -> Expert:
        expert, (up, down) = self._mixture.expert(number, self._reader), self._site.weights
        first, second = check_finite(up, expert.up), check_finite(down, expert.down)
        return replace(expert, up=np.ascontiguousarray(first), down=np.ascontiguousarray(second))

    def _hessian(self, X: np.ndarray) -> Hessian:
        hessian = Hessian(X.shape[1], self._device)
        hessian.add(self._device.xp.asarray(X))
        return hessian

    def _gains(self, hessian: Hessian, matrices: list[np.ndarray]) -> np.ndarray:
        if not hessian.energy.any():
            return np.ones(len(hessian.energy), np.float32)
        return self._algorithm.gains(hessian, matrices, self._grid)


def _nearest(
    logits: np.ndarray, number: int, mixture: Mixture, fewest: int, shares: np.ndarray | None = None
) -> np.ndarray:
    """The tokens that are routed to an expert and, to make up `fewest`, those of the others that it scores highest."""
    is_routed = (mixture.shares(logits) if shares is None else shares)[:, number] > 0
    order = np.lexsort((logits.max(axis=1) - logits[:, number], ~is_routed))
    return np.sort(order[: max(fewest, int(is_routed.sum()))])
