"""Mixed precision: which weights to widen, and in what order."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

Losses = Mapping[str, Mapping[int, float]]  # what each item costs the model at each of its widths
Upgrade = tuple[str, int]


def upgrades(losses: Losses, sizes: Mapping[str, int]) -> list[Upgrade]:
    """Every step from an item's narrowest width to its widest, those that save the most loss for each bit first."""
    steps = []
    for name, by_width in losses.items():
        rate = float("inf")
        for narrow, wide in pairwise(sorted(by_width)):
            rate = min(rate, (by_width[narrow] - by_width[wide]) / ((wide - narrow) * sizes[name]))
            steps.append((-rate, wide, name))
    return [(name, wide) for _, wide, name in sorted(steps)]


def widths_after(losses: Losses, steps: Iterable[Upgrade]) -> dict[str, int]:
    return {name: min(by_width) for name, by_width in losses.items()} | dict(steps)


def within_budget(losses: Losses, sizes: Mapping[str, int], mean_bits: float) -> dict[str, int]:
    """Take each upgrade that still fits. The result is over `mean_bits` only if the narrowest widths are."""
    widths = widths_after(losses, ())
    spare = sum((mean_bits - widths[name]) * sizes[name] for name in widths)
    for name, wide in upgrades(losses, sizes):
        if (price := (wide - widths[name]) * sizes[name]) <= spare:
            widths[name], spare = wide, spare - price
    return widths


def mean_width(widths: Mapping[str, int], sizes: Mapping[str, int]) -> float:
    return sum(widths[name] * sizes[name] for name in widths) / sum(sizes[name] for name in widths)
