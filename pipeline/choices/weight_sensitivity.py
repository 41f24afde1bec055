"""How much each weight's rounding costs the model's predictions."""

import numpy as np

from algorithms.metrics.divergence import compare
from pipeline.choices.sensitivity_wave import SensitivityTask, SensitivityWave
from pipeline.data.samples import Rows
from pipeline.planning.costs import SENSITIVITY_TOKENS
from pipeline.storage.store import recall, remember
from pipeline.workers.context import Context
from shards.inputs.feeder import Batch, Microbatch
from shards.inputs.token_feeder import token_ids
from shards.packing import unpacked
from shards.runtime import Runner
from shards.spec import TYPICAL_BITS, Shard, Weight
from shards.tensors import Reader
from shards.weights.layout import layout


def losses_of(wave: SensitivityWave, rows: Rows) -> dict[str, dict[int, float]]:
    """The KL that each group adds: measured at one width, and in proportion to its error at the others."""
    if (kls := recall(wave.solved.solutions.folder, "sensitivity")) is None:
        kls = wave.measure(WeightSensitivityTask, _groups, wave.opening_rows(rows))
        remember(wave.solved.solutions.folder, "sensitivity", kls)
    losses = {}
    for part in wave.plan.parts:
        for group, members in _groups(part.shard).items():
            predicted = wave.solved.shards[part.span].solve_log.predicted
            errors = {bits: sum(predicted[w.at(bits).label] for w in members) for bits in members[0].widths}
            losses[group] = {bits: kls[group] * error / (errors[TYPICAL_BITS] or 1) for bits, error in errors.items()}
    return losses


def _groups(shard: Shard) -> dict[str, list[Weight]]:
    groups: dict[str, list[Weight]] = {}
    for weight in shard.weights:
        if weight.widths and weight.group:
            groups.setdefault(weight.group, []).append(weight)
    return groups


class WeightSensitivityTask(SensitivityTask):
    def changed(self, change: list[Weight], batch: Batch, reader: Reader, context: Context) -> Batch:
        substitutes = {weight: self._restored(weight.typical) for weight in change}
        runner = Runner(self.shard.program, self.feeder, reader, context.device, substitutes=substitutes)
        return runner.run_all(batch, self.shard.gives)

    def distance(self, expected: Microbatch, actual: Microbatch, context: Context) -> float:
        logits = (microbatch.values[self.feeder.output] for microbatch in (expected, actual))
        p, q = (each.reshape(-1, each.shape[-1]) for each in logits)
        found = compare(p, q, token_ids(expected.samples[0])[1:], context.device.threads)
        return float(np.nan_to_num(found.mean_kl, nan=np.inf).clip(max=1e9)) * found.tokens / SENSITIVITY_TOKENS

    def _restored(self, weight: Weight) -> np.ndarray:
        """What a stored candidate amounts to in the float graph, which is not equalized."""
        W = unpacked(weight, {part: self.solved_bytes(part, weight.label) for part in layout(weight)})
        for experts in self.shard.experts:
            if experts.weights[0].name == weight.name:
                W /= self.solved_bytes("gains", experts.activation).view(np.float32)[:, None]
        for site in self.shard.sites:
            if any(other.name == weight.name for other in site.weights):
                W /= self.solved_bytes("gains", site.activation).view(np.float32)[:, None]
            if site.producer == weight.name:
                W *= self.solved_bytes("gains", site.activation).view(np.float32)
        return W
