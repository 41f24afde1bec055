"""From a graph and the settings to shards and the shape of the output. No weight is read."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from pipeline import costs
from pipeline.costs import Workload
from pipeline.fleet import Cost
from pipeline.report import FloatWeight
from pipeline.settings import Job
from pipeline.source import Source
from shards.cutting import Cutter
from shards.decoder import Decoder
from shards.errors import InputError
from shards.interface import read_decoder
from shards.inventory import Precision, take_inventory
from shards.rewriting import rewrite
from shards.spec import Shard
from shards.stitching import stitched_size


@dataclass(frozen=True)
class Part:
    """A shard, the segments of the graph that it spans, and what it costs in a run from scratch."""

    span: range
    shard: Shard
    tokens_run: int
    cost: Cost


@dataclass(frozen=True)
class Plan:
    parts: list[Part]
    load: Workload
    decoder: Decoder | None  # None if the model is never run
    float_weights: list[FloatWeight]
    quantized: ir.Model  # its new initializers are empty until stitching
    result_keys: dict[str, str]
    output_bytes: int

    @property
    def worker_bytes(self) -> int:
        """The most that any task needs, leaving aside the whole-model check, which runs only if it fits."""
        needs = [part.cost.memory for part in self.parts]
        if self.load.gate_tokens:
            needs.append(costs.comparison_cost(self.parts[-1].shard, self.load).memory)
        return max(needs)

    def work_bytes(self, workers: int) -> int:
        """The work store at its fullest: solutions, with either activations or the stitched copy."""
        carried = max(costs.carried_bytes(part.shard) for part in self.parts[:-1] or self.parts)
        activations = carried * (self.load.calibration_tokens + self.load.gate_tokens) * (workers + 1)
        return self.output_bytes + max(activations, self.output_bytes + carried * self.load.gate_tokens * (workers + 2))


class Planner:
    """Good for one plan, since planning rewrites its copy of the graph."""

    def __init__(self, job: Job, source: Source) -> None:
        self._job = job
        self._model = source.load()
        head_bits = None if job.head_bits == "float" else job.head_bits
        self._inventory = take_inventory(
            self._model.graph, Precision(job.bits, head_bits, job.block_size, job.symmetric)
        )
        if not self._inventory.weights:
            largest = max(self._inventory.skipped, key=lambda weight: weight.bytes, default=None)
            cause = f"its largest tensor, {largest.name!r}, stays float: {largest.reason}" if largest else "no weights"
            raise InputError(f"The model has nothing to quantize ({cause}). Pass one with constant MatMul weights.")
        self.vocabulary = self._inventory.vocabulary
        self.decoder = None
        if job.calibrated or job.validate:
            limit = source.setting("context_length", "max_position_embeddings", "n_positions")
            self.decoder = read_decoder(self._model.graph, source.setting("head_size", "head_dim"), limit)
        if job.validate and self._inventory.head is None:
            raise InputError(
                "The model has no output head to predict tokens, so it cannot be validated. Use --no-validate."
            )

    def plan(self, load: Workload, memory: int, solved: Collection[range] = ()) -> Plan:
        """A shard is a layer, halved until it fits `memory`, and as an earlier run halved it if that was `solved`."""
        cutter = Cutter(self._model, self._inventory, self._job.calibrated)
        layers = cutter.layers()

        def parts_of(span: range) -> Iterator[Part]:
            shard = cutter.shard(span)
            is_last = span.stop == layers[-1].stop
            tokens = (0 if is_last else load.gate_tokens) + (
                0 if is_last and not shard.sites else load.calibration_tokens
            )
            cost = costs.shard_cost(shard, tokens, True, load)
            begun = any(other.start in span and other.stop <= span.stop for other in solved)
            if span in solved or len(span) == 1 or (cost.memory <= memory and not begun):
                yield Part(span, shard, tokens, cost)
            else:
                yield from parts_of(span[: len(span) // 2])
                yield from parts_of(span[len(span) // 2 :])

        parts = [part for layer in layers for part in parts_of(layer)]
        keys = rewrite(self._model, self._inventory, [part.shard for part in parts], self._job.accuracy_level)
        skipped = [FloatWeight(**vars(weight)) for weight in self._inventory.skipped]
        return Plan(parts, load, self.decoder, skipped, self._model, keys, stitched_size(self._model))
