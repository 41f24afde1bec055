"""How much each weight's rounding costs the model's predictions."""

import numpy as np

from algorithms.divergence import compare
from pipeline.choices.weighing import TOKENS, Weigher, WeighingTask
from pipeline.data.batches import IDS, Row
from pipeline.data.samples import Rows
from pipeline.workers.context import Context
from shards.decoder import token_ids
from shards.runtime import Runner
from shards.spec import TYPICAL_BITS, Shard, Weight
from shards.tensors import Reader


def losses_of(weigher: Weigher, rows: Rows) -> dict[str, dict[int, float]]:
    """The KL that each group adds: measured at one width, and in proportion to its error at the others."""
    if (kls := weigher.solutions.recall("sensitivity")) is None:
        kls = weigher.weigh(SensitivityTask, _groups, weigher.opening_rows(rows))
        weigher.solutions.remember("sensitivity", kls)
    losses = {}
    for part in weigher.plan.parts:
        for group, members in _groups(part.shard).items():
            predicted = weigher.solved[part.span].findings.predicted
            errors = {bits: sum(predicted[w.at(bits).label] for w in members) for bits in members[0].widths}
            losses[group] = {bits: kls[group] * error / (errors[TYPICAL_BITS] or 1) for bits, error in errors.items()}
    return losses


def _groups(shard: Shard) -> dict[str, list[Weight]]:
    groups: dict[str, list[Weight]] = {}
    for weight in shard.weights:
        if weight.widths and weight.group:
            groups.setdefault(weight.group, []).append(weight)
    return groups


class SensitivityTask(WeighingTask):
    def changed(self, change: list[Weight], rows: list[Row], reader: Reader, context: Context) -> list[Row]:
        substitutes = {weight: self._restored(weight.typical) for weight in change}
        runner = Runner(self.shard.program, self.decoder, reader, context.device, substitutes=substitutes)
        return self.through(runner, rows, context)

    def distance(self, expected: Row, actual: Row, context: Context) -> float:
        p, q = (row[self.decoder.output].reshape(-1, row[self.decoder.output].shape[-1]) for row in (expected, actual))
        found = compare(p, q, token_ids(expected[IDS][0])[1:], context.device.threads)
        return float(np.nan_to_num(found.mean_kl, nan=np.inf).clip(max=1e9)) * found.tokens / TOKENS

    def _restored(self, weight: Weight) -> np.ndarray:
        """What a stored candidate amounts to in the float graph, which is not equalized."""
        from shards.layout import layout
        from shards.packing import unpacked  # Numba is slow to import

        W = unpacked(weight, {part: self.solved_bytes(part, weight.label) for part in layout(weight)})
        for site in self.shard.sites:
            if any(other.name == weight.name for other in site.weights):
                W /= self.solved_bytes("gains", site.activation).view(np.float32)[:, None]
            if site.producer == weight.name:
                W *= self.solved_bytes("gains", site.activation).view(np.float32)
        return W
