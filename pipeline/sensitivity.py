"""How much each weight's rounding costs the model's predictions."""

from collections.abc import Sequence

import numpy as np

from algorithms.divergence import compare
from pipeline.context import Context
from pipeline.plan import Plan
from pipeline.stage import Crew
from pipeline.storage import Folder
from pipeline.store import IDS, Row, Solutions
from pipeline.weighing import Scales, WeighingTask
from shards.decoder import token_ids
from shards.runtime import Runner
from shards.spec import TYPICAL_BITS, Shard, Weight, result_key
from shards.tensors import Reader

TOKENS = 512


def losses_of(
    plan: Plan, rows: Sequence[np.ndarray], weights: Folder, solutions: Solutions, scratch: Folder, crew: Crew
) -> dict[str, dict[int, float]]:
    """The KL that each group adds: measured at one width, and in proportion to its error at the others."""
    solved = {part.span: solutions.get(part.span) for part in plan.parts if part.shard.has_results}
    if (kls := solutions.recall("sensitivity")) is None:
        kls = Scales(plan, weights, solutions, scratch, crew).weigh(SensitivityTask, _groups, first_tokens(rows, plan))
        solutions.remember("sensitivity", kls)
    losses = {}
    for part in plan.parts:
        for group, members in _groups(part.shard).items():
            predicted = solved[part.span].findings.predicted
            errors = {bits: sum(predicted[w.at(bits).label] for w in members) for bits in members[0].widths}
            losses[group] = {bits: kls[group] * error / (errors[TYPICAL_BITS] or 1) for bits, error in errors.items()}
    return losses


def first_tokens(rows: Sequence[np.ndarray], plan: Plan) -> list[np.ndarray]:
    assert plan.decoder is not None
    taken, room = [], plan.decoder.fixed_length or TOKENS
    for row in rows:
        taken += [row[:room]] * (room > 1)
        room -= len(row)
    return taken


def _groups(shard: Shard) -> dict[str, list[Weight]]:
    groups: dict[str, list[Weight]] = {}
    for weight in shard.weights:
        if weight.widths and weight.group:
            groups.setdefault(weight.group, []).append(weight)
    return groups


class SensitivityTask(WeighingTask):
    def changed(self, change: list[Weight], rows: list[Row], reader: Reader, context: Context) -> list[Row]:
        substitutes = {weight: self._restored(weight.typical) for weight in change}
        runner = Runner(self.shard.program, self.decoder, reader, context.device, False, substitutes)
        return self.through(runner, rows, context)

    def distance(self, expected: Row, actual: Row, context: Context) -> float:
        p, q = (row[self.decoder.output].reshape(-1, row[self.decoder.output].shape[-1]) for row in (expected, actual))
        found = compare(p, q, token_ids(expected[IDS][0])[1:], context.device.threads)
        return float(np.nan_to_num(found.mean_kl, nan=np.inf).clip(max=1e9)) * found.tokens / TOKENS

    def _restored(self, weight: Weight) -> np.ndarray:
        """What a stored candidate amounts to in the float graph, which is not equalized."""
        from shards.layout import layout
        from shards.packing import unpacked  # Numba is slow to import

        def read(part: str, owner: str) -> np.ndarray:
            return Reader(self.solutions).raw(self.tensors[result_key(part, owner)])

        W = unpacked(weight, {part: read(part, weight.label) for part in layout(weight)})
        for site in self.shard.sites:
            if any(other.name == weight.name for other in site.weights):
                W /= read("gains", site.activation).view(np.float32)[:, None]
            if site.producer == weight.name:
                W *= read("gains", site.activation).view(np.float32)
        return W
