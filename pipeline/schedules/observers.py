"""What calibration learns from activations, and which sample is to blame if that is spoiled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from algorithms.compute.device import Device
from algorithms.compute.tiles import for_each, tiles
from algorithms.grids.balancing import Moments
from algorithms.methods.smoothquant import Channels
from algorithms.metrics.sampling import TUNING_TOKENS
from algorithms.statistics.hessian import LARGEST, Hessian
from algorithms.statistics.histogram import Histogram
from pipeline.data.batches import NUMBERS
from pipeline.storage.store import Row
from shards.errors import NotFiniteError
from shards.spec import Shard, Site, SolveLog, Weight


@dataclass
class Observers:
    """What calibration saw, by activation. To be smoothed, a site has `Channels` in place of a `Hessian`."""

    hessians: dict[str, Any] = field(default_factory=dict)
    tuning: dict[str, np.ndarray] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)

    def begin(self, shard: Shard, device: Device) -> None:
        self.hessians = {
            site.activation: (Channels if shard.scheme else Hessian)(site.k, device) for site in shard.sites
        }
        self.histograms = {name: Histogram() for name in shard.ranged}
        self.moments = {weight.ends[0]: Moments() for weight in shard.averaged}

    def keep_for_tuning(self, site: Site, runs: list[np.ndarray], device: Device) -> None:
        tokens = device.joined(runs, site.k)[:TUNING_TOKENS]
        self.tuning[site.activation] = device.to_host(tokens).astype(np.float32)

    def add_ranges(self, row: Row, ranged: Sequence[str], averaged: Sequence[Weight], label: str, threads: int) -> None:
        """Count the `ranged` values, and sum the inputs of the `averaged` weights."""
        histograms = [self.histograms[name] for name in ranged]
        for_each(lambda at: histograms[at.start].add(row[ranged[at.start]]), tiles(len(ranged), 1), threads)
        if spoiled := next((name for name in ranged if self.histograms[name].has_nan), None):
            samples = zip(row[NUMBERS], np.array_split(np.ravel(row[spoiled]), len(row[NUMBERS])), strict=True)
            number = next(number for number, values in samples if np.isnan(values).any())
            raise NotFiniteError(f"sample {number + 1} makes {spoiled!r} ({label}) NaN")
        for weight in averaged:
            self.moments[weight.ends[0]].add(row[weight.ends[0]], channels_first=bool(weight.kernel))

    def summaries(self) -> Iterator[tuple[tuple[str, str], Histogram | Moments]]:
        yield from ((("histogram", name), histogram) for name, histogram in self.histograms.items())
        yield from ((("moments", name), moments) for name, moments in self.moments.items())


def check_statistics(
    site: Site, hessian: Hessian | None, runs: list[np.ndarray], rows: list[Row], label: str, device: Device
) -> None:
    """Name the sample whose activations, `runs`, have spoiled `hessian` or, with none, would have."""
    if hessian is not None and hessian.finite:
        return
    peaks: dict[int, float] = {}
    for run, row in zip(runs, rows, strict=True):
        parts = np.array_split(device.to_host(run).reshape(-1, site.k), len(row[NUMBERS]))
        peaks |= {number + 1: _peak(part) or 0 for number, part in zip(row[NUMBERS], parts, strict=True)}
    if hessian is not None or max(peaks.values()) > LARGEST**0.5:
        raise NotFiniteError(
            f"sample {max(peaks, key=peaks.__getitem__)} makes the input of {site.weights[0].name!r} "
            f"({label}) infinite, NaN or too large to square"
        )


def track_peaks(solve_log: SolveLog, names: Sequence[str], rows: Sequence[Row]) -> None:
    for row in rows:
        solve_log.peaks.update((name, _peak(row[name], solve_log.peaks.get(name) or 0)) for name in names)


def _peak(values: np.ndarray, so_far: float = 0) -> float | None:
    """The largest magnitude, where NaN counts as the largest of all; None if the values are not floats."""
    if values.dtype.kind != "f":
        return None
    peak = float(np.maximum(values.max(initial=0), -values.min(initial=0)))
    return max(so_far, peak if peak < LARGEST else LARGEST)
