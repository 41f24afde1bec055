"""What calibration learns from a shard's activations, and which sample is to blame if that is spoiled."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from algorithms.compute.device import Device
from algorithms.compute.tiles import for_each, tiles
from algorithms.grids.balancing import Moments
from algorithms.metrics.sampling import TUNING_TOKENS
from algorithms.statistics.hessian import LARGEST, Hessian
from algorithms.statistics.histogram import Histogram
from shards.errors import NotFiniteError
from shards.experts.mixture import Mixture
from shards.inputs.feeder import Batch, Microbatch, row_lengths
from shards.spec import Site, Weight

Peaks = dict[str, float | None]  # each value's largest magnitude; None if it is not a float


@dataclass
class Routed:
    """The tokens that reached an MoE node, and its router's logits for them."""

    tokens: list[np.ndarray] = field(default_factory=list)
    logits: list[np.ndarray] = field(default_factory=list)

    def add(self, mixture: Mixture, batch: Batch, label: str) -> None:
        for values, _, numbers in batch:
            self.tokens.append(values[mixture.tokens].reshape(-1, mixture.width).astype(np.float32))
            self.logits.append(values[mixture.router].reshape(-1, mixture.count).astype(np.float32))
            for number, own in zip(numbers, np.array_split(self.tokens[-1], len(numbers)), strict=True):
                if (_peak(own) or 0) > LARGEST**0.5:
                    raise NotFiniteError(
                        f"sample {number + 1} makes the input of {mixture.up.name!r} ({label}) infinite, NaN or too "
                        "large to square"
                    )

    def joined(self) -> tuple[np.ndarray, np.ndarray]:
        self.tokens, self.logits = [np.concatenate(self.tokens)], [np.concatenate(self.logits)]
        return self.tokens[0], self.logits[0]


@dataclass
class Observers:
    """Each kind is kept by the name of the activation that it watches."""

    tokens: int = 0  # in the rows that are calibrated on
    sites: dict[str, Any] = field(default_factory=dict)  # a `Hessian` or, for a site that is smoothed, `Channels`
    histograms: dict[str, Histogram] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)
    tuning: dict[str, np.ndarray] = field(default_factory=dict)  # a few tokens of each site, to check its solve on
    peaks: Peaks = field(default_factory=dict)
    routed: defaultdict[str, Routed] = field(default_factory=lambda: defaultdict(Routed))  # by expert site
    routed_tuning: defaultdict[str, Routed] = field(default_factory=lambda: defaultdict(Routed))

    def add_site(self, site: Site, runs: list[np.ndarray], batch: Batch, label: str, device: Device) -> None:
        """`runs` are the site's activations for each microbatch, on the device."""
        self.sites[site.activation].add(device.joined(runs, site.k), row_lengths(batch))
        check_statistics(site, self.sites[site.activation], runs, batch, label, device)

    def keep_for_tuning(self, site: Site, runs: list[np.ndarray], device: Device) -> None:
        tokens = device.joined(runs, site.k)[:TUNING_TOKENS]
        self.tuning[site.activation] = device.to_host(tokens).astype(np.float32)

    def add_ranges(
        self, microbatch: Microbatch, ranged: Sequence[str], averaged: Sequence[Weight], label: str, threads: int
    ) -> None:
        """Count the `ranged` values, and sum the inputs of the `averaged` weights."""
        values, _, numbers = microbatch
        histograms = [self.histograms[name] for name in ranged]
        for_each(lambda at: histograms[at.start].add(values[ranged[at.start]]), tiles(len(ranged), 1), threads)
        if spoiled := next((name for name in ranged if self.histograms[name].has_nan), None):
            samples = zip(numbers, np.array_split(np.ravel(values[spoiled]), len(numbers)), strict=True)
            number = next(number for number, own in samples if np.isnan(own).any())
            raise NotFiniteError(f"sample {number + 1} makes {spoiled!r} ({label}) NaN")
        for weight in averaged:
            self.moments[weight.ends[0]].add(values[weight.ends[0]], channels_first=bool(weight.kernel))

    def bands(self) -> Iterator[np.ndarray]:
        """All but the peaks and the routed tokens, in pieces, to carry to another machine."""
        yield from (self.tuning[name] for name in self.sites)
        for observer in (*self.sites.values(), *self.histograms.values(), *self.moments.values()):
            yield from observer.bands()

    def merge(self, bands: Iterator[np.ndarray]) -> None:
        self.tuning = {name: next(bands) for name in self.sites}
        for observer in (*self.sites.values(), *self.histograms.values(), *self.moments.values()):
            observer.merge(bands)


def check_statistics(
    site: Site, hessian: Hessian | None, runs: list[np.ndarray], batch: Batch, label: str, device: Device
) -> None:
    """Name the sample whose activations, `runs`, have spoiled `hessian` or, with none, would have."""
    if hessian is not None and hessian.finite:
        return
    peaks: dict[int, float] = {}
    for run, (*_, numbers) in zip(runs, batch, strict=True):
        parts = np.array_split(device.to_host(run).reshape(-1, site.k), len(numbers))
        peaks |= {number + 1: _peak(part) or 0 for number, part in zip(numbers, parts, strict=True)}
    if hessian is not None or max(peaks.values()) > LARGEST**0.5:
        raise NotFiniteError(
            f"sample {max(peaks, key=peaks.__getitem__)} makes the input of {site.weights[0].name!r} "
            f"({label}) infinite, NaN or too large to square"
        )


def track_peaks(peaks: Peaks, names: Sequence[str], batch: Batch) -> None:
    for microbatch in batch:
        peaks.update((name, _peak(microbatch.values[name], peaks.get(name) or 0)) for name in names)


def _peak(values: np.ndarray, so_far: float = 0) -> float | None:
    """The largest magnitude, where NaN counts as the largest of all; None if the values are not floats."""
    if values.dtype.kind != "f":
        return None
    peak = float(np.maximum(values.max(initial=0), -values.min(initial=0)))
    return max(so_far, peak if peak < LARGEST else LARGEST)
