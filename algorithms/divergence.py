"""How far one model's next-token predictions are from another's."""

from dataclasses import astuple, dataclass

import numpy as np

from algorithms.tiles import tiles

ROWS_AT_ONCE = 8  # keeps the temporaries in cache with a 150,000-word vocabulary


@dataclass(frozen=True)
class Divergence:
    """Sums over tokens, so that parts add."""

    tokens: int = 0
    kl: float = 0.0
    agreements: int = 0
    reference_log_loss: float = 0.0
    log_loss: float = 0.0

    def __add__(self, other: "Divergence") -> "Divergence":
        return Divergence(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


def compare(reference: np.ndarray, logits: np.ndarray, following: np.ndarray) -> Divergence:
    """Compare two `[tokens, vocabulary]` arrays of logits; `following` holds the token that really came next."""
    total = Divergence()
    for rows in tiles(len(following), ROWS_AT_ONCE):
        with np.errstate(invalid="ignore"):  # a broken model's NaN must reach the sum
            p, q = _log_softmax(reference[rows]), _log_softmax(logits[rows])
            kl = np.where(p == -np.inf, 0, np.exp(p) * (p - q)).sum(axis=1).sum(dtype=np.float64)
        true = (np.arange(len(p)), following[rows])
        agreements = int((p.argmax(axis=1) == q.argmax(axis=1)).sum())
        total += Divergence(len(p), float(kl), agreements, -float(p[true].sum()), -float(q[true].sum()))
    return total


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = np.subtract(logits, logits.max(axis=1, keepdims=True), dtype=np.float32)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted
