"""The geometry of the report's charts, in percent of each chart's width and height."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from pipeline.report import ShardResult, TaskSpan, WeightResult

Tick = tuple[float, float]  # a value and its place


@dataclass(frozen=True)
class Axis:
    """From zero to `top`."""

    top: float
    step: float

    @classmethod
    def covering(cls, largest: float, rounded_up: bool = True) -> Axis:
        largest = largest or 1
        power = 10 ** math.floor(math.log10(largest / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= largest)
        return cls(step * math.ceil(largest / step) if rounded_up else largest, step)

    def place(self, value: float) -> float:
        return round(100 * value / self.top, 3)

    @property
    def ticks(self) -> list[Tick]:
        values = (index * self.step for index in range(math.floor(self.top / self.step + 1e-9) + 1))
        return [(value, self.place(value)) for value in values]


@dataclass(frozen=True)
class Column:
    """One shard. Its errors are the root mean square of its weights' relative errors."""

    index: int
    left: float
    width: float
    error: float | None
    rounding_error: float | None
    bits: list[tuple[int, float, float]]  # a width, and the start and size of its share of the parameters

    @property
    def middle(self) -> float:
        return round(self.left + self.width / 2, 3)


def columns(shards: Sequence[ShardResult]) -> list[Column]:
    width = 100 / max(1, len(shards))
    return [
        Column(
            index,
            round(index * width, 3),
            round(width, 3),
            root_mean(result.error for result in shard.results.values()),
            root_mean(result.rounding_error for result in shard.results.values()),
            bit_shares(shard.results.values()),
        )
        for index, shard in enumerate(shards)
    ]


def labelled(every: Sequence[Column]) -> Sequence[Column]:
    return every[:: max(1, int(Axis.covering(len(every) * 0.75).step))]


def root_mean(squares: Iterable[float | None]) -> float | None:
    known = [max(0, square) for square in squares if square is not None and math.isfinite(square)]
    return math.sqrt(fmean(known)) if known else None


def bit_shares(results: Iterable[WeightResult]) -> list[tuple[int, float, float]]:
    parameters = Counter[int]()
    for result in results:
        parameters[result.bits] += result.parameters
    shares, start = [], 0.0
    for bits, count in sorted((+parameters).items()):
        shares.append((bits, round(start, 3), round(share := 100 * count / parameters.total(), 3)))
        start += share
    return shares


def time_axis(timeline: Sequence[TaskSpan]) -> tuple[Axis, str, int]:
    """With its unit, and the seconds in that."""
    end = max((span.end for span in timeline), default=0)
    unit, seconds = ("h", 3600) if end > 18_000 else ("min", 60) if end > 300 else ("s", 1)
    return Axis.covering(end / seconds, rounded_up=False), unit, seconds
