"""How much quantizing each operator, alone, disturbs the model's output."""

from collections.abc import Mapping, Sequence

import numpy as np

from algorithms.metrics.fidelity import compare_outputs
from pipeline.choices.sensitivity_wave import SensitivityTask, SensitivityWave
from pipeline.data.batches import IDS
from pipeline.data.samples import Rows, are_tensors, take_tokens
from pipeline.storage.store import Row
from pipeline.workers.context import Context
from shards.activations import fake_quant
from shards.activations.fake_quant import Rounding
from shards.runtime import Runner
from shards.spec import Weight, result_key
from shards.tensors import Reader

POSITIONS, MOST_SAMPLES = 1024, 32
WORST = 1e9


def operators_by_harm(wave: SensitivityWave, rows: Rows, ranges: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """The relative squared error that each quantized operator puts into the main output, the largest first."""
    outcome = wave.plan.activations
    if outcome is None:  # a method for weights alone has no operator to return without solving again
        return {}
    if (harms := wave.solutions.recall("operators")) is None:
        quantized = outcome.integer_weights | outcome.quantized.keys()
        few = take_tokens(iter(rows[:MOST_SAMPLES]), POSITIONS) if are_tensors(rows) else wave.opening_rows(rows)
        sums = wave.weigh(RoundingTask, lambda shard: fake_quant.roundings(shard, quantized, ranges), few)
        harms = {name: total / len(few) for name, total in sums.items()}
        wave.solutions.remember("operators", harms)
    return dict(sorted(harms.items(), key=lambda entry: -entry[1]))


class RoundingTask(SensitivityTask):
    def changed(self, change: Rounding, rows: list[Row], reader: Reader, context: Context) -> list[Row]:
        program, device = self.shard.program, context.device
        runner = Runner(fake_quant.exposed(program, change), self.decoder, reader, device)
        rows = [row | self._errors(change, runner.run(row[IDS], row, list(change.ranges))[0]) for row in rows]
        substitutes = self._rounded(change.weight, reader)
        runner = Runner(fake_quant.disturbed(program, change), self.decoder, reader, device, substitutes=substitutes)
        return self.through(runner, rows, context)

    def distance(self, expected: Row, actual: Row, context: Context) -> float:
        name = self.decoder.output
        found = compare_outputs(name, expected[name], actual[name])
        return float(np.nan_to_num(found.noise / (found.energy or 1), nan=WORST).clip(max=WORST))

    def _errors(self, change: Rounding, values: Row) -> Row:
        assert self.shard.scheme is not None
        grid, errors = self.shard.scheme.grid, {}
        for name, span in change.ranges.items():
            is_smoothed = result_key("gains", name) in self.tensors
            gains = self.solved_bytes("gains", name).view(np.float32) if is_smoothed else np.float32(1)
            smoothed = values[name] / gains
            scale = grid.fit(*(span or (smoothed.min(initial=0), smoothed.max(initial=0))))
            errors[fake_quant.error_of(name)] = np.asarray((grid.rounded(smoothed, *scale) - smoothed) * gains)
        return errors

    def _rounded(self, weight: Weight | None, reader: Reader) -> dict[Weight, np.ndarray]:
        """A smoothed weight stays quantized when its activation returns to float, so its error is not counted."""
        from shards.solving import read_matrix  # Numba is slow to import

        if not weight or not weight.linear or (self.shard.scheme and self.shard.scheme.smooths):
            return {}
        W = read_matrix(weight, reader)
        return {weight: weight.linear.rounded(W, *weight.linear.fit_columns(W))}
