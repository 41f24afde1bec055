"""How much quantizing each operator, alone, disturbs the model's output."""

from collections.abc import Mapping, Sequence

import numpy as np

from algorithms.metrics.fidelity import compare_outputs
from pipeline.choices.sensitivity_wave import SensitivityTask, SensitivityWave
from pipeline.data.samples import Rows, are_tensors, take_tokens
from pipeline.storage.store import recall, remember
from pipeline.workers.context import Context
from shards.activations import fake_quant
from shards.activations.fake_quant import Rounding
from shards.activations.outcome import ActivationOutcome
from shards.inputs.feeder import Batch, Microbatch, Values
from shards.runtime import Runner
from shards.solving import read_matrix
from shards.spec import Weight, result_key
from shards.tensors import Reader

POSITIONS, MOST_SAMPLES = 1024, 32
WORST = 1e9


def operators_by_harm(
    wave: SensitivityWave, outcome: ActivationOutcome, rows: Rows, ranges: Mapping[str, Sequence[float]]
) -> dict[str, float]:
    """The relative squared error that each quantized operator puts into the main output, the largest first."""
    if (harms := recall(wave.solved.solutions.folder, "operators")) is None:
        few = take_tokens(iter(rows[:MOST_SAMPLES]), POSITIONS) if are_tensors(rows) else wave.opening_rows(rows)
        sums = wave.measure(RoundingTask, lambda shard: fake_quant.roundings(shard, outcome, ranges), few)
        harms = {name: total / len(few) for name, total in sums.items()}
        remember(wave.solved.solutions.folder, "operators", harms)
    return dict(sorted(harms.items(), key=lambda entry: -entry[1]))


class RoundingTask(SensitivityTask):
    def changed(self, change: Rounding, batch: Batch, reader: Reader, context: Context) -> Batch:
        program, device = self.shard.program, context.device
        runner = Runner(fake_quant.exposed(program, change), self.feeder, reader, device)
        errors = [self._errors(change, runner.run(microbatch, list(change.ranges)).values) for microbatch in batch]
        batch = [each._replace(values=each.values | own) for each, own in zip(batch, errors, strict=True)]
        substitutes = self._rounded(change, reader)
        runner = Runner(fake_quant.disturbed(program, change), self.feeder, reader, device, substitutes=substitutes)
        return runner.run_all(batch, self.shard.gives)

    def distance(self, expected: Microbatch, actual: Microbatch, context: Context) -> float:
        name = self.feeder.output
        found = compare_outputs(name, expected.values[name], actual.values[name])
        return float(np.nan_to_num(found.noise / (found.energy or 1), nan=WORST).clip(max=WORST))

    def _errors(self, change: Rounding, values: Values) -> Values:
        grid, errors = change.config.grid, {}
        for name, span in change.ranges.items():
            is_smoothed = result_key("gains", name) in self.tensors
            gains = self.solved_bytes("gains", name).view(np.float32) if is_smoothed else np.float32(1)
            smoothed = values[name] / gains
            scale = grid.fit(*(span or (smoothed.min(initial=0), smoothed.max(initial=0))))
            errors[fake_quant.error_of(name)] = np.asarray((grid.rounded(smoothed, *scale) - smoothed) * gains)
        return errors

    def _rounded(self, change: Rounding, reader: Reader) -> dict[Weight, np.ndarray]:
        """A smoothed weight stays quantized when its activation returns to float, so its error is not counted."""
        if not (weight := change.weight) or not weight.linear or change.config.smooths:
            return {}
        W = read_matrix(weight, reader)
        return {weight: weight.linear.rounded(W, *weight.linear.fit_columns(W))}
