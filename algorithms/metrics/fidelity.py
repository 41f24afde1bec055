"""How close one model's outputs are to another's, where they are not next-token predictions."""

import math
from dataclasses import dataclass, field

import numpy as np

EXACT_DB = 150.0  # beyond fp32's precision
MOST_PLACES, MOST_CHANNELS = 2**13, 2**10  # that are sampled, to see how an output varies
STEADY = 1e-9  # an output that varies by less than this share of its energy is a constant


@dataclass(frozen=True, eq=False)
class Variation:
    """How the reference and the error vary about each place's own mean. Each array's first axis is of those two.

    A large output is sampled at fixed places. Where shapes differ, a place is a channel; where even the channels
    differ, there is one place.
    """

    values: int = 0
    energies: np.ndarray = field(default_factory=lambda: np.zeros(2))
    sums: np.ndarray = field(default_factory=lambda: np.zeros((2, 1, 1)))  # by position and channel

    @classmethod
    def of(cls, reference: np.ndarray, output: np.ndarray) -> "Variation":
        if not reference.size:
            return cls()
        expected, actual = _sampled(reference), _sampled(output)
        if reference.dtype.kind in "biu":  # a class's number is no size, so bring all near each other, still distinct
            expected, actual = np.cos(expected), np.cos(actual)
        both = np.stack([expected, actual - expected])
        return cls(expected.size, np.square(both).sum(axis=(1, 2)), both)

    def __add__(self, other: "Variation") -> "Variation":
        if not self.values or not other.values:
            return self if self.values else other
        own, others = self.sums, other.sums
        if own.shape != others.shape:
            axes = 1 if own.shape[2] == others.shape[2] else (1, 2)
            own, others = own.sum(axes, keepdims=True), others.sum(axes, keepdims=True)
        return Variation(self.values + other.values, self.energies + other.energies, own + others)

    @property
    def snr_db(self) -> float:
        """An output that is the same for every input scores 0, however near it is to the reference's mean."""
        if not np.isfinite(self.energies).all():
            return math.nan
        of_means = np.square(self.sums).reshape(2, -1).sum(axis=1) * self.sums[0].size / (self.values or 1)
        signal, noise = self.energies - of_means
        return _decibels(signal, noise) if signal > STEADY * self.energies[0] else EXACT_DB


def _sampled(output: np.ndarray) -> np.ndarray:
    """As `[positions, channels]`, in fp64."""
    values = np.moveaxis(np.atleast_1d(output), class_axis(output), -1)
    values = values.reshape(-1, values.shape[-1])[:, :: -(-values.shape[-1] // MOST_CHANNELS)]
    return values[:: -(-values.size // MOST_PLACES)].astype(np.float64)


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
    sums: tuple[float, ...] = (0, len(expected), len(expected) - agreements)
    with np.errstate(invalid="ignore", over="ignore"):  # a broken model's NaN must reach the sum
        variation = Variation.of(reference, output)
        if reference.dtype.kind not in "biu":
            signal = reference.astype(np.float64).reshape(-1)
            error = output.astype(np.float64).reshape(-1) - signal
            sums = float(signal.sum()), float(signal @ signal), float(error @ error)
    return Fidelity(reference.size, *sums, *counts, variation=variation)  # type: ignore[arg-type, misc]
