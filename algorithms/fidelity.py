"""How close one model's outputs are to another's, where they are not next-token predictions."""

import math
from dataclasses import dataclass, field

import numpy as np

EXACT_DB = 150.0  # beyond fp32's precision
MOST_PLACES = 2**13  # of an output whose every place has a mean of its own
STEADY = 1e-9  # an output that varies by less than this share of its energy is a constant


@dataclass(frozen=True, eq=False)
class Variation:
    """How the reference and the error vary about each place's own mean. Each array's first axis is of those two.

    Where outputs are large or their shapes differ, a place is a channel; where even the channels differ, there is one.
    """

    values: int = 0
    energies: np.ndarray = field(default_factory=lambda: np.zeros(2))
    sums: np.ndarray = field(default_factory=lambda: np.zeros((2, 1)))  # at each place, with channels last

    @classmethod
    def of(cls, reference: np.ndarray, error: np.ndarray) -> "Variation":
        both = np.stack([np.moveaxis(np.atleast_1d(values), class_axis(values), -1) for values in (reference, error)])
        energies = np.array([np.vdot(values, values) for values in both])
        return cls(reference.size, energies, both if reference.size <= MOST_PLACES else _by_channel(both))

    def __add__(self, other: "Variation") -> "Variation":
        if not self.values or not other.values:
            return self if self.values else other
        own, others = self.sums, other.sums
        if own.shape != others.shape:
            own, others = _by_channel(own), _by_channel(others)
        if own.shape != others.shape:
            own, others = own.sum(axis=1, keepdims=True), others.sum(axis=1, keepdims=True)
        return Variation(self.values + other.values, self.energies + other.energies, own + others)

    @property
    def snr_db(self) -> float:
        """An output that is the same for every input scores 0, however near it is to the reference's mean."""
        if not np.isfinite(self.energies).all():
            return math.nan
        of_means = np.square(self.sums).reshape(2, -1).sum(axis=1) * self.sums[0].size / (self.values or 1)
        signal, noise = self.energies - of_means
        return _decibels(signal, noise) if signal > STEADY * self.energies[0] else EXACT_DB


def _by_channel(sums: np.ndarray) -> np.ndarray:
    return sums.sum(axis=tuple(range(1, sums.ndim - 1)))


def _decibels(signal: float, noise: float) -> float:
    return min(10 * math.log10(signal / noise), EXACT_DB) if noise > 0 else EXACT_DB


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
    variation: Variation = field(default_factory=Variation)

    def __add__(self, other: "Fidelity") -> "Fidelity":
        return Fidelity(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    @property
    def snr_db(self) -> float:
        """The signal is taken about its mean, or a large offset would hide a model that ignores its input."""
        if not math.isfinite(self.noise):
            return math.nan
        signal = max(self.energy - self.total**2 / (self.values or 1), 1e-30)
        return _decibels(signal, self.noise)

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
    signal = reference.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):  # a broken model's NaN must reach the sum
        variation = Variation.of(signal, output.astype(np.float64) - signal)
        sums = float(signal.sum()), *map(float, variation.energies)
    if reference.dtype.kind in "biu":  # choices, which are either right or wrong
        sums = 0, len(expected), len(expected) - agreements
    return Fidelity(reference.size, *sums, *counts, variation=variation)  # type: ignore[arg-type, misc]
