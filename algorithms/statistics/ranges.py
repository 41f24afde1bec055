"""Choose the range that a tensor is quantized to, from its histogram. Every range holds zero."""

import numpy as np

from algorithms.statistics.histogram import Histogram

Range = tuple[float, float]
SHRINKS = np.geomspace(1, 1 / 64, 97)  # of the full range, widest first
SUBDIVISIONS = 8  # of a step, in which entropy looks for the detail that rounding loses


def choose_range(histogram: Histogram, rule: str, steps: int, symmetric: bool, percentile: float) -> Range:
    """`steps` is how many the grid has between its ends."""
    if rule == "minmax" or not len(histogram.bins()[2]):
        return histogram.low, histogram.high
    if rule == "percentile":
        return _percentile(histogram, percentile)
    return (_least_divergence if rule == "entropy" else _least_squares)(histogram, steps, symmetric)


def _percentile(histogram: Histogram, percentile: float) -> Range:
    """Each end leaves out its half of the values that are not to be kept."""
    lower, upper, counts = histogram.bins()
    tail = histogram.counts.sum() * (100 - percentile) / 200
    first, last = (
        min(int(np.searchsorted(side.cumsum(), tail, "right")), len(counts) - 1) for side in (counts, counts[::-1])
    )
    return min(float(lower[first]), 0), max(float(upper[-1 - last]), 0)


def _least_squares(histogram: Histogram, steps: int, symmetric: bool) -> Range:
    """The two ends whose clipping and rounding, together, leave the least squared error."""
    lower, upper, counts = histogram.bins()
    values, lows, highs = (lower + upper) / 2, histogram.low * SHRINKS[:, None], histogram.high * SHRINKS[:, None]
    below, above = ((np.maximum(excess, 0) ** 2 * counts).sum(axis=1) for excess in (lows - values, values - highs))
    noise = (_width(lows, highs.T, symmetric) / steps) ** 2 / 12
    # A value far below one step loses only itself.
    order = np.argsort(values**2, kind="stable")
    squares, counts = values[order] ** 2, counts[order]
    small = np.searchsorted(squares, noise)
    rounding = _sums(squares * counts)[small] + noise * (counts.sum() - _sums(counts)[small])
    low, high = np.unravel_index((below[:, None] + above + rounding).argmin(), noise.shape)
    return lows[low].item(), highs[high].item()


def _least_divergence(histogram: Histogram, steps: int, symmetric: bool) -> Range:
    """The threshold at which the quantized distribution is nearest the clipped one (Migacz, 2017)."""
    lower, upper, counts = histogram.bins()
    edges, reached = np.stack([lower, upper], axis=1).ravel(), np.repeat(_sums(counts), 2)[1:-1]

    def divergence(ends: Range) -> float:
        start = -_width(*ends, True) / 2 if symmetric else ends[0]
        grid = start + np.linspace(0, _width(*ends, symmetric), steps * SUBDIVISIONS + 1)
        cumulative = np.interp(grid, edges, reached)
        kept = np.diff(cumulative)
        clipped = np.diff([0, *cumulative[1:-1], reached[-1]]).reshape(steps, -1)
        used = clipped > 0
        flattened = kept.reshape(steps, -1).sum(axis=1, keepdims=True) / np.maximum(used.sum(axis=1, keepdims=True), 1)
        p, q = clipped[used] / reached[-1], np.broadcast_to(flattened, used.shape)[used] / reached[-1]
        return float((p * np.log(p / np.maximum(q, 1e-3 / reached[-1]))).sum())

    thresholds = max(-histogram.low, histogram.high) * SHRINKS
    return min(((max(histogram.low, -t), min(histogram.high, t)) for t in map(float, thresholds)), key=divergence)


def _width(low: np.ndarray | float, high: np.ndarray | float, symmetric: bool) -> np.ndarray:
    return 2 * np.maximum(-low, high) if symmetric else np.subtract(high, low)


def _sums(values: np.ndarray) -> np.ndarray:
    """Of the first 0, 1, 2... values."""
    return np.concatenate([[0], values.cumsum()])
