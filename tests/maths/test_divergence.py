import numpy as np
import pytest

from algorithms.metrics.divergence import Divergence, compare


def test_the_standard_error_is_the_spread_of_the_mean_when_rows_differ():
    random = np.random.default_rng(0)
    draws = [
        Divergence(tuple(random.exponential(random.uniform(0.2, 2), random.integers(100, 500)) for _ in range(16)))
        for _ in range(400)
    ]
    spread = np.std([draw.mean_kl for draw in draws])
    assert np.mean([draw.kl_standard_error for draw in draws]) == pytest.approx(spread, rel=0.12)
    as_if_independent = np.concatenate(draws[0].rows).std() / draws[0].tokens ** 0.5
    assert as_if_independent < spread / 3


@pytest.mark.parametrize("threads", [1, 3])
def test_parts_add_up_to_the_figures_of_the_whole(threads):
    random = np.random.default_rng(1)
    before = 3 * random.standard_normal((200, 5000), np.float32)
    after, following = before + 0.3 * random.standard_normal(before.shape, np.float32), random.integers(0, 5000, 200)
    p, q = (x - np.logaddexp.reduce(np.float64(x), axis=1, keepdims=True) for x in (before, after))
    kl = (np.exp(p) * (p - q)).sum(axis=1)
    parts = (compare(before[part], after[part], following[part], threads) for part in (slice(70), slice(70, 200)))
    total = sum(parts, Divergence()).as_one_row()
    assert (total.mean_kl, total.kl_p99) == pytest.approx((kl.mean(), np.quantile(kl, 0.99)), rel=1e-4)
    assert total.kl_standard_error == pytest.approx(kl.reshape(8, -1).mean(axis=1).std(ddof=1) / 8**0.5, rel=1e-3)
    assert total.perplexity == pytest.approx(np.exp(-q[np.arange(200), following].mean()), rel=1e-5)


def test_a_token_ruled_out_is_no_fault_and_a_nan_is():
    masked, following = np.array([[0, 0, -np.inf]], np.float32), np.array([0])
    assert compare(masked, masked, following).mean_kl == 0
    assert compare(masked, np.zeros((1, 3)), following).mean_kl == pytest.approx(np.log(1.5))
    assert compare(np.zeros((1, 3)), masked, following).mean_kl == np.inf
    assert np.isnan(compare(masked, np.array([[0, 0, np.nan]]), following).mean_kl)
