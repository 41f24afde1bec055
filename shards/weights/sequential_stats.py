"""A site's statistics in the sequential schedule: the quantized model's inputs, and the drift of its outputs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from algorithms.compute.device import Device
from algorithms.compute.tiles import column_tiles
from algorithms.metrics.sampling import TUNING_TOKENS, sampled_columns
from algorithms.statistics.hessian import Hessian
from algorithms.statistics.outer_products import add_outer
from algorithms.statistics.outliers import shrink_factors
from shards.inputs.feeder import Values
from shards.solving import read_matrices
from shards.spec import Site
from shards.tensors import Reader

# The rest of an inherited error is beyond what the calibration rows can show.
CORRECTED_SHARE = np.float32(0.5)


class DriftObserver:
    """Batches come as each run's values in the float model (`expected`) and in the quantized one (`actual`)."""

    def __init__(self, site: Site, streams: Mapping[str, str], reader: Reader, device: Device) -> None:
        self.site, self.hessian = site, Hessian(site.k, device)
        self._streams, self._device = streams, device
        # A head's statistics would be as large as the head, and a tied table must stay fit for lookups.
        matrices = {} if site.is_head else read_matrices(site, reader)
        self._matrices = {name: device.xp.asarray(W) for name, W in matrices.items()}
        self._cross_terms = {name: device.xp.zeros(W.shape, np.float32) for name, W in matrices.items()}

    def add(self, expected: Sequence[Values], actual: Sequence[Values], lengths: Sequence[int]) -> None:
        X, gap, stream_gaps = self._gaps(expected, actual, sum(lengths))
        self.hessian.add(X, lengths)
        if gap is None:
            return
        # Outlier tokens count no more here than in the Hessian.
        factors = shrink_factors(X, lengths, self._device)
        shrunk = X * self._device.xp.asarray(factors[:, None] ** 2)
        for name, W in self._matrices.items():
            drift = self._device.xp.empty((len(X), W.shape[1]), np.float32)

            def fill(columns: slice, name: str = name, W: np.ndarray = W, drift: np.ndarray = drift) -> None:
                drift[:, columns] = _drift(gap, W, stream_gaps.get(name), columns)

            self._device.for_each(fill, column_tiles(W.shape[1]))
            add_outer(self._cross_terms[name], shrunk, drift, self._device)

    def cross_terms(self) -> Iterator[tuple[str, slice, np.ndarray]]:
        for name, cross_term in self._cross_terms.items():
            for columns in column_tiles(cross_term.shape[1]):
                yield name, columns, self._device.to_host(cross_term[:, columns] * CORRECTED_SHARE)

    def tuning_sample(
        self, expected: Sequence[Values], actual: Sequence[Values], lengths: Sequence[int]
    ) -> list[np.ndarray]:
        """The inputs, and each weight's drift in its sampled columns, if it has one."""
        X, gap, stream_gaps = self._gaps(expected, actual, sum(lengths))
        matrices = {} if gap is None else self._matrices
        drifts = [_drift(gap, W, stream_gaps.get(name), sampled_columns(W.shape[1])) for name, W in matrices.items()]
        return [self._device.to_host(values[:TUNING_TOKENS]) for values in (X, *drifts)]

    def _gaps(
        self, expected: Sequence[Values], actual: Sequence[Values], tokens: int
    ) -> tuple[np.ndarray, np.ndarray | None, dict[str, np.ndarray]]:
        """The quantized model's inputs, what they lack of the float model's, and the same for each weight's stream."""
        ideal, X = (self._joined(runs, self.site.activation, self.site.k) for runs in (expected, actual))
        if not len(ideal) == len(X) == tokens:  # the two models may route other tokens to an expert
            return X, None, {}
        stream_gaps = {}
        for name, W in self._matrices.items():
            stream, n = self._streams.get(name, ""), W.shape[1]
            if stream and sum(values[stream].size for values in expected) == tokens * n:
                stream_gaps[name] = self._joined(expected, stream, n) - self._joined(actual, stream, n)
        return X, ideal - X, stream_gaps

    def _joined(self, runs: Sequence[Values], name: str, width: int) -> np.ndarray:
        return self._device.joined([values[name] for values in runs], width)


def _drift(gap: Any, W: np.ndarray, stream_gap: np.ndarray | None, columns: slice) -> np.ndarray:
    drift = gap @ W[:, columns]
    return drift if stream_gap is None else drift + stream_gap[:, columns]
