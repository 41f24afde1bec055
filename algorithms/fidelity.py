"""How close one model's outputs are to another's, where they are not next-token predictions."""

import math
from dataclasses import astuple, dataclass

import numpy as np

EXACT_DB = 150.0  # beyond fp32's precision


@dataclass(frozen=True)
class Fidelity:
    """Sums over samples, so two of them add."""

    values: int = 0
    total: float = 0
    energy: float = 0
    noise: float = 0
    choices: int = 0
    agreements: int = 0
    labels: int = 0
    reference_hits: int = 0
    hits: int = 0

    def __add__(self, other: "Fidelity") -> "Fidelity":
        return Fidelity(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def snr_db(self) -> float:
        """The signal is taken about its mean, or a large offset would hide a model that ignores its input."""
        if not math.isfinite(self.noise):
            return math.nan
        signal = max(self.energy - self.total**2 / (self.values or 1), 1e-30)
        return min(10 * math.log10(signal / self.noise), EXACT_DB) if self.noise else EXACT_DB

    @property
    def top1_agreement(self) -> float:
        return self.agreements / (self.choices or 1)

    @property
    def accuracy(self) -> float | None:
        return self.hits / self.labels if self.labels else None

    @property
    def reference_accuracy(self) -> float | None:
        return self.reference_hits / self.labels if self.labels else None


def class_axis(scores: np.ndarray) -> int:
    """The last, or the channels of a picture."""
    return 1 if scores.ndim == 4 else -1


def centred(logits: np.ndarray) -> np.ndarray:
    """A softmax ignores what all classes share, so that is neither signal nor noise."""
    if logits.dtype.kind != "f" or not logits.ndim or logits.shape[class_axis(logits)] < 2:
        return logits
    with np.errstate(invalid="ignore"):
        return logits - logits.mean(axis=class_axis(logits), keepdims=True, dtype=np.float32)


def top1(output: np.ndarray) -> np.ndarray:
    """Whole numbers are already choices."""
    if output.dtype.kind in "biu" or not output.size:
        return output.reshape(-1)
    scores = np.atleast_1d(output).astype(np.float32, copy=False)
    return np.ravel(scores.argmax(axis=class_axis(scores)))


def compare_outputs(name: str, reference: np.ndarray, output: np.ndarray, labels: np.ndarray | None = None) -> Fidelity:
    """`labels` has one for each top-1 choice; a negative one is not counted."""
    if output.shape != reference.shape:  # such as a list of detections that has lost one
        output = np.resize(output, reference.shape)
    if name == "logits":
        reference, output = centred(reference), centred(output)
    expected, chosen = top1(reference), top1(output)
    agreements = int((expected == chosen).sum())
    counts = [len(expected), agreements]
    if labels is not None:
        counts += [int(matches.sum()) for matches in (labels >= 0, expected == labels, chosen == labels)]
    sums: tuple[float, ...] = (0, len(expected), len(expected) - agreements)
    if reference.dtype.kind not in "biu":
        signal = reference.astype(np.float64).reshape(-1)
        with np.errstate(invalid="ignore", over="ignore"):  # a broken model's NaN must reach the sum
            error = output.astype(np.float64).reshape(-1) - signal
            sums = float(signal.sum()), float(signal @ signal), float(error @ error)
    return Fidelity(reference.size, *sums, *counts)  # type: ignore[arg-type]
