import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from algorithms.compute.device import Device
from algorithms.grids.grid import Grid
from algorithms.methods import gptq, rtn
from algorithms.metrics.divergence import compare
from algorithms.solver.cholesky import factor_in_place
from algorithms.statistics.hessian import Hessian
from algorithms.statistics.outer_products import add_outer
from shards.inference.sessions import byte_product
from tests.support.sites import FP32, problem


def values(quantized, k):
    blocks = (quantized.codes.astype(np.float64) - quantized.zeros[:, None]) * quantized.scales[:, None]
    return blocks.reshape(-1, blocks.shape[2])[:k]


def slow_gptq(X, W, grid):
    """The paper's algorithm in fp64, a row at a time, on the inverse's factor, with this product's recipe."""
    H, size, top = X.T @ X, grid.block_size, grid.top
    energy = np.diag(H).copy()
    blocks = sorted(np.arange(len(H)).reshape(-1, size), key=lambda block: -energy[block].max())
    order = np.concatenate([block[np.argsort(-energy[block])] for block in blocks])
    H = (H + np.diag(max(0.1, 0.5 * len(H) / len(X)) * energy + 0.2 * np.median(energy)))[np.ix_(order, order)]
    U = np.linalg.cholesky(np.linalg.inv(H)).T
    W, Q = W[order].astype(np.float64), np.zeros(W.shape)
    for j in range(len(W)):
        if j % size == 0:
            block, importance = W[j : j + size], np.diag(U)[j : j + size, None] ** -2
            low, high = np.minimum(block.min(0), 0), np.maximum(block.max(0), 0)
            widest = -np.where(high > -low, high, low) / ((top + 1) / 2) if grid.symmetric else (high - low) / top
            scales = np.linspace(1.06, 0.78, 24)[:, None, None] * widest
            zeros = np.clip(np.rint((top - (low + high) / scales) / 2), 0, top)
            zeros = np.full_like(zeros, (top + 1) / 2) if grid.symmetric else zeros
            misses = block - (np.clip(np.rint(block / scales) + zeros, 0, top) - zeros) * scales
            best = ((importance * misses**2).sum(1).argmin(0), 0, np.arange(W.shape[1]))
            scale, zero = scales[best], zeros[best]
        Q[order[j]] = (np.clip(np.rint(W[j] / scale) + zero, 0, top) - zero) * scale
        W[j + 1 :] -= np.outer(U[j, j + 1 :], (W[j] - Q[order[j]]) / U[j, j])
    return Q


@pytest.mark.parametrize(
    ("k", "block", "symmetric"), [(32, 32, False), (96, 32, True), (224, 16, False), (384, 128, False)]
)
def test_the_fast_solver_agrees_with_a_plain_one(k, block, symmetric):
    X, hessian, W = problem(k, k, 60)
    grid = Grid(4, block, symmetric, FP32)
    fast = values(gptq.Solver(hessian, np.ones(k, np.float32), block).quantize(W, grid), k)
    slow = slow_gptq(X, W, grid)
    # A near tie can go either way in fp32, and then the rest of that column differs.
    assert np.isclose(fast, slow, atol=1e-3).all(axis=0).mean() > 0.85
    assert np.linalg.norm(X @ (fast - W)) == pytest.approx(np.linalg.norm(X @ (slow - W)), rel=0.01)


@pytest.mark.parametrize("seed", range(16))
def test_gptq_beats_rounding_for_any_shape_and_grid(seed):
    random = np.random.default_rng(seed)
    k, n = int(random.integers(20, 300)), int(random.integers(8, 70))
    grid = Grid(int(random.choice([4, 8])), int(random.choice([16, 32, 128])), bool(seed % 2), FP32)
    X, hessian, W = problem(seed, k, n)
    gains = gptq.gains(hessian, [W], grid)
    solved = values(gptq.Solver(hessian, gains, grid.block_size).quantize(W, grid), k) / gains[:, None]
    assert np.linalg.norm(X @ (solved - W)) < 0.7 * np.linalg.norm(X @ (values(rtn.quantize(W, grid), k) - W))


@pytest.mark.parametrize("seed", range(6))
def test_polishing_lowers_the_error(seed):
    X, hessian, W = problem(seed, 100, 200, tokens=5000)
    grid, ones = Grid((2, 4, 8)[seed % 3], 16, bool(seed % 2), np.dtype(np.float16)), np.ones(100, np.float32)
    plain, polished = (
        gptq.Solver(hessian, ones, 16, polishes=polishes).quantize(W, grid) for polishes in (False, True)
    )
    assert np.linalg.norm(X @ (values(polished, 100) - W)) < np.linalg.norm(X @ (values(plain, 100) - W))
    assert np.array_equal(polished.scales, polished.scales.astype(np.float16))


@pytest.mark.parametrize("seed", range(16))
def test_rounding_misses_by_at_most_a_step_and_keeps_zeros(seed):
    random = np.random.default_rng(seed)
    k, n = random.integers(1, 200, 2)
    grid = Grid(int(random.choice([4, 8])), int(random.choice([16, 32, 64])), bool(seed % 2), FP32)
    W = (random.normal(random.normal(), size=(k, n)) * 10.0 ** random.integers(-8, 8)).astype(np.float32)
    W[random.random(W.shape) < 0.1] = 0
    quantized = rtn.quantize(W, grid)
    steps = np.abs(quantized.scales).repeat(grid.block_size, axis=0)[:k]
    # A symmetric grid is one code short on one side.
    assert (np.abs(values(quantized, k) - W) <= steps * (1.001 if grid.symmetric else 0.501)).all()
    assert not values(quantized, k)[W == 0].any()


def test_results_do_not_depend_on_the_thread_count():
    X, _, W = problem(0, 1400, 2100)
    results = []
    with threadpool_limits(1):
        for threads in (1, 3):
            hessian = Hessian(1400, Device(threads))
            hessian.add(X)
            results.append(
                gptq.Solver(hessian, np.ones(1400, np.float32), 32, Device(threads)).quantize(
                    W, Grid(4, 32, False, FP32)
                )
            )
    assert np.array_equal(results[0].codes, results[1].codes)
    assert np.array_equal(results[0].scales, results[1].scales)


@pytest.mark.parametrize("k", [1, 63, 257, 700])
def test_hessian_and_factor_match_numpy(k):
    X = np.random.default_rng(k).uniform(-2, 2, (1500, k)).astype(np.float32)
    hessian = Hessian(k)
    for part in np.array_split(X, 4):
        hessian.add(part)
    H = X.T.astype(np.float64) @ X
    np.testing.assert_allclose(np.tril(hessian.H), np.tril(H), atol=0.01)
    factor_in_place(hessian.H)
    np.testing.assert_allclose(np.tril(hessian.H), np.linalg.cholesky(H), atol=1e-3)


def test_damping_is_raised_when_the_factor_fails():
    H = np.full((32, 32), 1, np.float32) - 1.5 * np.eye(32, k=-1, dtype=np.float32)
    with pytest.raises(np.linalg.LinAlgError):
        np.linalg.cholesky(np.tril(H) + np.tril(H, -1).T + 0.3 * np.eye(32))
    W = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
    hessian = Hessian(32)
    hessian.H[:], hessian.energy, hessian.tokens = H, H.diagonal(), 1000
    solved = gptq.Solver(hessian, np.ones(32, np.float32), 32).quantize(W, Grid(8, 32, False, FP32))
    np.testing.assert_allclose(values(solved, 32), W, atol=0.1)


def test_divergence_of_known_distributions():
    p, q = np.log([[0.5, 0.25, 0.25], [0.1, 0.2, 0.7]]), np.log([[0.25, 0.5, 0.25], [0.1, 0.2, 0.7]])
    result = compare(p + 3, q - 40, np.array([0, 2]))
    assert (result.tokens, result.agreements) == (2, 1)
    assert result.mean_kl == pytest.approx(0.125 * np.log(2), abs=1e-5)
    assert result.log_loss - result.reference_log_loss == pytest.approx(np.log(2), abs=1e-5)


@pytest.mark.skipif(byte_product() is None, reason="this processor saturates in integer products")
@pytest.mark.parametrize("seed", range(4))
def test_sums_in_bytes_are_close_to_exact_ones_on_any_threads(seed):
    random = np.random.default_rng(seed)
    tokens, k, n = map(int, random.integers([300, 512, 512], [2600, 1200, 700]))
    X, Y = (np.float32(random.laplace(size=(tokens, width)) * np.exp(random.normal(0, 3, width))) for width in (k, n))
    huge = random.choice(tokens, 3, replace=False)
    X[huge] *= 1e4
    X[:, 3] = 0
    for right in (X, Y):
        exact, sums = X.T.astype(np.float64) @ right, [np.zeros((k, right.shape[1]), np.float32) for _ in range(3)]
        for out, device in zip(sums, [Device(), Device(1, byte_product()), Device(3, byte_product())], strict=True):
            add_outer(out, X, right, device)
        assert np.array_equal(sums[1], sums[2])
        assert not np.array_equal(sums[0], sums[1])
        sizes = np.outer(*(np.linalg.norm(np.float64(np.delete(side, huge, axis=0)), axis=0) for side in (X, right)))
        assert (np.tril(np.abs(sums[1] - exact)) <= 0.01 * sizes + 1e-4 * np.abs(exact)).all()
    X[5, 7] = np.nan
    hessian = Hessian(k, Device(1, byte_product()))
    hessian.add(X, [tokens])
    assert not hessian.finite


@pytest.mark.parametrize("seed", range(4))
def test_a_hessian_matrix_is_the_same_however_its_rows_arrive(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(2, 700, 9).tolist()
    rows = [random.normal(size=(length, 40)).astype(np.float32) for length in lengths]
    together, apart, expected = Hessian(40), Hessian(40), np.zeros((40, 40))
    together.add(np.concatenate(rows), lengths)
    for row in rows:
        apart.add(row, [len(row)])
        expected += row.T @ row + len(row) / 2 * np.outer(row[0], row[0])
    assert np.array_equal(together.H, apart.H)
    np.testing.assert_allclose(apart.H, expected, atol=0.05)


@pytest.mark.skipif(byte_product() is None, reason="this processor saturates in integer products")
def test_feedback_in_bytes_leaves_no_more_error_on_any_threads():
    X, hessian, W = problem(0, 1100, 1030, tokens=1500)
    devices, gains = [Device(), Device(1, byte_product()), Device(3, byte_product())], np.ones(1100, np.float32)
    floats, one, three = (gptq.Solver(hessian, gains, 32, d).quantize(W, Grid(4, 32, False, FP32)) for d in devices)
    assert np.array_equal(one.codes, three.codes)
    assert not np.array_equal(one.codes, floats.codes)
    in_floats, in_bytes = (np.linalg.norm(X @ (result.values(1100) - W)) for result in (floats, one))
    assert in_bytes < 1.005 * in_floats
