"""Range statistics, and the grids of the integer kernels."""

import numpy as np
import pytest

from algorithms.grids.balancing import Moments
from algorithms.grids.linear import TYPES, Linear
from algorithms.methods import smoothquant
from algorithms.statistics.histogram import Histogram
from algorithms.statistics.ranges import choose_range

BYTES = Linear(TYPES["uint8"], symmetric=False)


def histogram_of(*batches):
    histogram = Histogram()
    for batch in batches:
        histogram.add(batch)
    return histogram


def drawn(seed, count=50_000):
    """Heavy tails at any magnitude; a Relu's output for odd seeds."""
    rng = np.random.default_rng(seed)
    values = (rng.standard_t(4, count) + rng.normal()) * 10 ** rng.uniform(-8, 8)
    return (np.maximum(values, 0) if seed % 2 else values).astype(np.float32)


def squared_error(values, span, grid=BYTES):
    return np.square(grid.rounded(values, *grid.fit(*span)) - values, dtype=np.float64).sum()


@pytest.mark.parametrize("seed", range(6))
def test_any_order_and_division_of_batches_gives_one_histogram(seed):
    values, rng = drawn(seed), np.random.default_rng(seed)
    batches = np.split(rng.permutation(values), np.sort(rng.integers(0, len(values), 6)))
    whole, merged = histogram_of(values), histogram_of(*batches[:3])
    merged.merge(histogram_of(*batches[3:]).bands())
    assert np.array_equal(merged.counts, whole.counts)
    assert merged.counts.sum() == len(values)
    assert choose_range(merged, "minmax", 255, False, 0) == (min(values.min(), 0), values.max())


@pytest.mark.parametrize("seed", range(6))
def test_a_percentile_is_within_a_bin_of_the_true_one(seed):
    values = drawn(seed)
    span = choose_range(histogram_of(values), "percentile", 255, False, 99)
    assert span == pytest.approx(np.percentile(values, [0.5, 99.5]), rel=0.02)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_least_squares_range_is_as_good_as_a_search_on_the_values(seed, symmetric):
    values, grid = drawn(seed), Linear(TYPES["int8"], symmetric)
    shrinks = np.linspace(0.3, 1, 8)
    best = min(squared_error(values, (a * values.min(), b * values.max()), grid) for a in shrinks for b in shrinks)
    assert squared_error(values, choose_range(histogram_of(values), "mse", 255, symmetric, 0), grid) < 1.05 * best


def test_entropy_drops_a_lone_outlier_and_keeps_a_flat_distribution_whole():
    rng = np.random.default_rng(0)
    low, high = choose_range(histogram_of(rng.normal(size=200_000), np.array([100.0])), "entropy", 255, False, 0)
    assert low < -3 and 3 < high < 20
    assert choose_range(histogram_of(rng.uniform(0, 1, 200_000)), "entropy", 255, False, 0)[1] > 0.95


@pytest.mark.parametrize("rule", ["minmax", "percentile", "entropy", "mse"])
@pytest.mark.parametrize("value", [0, -2.5, 1e-42, 3e38])
def test_a_constant_tensor_gets_a_grid_that_holds_it(rule, value):
    values = np.full(100, value, np.float32)
    scale, zero = BYTES.fit(*choose_range(histogram_of(values), rule, 255, False, 99.9))
    assert 0 < scale < np.inf
    assert BYTES.rounded(values, scale, zero) == pytest.approx(values, rel=0.02, abs=1e-30)


@pytest.mark.parametrize("seed", range(10))
def test_neighbouring_safe_codes_never_overflow_16_bits(seed):
    rng = np.random.default_rng(seed)
    channels, taps, n = rng.integers(1, 40), rng.choice([1, 9]), rng.integers(1, 20)
    W = (rng.standard_t(3, (channels, taps, n)) + rng.normal()).astype(np.float32)
    moments = Moments()
    moments.add(rng.normal(3, 1, (50, channels)))
    parts = Linear(TYPES["int8"], True, bool(seed % 2), True, taps).quantize(W.reshape(-1, n), moments)
    codes = parts["codes"].reshape(W.shape).astype(int)
    assert (np.abs(codes * parts["scales"] - W) <= 1.001 * parts["scales"]).all()
    in_kernel_order = codes.swapaxes(0, 1).reshape(-1, n)
    assert 255 * np.abs(in_kernel_order[1:] + in_kernel_order[:-1]).max(initial=0) < 2**15


@pytest.mark.parametrize("seed", range(3))
def test_the_chosen_strength_is_about_the_best(seed):
    rng, grid = np.random.default_rng(seed), Linear(TYPES["int8"], True, True)
    X = (rng.normal(size=(8192, 48)) * np.exp(rng.normal(size=48))).astype(np.float32)
    W = (rng.normal(size=(48, 64)) * np.exp(rng.normal(0, seed / 2, (48, 1)))).astype(np.float32)
    seen = smoothquant.Channels(48)
    for batch in np.split(X, 4):
        seen.add(batch)

    def error(strength):
        gains = smoothquant.smooth(seen, [W], BYTES, grid, strength)[1]
        Q = grid.rounded(W * gains[:, None], *grid.fit_columns(W * gains[:, None]))
        return np.square(BYTES.rounded(X / gains, *BYTES.fit(*seen.range_after(gains))) @ Q - X @ W).sum()

    assert error(None) < 1.1 * smoothquant.TOLERANCE * min(map(error, (0, 0.25, 0.5, 0.75, 1)))


@pytest.mark.parametrize("groups", [1, 4])
def test_balanced_rounding_leaves_less_error_where_inputs_are_not_centred(groups):
    rng, grid, moments = np.random.default_rng(0), Linear(TYPES["int8"], True, True, True, taps=3), Moments()
    X = rng.normal(size=(500, 64, 3)) + rng.normal(size=(500, 64, 1)) + rng.uniform(0, 4, (64, 1))
    W = rng.normal(size=(192 // groups, 32)).astype(np.float32)
    moments.add(X, channels_first=True)

    def error(parts):
        misses = (parts["codes"] * parts["scales"] - W).reshape(len(W), groups, -1)
        return np.square(np.einsum("tgk,kgn->tgn", X.reshape(500, groups, -1), misses)).sum()

    assert error(grid.quantize(W, moments)) < 0.5 * error(grid.quantize(W))
