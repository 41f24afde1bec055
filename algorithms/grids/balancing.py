"""Round each weight up or down so that its column's errors cancel.

Activations are seldom centred, and neighbouring pixels are alike, so plain rounding shifts a layer's whole output.
This is GPTQ's feedback for a Hessian that needs only each channel's mean and variance.
"""

from collections.abc import Iterator

import numpy as np

from algorithms.compute.device import CPU

NEIGHBOUR_CORRELATION = 0.5  # assumed, between the pixels under a convolution's window
LEAST_VARIANCE = 0.01  # as a share of a channel's mean square: a steady channel may move on other data


class Moments:
    """The running sum and sum of squares of each of an activation's channels."""

    def __init__(self) -> None:
        self.count = 0
        self.sums: np.ndarray = np.zeros((2, 1))

    def add(self, values: np.ndarray, channels_first: bool = False) -> None:
        shape = (*values.shape[:2], -1) if channels_first else (-1, values.shape[-1], 1)
        if values.size:
            X = values.astype(np.float32, copy=False).reshape(shape)
            with np.errstate(over="ignore", invalid="ignore"):
                sums = np.stack([np.einsum("ncp->c", X), np.einsum("ncp,ncp->c", X, X)])
                self.merge(iter([np.array([X.size // X.shape[1]]), sums]))

    @property
    def usable(self) -> bool:
        return self.count > 0 and bool(np.isfinite(self.sums).all())

    def over(self, gains: np.ndarray) -> "Moments":
        """Those of the activation divided by `gains`."""
        divided = Moments()
        divided.count, divided.sums = self.count, self.sums / np.stack([gains, gains**2])
        return divided

    def bands(self) -> Iterator[np.ndarray]:
        return iter([np.array([self.count]), self.sums])

    def merge(self, bands: Iterator[np.ndarray]) -> None:
        self.count += int(next(bands).item())
        self.sums = self.sums + next(bands)


def balanced(steps: np.ndarray, moments: Moments, first_channel: int, taps: int) -> np.ndarray:
    """Whole numbers next to `steps`, which is `[K, N]` with `taps` rows for each channel from `first_channel` on."""
    means, squares = moments.sums[:, first_channel : first_channel + len(steps) // taps] / moments.count
    variances = np.maximum(squares - means**2, LEAST_VARIANCE * squares) + np.finfo(np.float32).tiny
    order = np.argsort(-np.abs(means), kind="stable")  # the small means come last, to make the fine corrections
    means, variances = means[order, None], variances[order, None]
    own, shared = 1 - NEIGHBOUR_CORRELATION, NEIGHBOUR_CORRELATION
    # An error counts for less the more of it that the rows still to come can take back.
    reach = (means**2 / (variances * (own + shared * taps))).repeat(taps)
    in_column = 1 / (1 + np.append(reach[:0:-1].cumsum()[::-1], 0)).reshape(-1, taps)
    in_window = variances * shared / (1 + np.arange(taps)[::-1] * shared / own)
    total = variances * own + in_window + in_column * means**2
    shares = (
        np.ascontiguousarray(part, np.float32) for part in (means[:, 0], in_window / total, in_column * means / total)
    )
    result = np.array(steps, np.float32, order="C")
    CPU.kernels.round_balanced(result.reshape(len(order), taps, -1), order, *shares)
    return result
