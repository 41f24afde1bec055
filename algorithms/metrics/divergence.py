"""How far one model's next-token predictions are from another's."""

import math
from dataclasses import dataclass, replace

import numpy as np

from algorithms.compute.tiles import for_each, tiles

LOGITS_AT_ONCE = 2**16  # keeps the temporaries in a core's own cache
STRETCHES = 8  # into which a lone row is cut, to have something to take a spread of


@dataclass(frozen=True, eq=False)
class Divergence:
    """Each token's KL, by row, and sums over tokens. Adding two puts their rows together."""

    rows: tuple[np.ndarray, ...] = ()
    agreements: int = 0
    reference_log_loss: float = 0.0
    log_loss: float = 0.0
    reference_echoes: int = 0  # times that its first choice was the token that it had just read
    vocabulary: int = 0

    def __add__(self, other: "Divergence") -> "Divergence":
        return Divergence(
            self.rows + other.rows,
            self.agreements + other.agreements,
            self.reference_log_loss + other.reference_log_loss,
            self.log_loss + other.log_loss,
            self.reference_echoes + other.reference_echoes,
            self.vocabulary or other.vocabulary,
        )

    def as_one_row(self) -> "Divergence":
        """For a sum of the parts of one text."""
        return replace(self, rows=(np.concatenate(self.rows),)) if self.rows else self

    @property
    def tokens(self) -> int:
        return sum(map(len, self.rows))

    @property
    def mean_kl(self) -> float:
        """NaN, like every figure here, if there are no tokens or a prediction was not finite."""
        return self._mean(sum(float(row.sum()) for row in self.rows))

    @property
    def kl_standard_error(self) -> float:
        """Tokens of one text err together, so rows count as the independent draws (a cluster-robust estimate)."""
        groups = np.array_split(self.rows[0], STRETCHES) if len(self.rows) == 1 else self.rows
        mean = self.mean_kl
        residuals = [float(group.sum()) - mean * len(group) for group in groups if len(group)]
        if len(residuals) < 2:
            return math.nan
        return math.hypot(*residuals) * math.sqrt(len(residuals) / (len(residuals) - 1)) / self.tokens

    @property
    def kl_p99(self) -> float:
        return float(np.quantile(np.concatenate(self.rows), 0.99)) if math.isfinite(self.mean_kl) else math.nan

    @property
    def top1_agreement(self) -> float:
        return self._mean(self.agreements)

    @property
    def perplexity(self) -> float:
        return _exp(self._mean(self.log_loss))

    @property
    def reference_perplexity(self) -> float:
        return _exp(self._mean(self.reference_log_loss))

    def _mean(self, total: float) -> float:
        return total / self.tokens if self.tokens else math.nan


def compare(reference: np.ndarray, logits: np.ndarray, following: np.ndarray, threads: int = 1) -> Divergence:
    """Compare two `[tokens, vocabulary]` arrays of one row's logits; `following` holds the token that came next."""
    count = len(following)
    kl, choices, losses = np.empty(count), np.empty((2, count), np.int64), np.empty((2, count))

    def work(share: slice) -> None:
        at_once = max(1, LOGITS_AT_ONCE // reference.shape[1])
        scratch = np.empty((3, min(at_once, count), reference.shape[1]), np.float32)
        with np.errstate(invalid="ignore"):  # a broken model's NaN must reach the sum
            for part in tiles(share.stop, at_once, share.start):
                p, q, weights = scratch[:, : part.stop - part.start]
                choice, q_total = _shift(logits[part], q, weights)
                reference_choice, p_total = _shift(reference[part], p, weights)
                true = (np.arange(len(p)), following[part])
                choices[:, part] = reference_choice, choice
                losses[:, part] = np.log(p_total) - p[true], np.log(q_total) - q[true]
                kl[part] = _weighted_sum(weights, np.subtract(p, q, out=q)) / p_total + np.log(q_total / p_total)

    for_each(work, tiles(count, max(1, -(-count // threads))), threads)
    np.maximum(kl, 0, out=kl)  # rounding takes equal predictions just below zero
    agreements, echoes = int((choices[0] == choices[1]).sum()), int((choices[0, 1:] == following[:-1]).sum())
    reference_log_loss, log_loss = map(float, losses.sum(axis=1))
    return Divergence((kl,), agreements, reference_log_loss, log_loss, echoes, reference.shape[1])


def _shift(logits: np.ndarray, shifted: np.ndarray, exponentials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fill the last two with the logits less their largest. Returns where that is, and the softmax's denominator."""
    top = logits.argmax(axis=1)
    np.subtract(logits, logits[np.arange(len(top)), top][:, None], out=shifted, dtype=np.float32)
    return top, np.exp(shifted, out=exponentials).sum(axis=1).astype(np.float64)


def _weighted_sum(weights: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    sums = np.einsum("ij,ij->i", weights, gaps)
    # A token that the reference rules out counts for nothing, though its gap is not finite.
    return sums if np.isfinite(sums).all() else np.where(weights == 0, 0, weights * gaps).sum(axis=1)


def _exp(log_loss: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(log_loss))
