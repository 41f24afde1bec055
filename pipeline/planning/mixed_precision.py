"""Mixed precision: choose each group's width, among candidates that are already solved."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache

from algorithms.solver import bit_allocation
from algorithms.solver.bit_allocation import Losses
from pipeline.job import Job
from pipeline.report import Mix
from shards.errors import InputError
from shards.spec import Weight

Widths = dict[str, int]


class Mixer:
    """The head and the token table have no group, so they keep `--head-bits` and are outside the mean."""

    def __init__(self, job: Job, weights: Iterable[Weight]) -> None:
        self._job = job
        self._sizes = Counter[str]()
        self._choices: dict[str, tuple[int, ...]] = {}
        # A loss at 2 bits is extrapolated, and too rough to stake a budget on that does not need it.
        narrowest = 4 if (job.budget_bits or 0) >= 4 else 2
        for weight in weights:
            if weight.group:
                self._sizes[weight.group] += weight.k * weight.n
                self._choices[weight.group] = tuple(b for b in weight.widths if b >= narrowest) or (weight.grid.bits,)
        if all(len(choices) == 1 for choices in self._choices.values()):
            raise InputError(
                "Mixed precision has no weight to choose a width for. Leave it out, or use fewer overrides."
            )
        least = self.mix({group: min(choices) for group, choices in self._choices.items()}).mean_bits
        if job.budget_bits and job.budget_bits < least:
            raise InputError(f"--budget-bits must be at least {least:.3f} with this target and these overrides.")

    def foreseen(self) -> Widths:
        """A choice that is about as large as the real one can be, for planning."""
        return bit_allocation.within_budget(self._losses({}), self._sizes, self._job.budget_bits or 8)

    def mix(self, widths: Widths, tuning_kl: float | None = None) -> Mix:
        return Mix(mean_bits=bit_allocation.mean_width(widths, self._sizes), tuning_kl=tuning_kl)

    def choose(self, measured: Losses, trial: Callable[[Widths], float]) -> Widths:
        """`trial` builds a model and gives its KL on the tuning rows. If none meets the target, all are widest."""
        losses, target = self._losses(measured), self._job.target_kl
        if target is None:
            return bit_allocation.within_budget(losses, self._sizes, self._job.budget_bits or 8)
        steps = bit_allocation.upgrades(losses, self._sizes)

        @cache
        def is_enough(count: int) -> bool:
            return trial(bit_allocation.widths_after(losses, steps[:count])) <= target

        count = bisect_left(range(len(steps)), True, key=is_enough) if is_enough(len(steps)) else len(steps)
        return bit_allocation.widths_after(losses, steps[:count])

    def failure_of(self, kl: float) -> str | None:
        """What to say if the chosen mix, whose KL on the tuning rows this is, misses a target."""
        if (target := self._job.target_kl) is None or kl <= target:
            return None
        return (
            f"no mix of widths meets --target-kl {target:g}: the widest gives {kl:.4g} on the tuning rows. "
            "Raise it, or try --head-bits float and --accuracy-level 0"
        )

    def _losses(self, measured: Losses) -> Losses:
        """Where nothing is measured, each bit is taken to quarter the loss."""
        return {
            group: {bits: measured.get(group, {}).get(bits, 4.0**-bits) for bits in choices}
            for group, choices in self._choices.items()
        }
