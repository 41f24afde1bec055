"""How much each weight's rounding costs the model's predictions, measured by a wave.

Batch 0 is the float model's. Each shard passes on every batch that it gets, and adds one for each of its own groups of
weights: batch 0 again, with only that group quantized. The last shard compares their logits with those of batch 0.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from algorithms.divergence import compare
from pipeline import costs
from pipeline.context import Context, arriving
from pipeline.fleet import Cost
from pipeline.plan import Plan
from pipeline.stage import Crew
from pipeline.storage import Folder
from pipeline.store import IDS, NUMBERS, Lane, Row, Solution, Solutions, in_batches
from shards.decoder import Decoder, token_ids
from shards.runtime import Runner
from shards.spec import Shard, Weight, result_key
from shards.tensors import Reader, Stored

TOKENS = 256
MEASURED_BITS = 4  # other widths cost in proportion to their weights' errors


def losses_of(
    plan: Plan, rows: Sequence[np.ndarray], weights: Folder, solutions: Solutions, scratch: Folder, crew: Crew
) -> dict[str, dict[int, float]]:
    """The KL that each group adds, at each of its widths."""
    solved = {part.span: solutions.get(part.span) for part in plan.parts if part.shard.has_results}
    if (kls := solutions.recall("sensitivity")) is None:
        kls = _measure(plan, rows, weights, solutions, solved, scratch, crew)
        solutions.remember("sensitivity", kls)
    losses = {}
    for part in plan.parts:
        for group, members in _groups(part.shard).items():
            predicted = solved[part.span].findings.predicted
            errors = {bits: sum(predicted[w.at(bits).label] for w in members) for bits in members[0].widths}
            losses[group] = {bits: kls[group] * error / (errors[MEASURED_BITS] or 1) for bits, error in errors.items()}
    return losses


def _measure(
    plan: Plan,
    rows: Sequence[np.ndarray],
    weights: Folder,
    solutions: Solutions,
    solved: Mapping[range, Solution],
    scratch: Folder,
    crew: Crew,
) -> dict[str, float]:
    assert plan.decoder is not None
    taken, room = [], plan.decoder.fixed_length or TOKENS
    for row in rows:
        taken += [row[:room]] * (room > 1)
        room -= len(row)
    lane, groups, tasks = Lane(scratch, 1), list[str](), []
    lane.fill([[row for batch in in_batches(taken) for row in batch]])
    for index, part in enumerate(plan.parts):
        lane = replace(lane, batches=1 + len(groups))
        groups += _groups(part.shard)
        cost = costs.shard_cost(part.shard, TOKENS * (1 + len(groups)), False, plan.load)
        tensors = solved[part.span].tensors if part.span in solved else {}
        places = weights, solutions, tensors, plan.decoder, lane, part is plan.parts[-1]
        tasks.append(
            SensitivityTask(f"shard {index}", replace(cost, memory=plan.worker_bytes), part.span, part.shard, *places)
        )
    kls = crew.run(
        "Weighing",
        tasks,
        lambda task: task.lane.discard(task.span.start),
        lambda task: task.lane.is_complete(task.span.start),
    )[-1]
    return dict(zip(groups, kls, strict=True))


def _groups(shard: Shard) -> dict[str, list[Weight]]:
    groups: dict[str, list[Weight]] = {}
    for weight in shard.weights:
        if weight.widths and weight.group:
            groups.setdefault(weight.group, []).append(weight)
    return groups


@dataclass(frozen=True)
class SensitivityTask:
    label: str
    cost: Cost
    span: range
    shard: Shard
    weights: Folder
    solutions: Solutions
    tensors: Mapping[str, Stored]
    decoder: Decoder
    lane: Lane
    is_last: bool
    in_wave: bool = True

    def run(self, context: Context) -> list[float]:
        outputs = self._outputs(context)
        if not self.is_last:
            for index, rows in enumerate(outputs):
                self.lane.put(self.span.stop, index, rows)
            return []
        expected = next(outputs)
        return [sum(self._kl(*pair, context) for pair in zip(expected, rows, strict=True)) for rows in outputs]

    def _kl(self, expected: Row, actual: Row, context: Context) -> float:
        p, q = (row[self.decoder.output].reshape(-1, row[self.decoder.output].shape[-1]) for row in (expected, actual))
        found = compare(p, q, token_ids(expected[IDS][0])[1:], context.device.threads)
        return float(np.nan_to_num(found.mean_kl, nan=np.inf).clip(max=1e9)) * found.tokens / TOKENS

    def _outputs(self, context: Context) -> Iterator[list[Row]]:
        reader, first = Reader(self.weights), None

        def through(runner: Runner, rows: list[Row]) -> list[Row]:
            context.check()
            return [runner.run(row[IDS], row, [IDS, NUMBERS, *self.shard.gives])[0] for row in rows]

        runner = Runner(self.shard.program, self.decoder, reader, context.device)
        with arriving(self.lane, self.span.start, context) as batches:
            for rows in batches:
                first = first or rows
                yield through(runner, rows)
        for members in _groups(self.shard).values():
            substitutes = {weight: self._restored(weight.at(MEASURED_BITS)) for weight in members}
            runner = Runner(self.shard.program, self.decoder, reader, context.device, False, substitutes)
            yield through(runner, first or [])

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
