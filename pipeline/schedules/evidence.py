"""What calibration learns from activations, and which sample is to blame if that is spoiled."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from algorithms.balancing import Moments
from algorithms.device import Device
from algorithms.gram import LARGEST, Gram
from algorithms.histogram import Histogram
from algorithms.smoothquant import Channels
from algorithms.tiles import for_each, tiles
from pipeline.data.batches import NUMBERS, Row
from shards.errors import NotFiniteError
from shards.spec import Findings, Shard, Site


@dataclass
class Evidence:
    """What calibration saw, by activation. To be smoothed, a site has `Channels` in place of a `Gram`."""

    grams: dict[str, Any] = field(default_factory=dict)
    tuning: dict[str, np.ndarray] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)

    def begin(self, shard: Shard, device: Device) -> None:
        self.grams = {site.activation: (Channels if shard.scheme else Gram)(site.k, device) for site in shard.sites}
        self.histograms = {name: Histogram() for name in shard.ranged}
        self.moments = {weight.ends[0]: Moments() for weight in shard.averaged}

    def summaries(self) -> Iterator[tuple[tuple[str, str], Histogram | Moments]]:
        yield from ((("histogram", name), histogram) for name, histogram in self.histograms.items())
        yield from ((("moments", name), moments) for name, moments in self.moments.items())


def check_statistics(
    site: Site, gram: Gram | None, runs: list[np.ndarray], rows: list[Row], label: str, device: Device
) -> None:
    """Name the sample whose activations, `runs`, have spoiled `gram` or, if they were not added to one, would have."""
    if gram is not None and gram.finite:
        return
    peaks: dict[int, float] = {}
    for run, row in zip(runs, rows, strict=True):
        parts = np.array_split(device.to_host(run).reshape(-1, site.k), len(row[NUMBERS]))
        peaks |= {number + 1: _peak(part) or 0 for number, part in zip(row[NUMBERS], parts, strict=True)}
    if gram is not None or max(peaks.values()) > LARGEST**0.5:
        raise NotFiniteError(
            f"sample {max(peaks, key=peaks.__getitem__)} makes the input of {site.weights[0].name!r} "
            f"({label}) infinite, NaN or too large to square"
        )


def count_values(histograms: Mapping[str, Histogram], row: Row, label: str, threads: int) -> None:
    names = list(histograms)
    for_each(lambda at: histograms[names[at.start]].add(row[names[at.start]]), tiles(len(names), 1), threads)
    if spoiled := next((name for name in names if histograms[name].has_nan), None):
        samples = zip(row[NUMBERS], np.array_split(np.ravel(row[spoiled]), len(row[NUMBERS])), strict=True)
        number = next(number for number, values in samples if np.isnan(values).any())
        raise NotFiniteError(f"sample {number + 1} makes {spoiled!r} ({label}) NaN")


def survey(findings: Findings, names: Sequence[str], rows: Sequence[Row]) -> None:
    for row in rows:
        findings.peaks.update((name, _peak(row[name], findings.peaks.get(name) or 0)) for name in names)


def _peak(values: np.ndarray, so_far: float = 0) -> float | None:
    """The largest magnitude, where NaN counts as the largest of all; None if the values are not floats."""
    if values.dtype.kind != "f":
        return None
    peak = float(np.maximum(values.max(initial=0), -values.min(initial=0)))
    return max(so_far, peak if peak < LARGEST else LARGEST)
