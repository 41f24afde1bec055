"""Cut an analysed model into shards, and rewrite it into the quantized graph. No weight is read."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from pipeline.planning import costs
from pipeline.planning.analysis import Analysis
from pipeline.planning.costs import Workload
from pipeline.planning.mixed_precision import Widths
from pipeline.planning.naming import file_cap
from pipeline.workers.resources import Cost
from shards.activations.calibrated import Calibrated
from shards.activations.outcome import ActivationOutcome
from shards.cutting import Cutter
from shards.inputs.feeder import Feeder
from shards.inventory import FloatWeight
from shards.rewriting import Draft
from shards.spec import Shard, Step
from shards.stitching import stitched_size


@dataclass(frozen=True)
class PlannedShard:
    """A shard, the segments of the graph that it spans, and what it costs in a run from scratch."""

    span: range
    shard: Shard
    tokens_run: int
    cost: Cost
    steps: tuple[Step, ...] = ()  # in the sequential schedule


@dataclass(frozen=True)
class Plan:
    analysis: Analysis
    parts: list[PlannedShard]
    load: Workload
    shard_memory: int  # what shards are cut to fit
    float_weights: list[FloatWeight]
    output_bytes: int
    data_files: int

    @property
    def feeder(self) -> Feeder:
        return self.analysis.feeder

    @property
    def worker_bytes(self) -> int:
        """The most that any task needs, leaving aside the whole-model check, which runs only if it fits."""
        needs = [part.cost.memory for part in self.parts]
        if self.load.gate_tokens:
            needs.append(costs.comparison_cost(self.parts[-1].shard, self.load).memory)
        return max(needs)


@dataclass(frozen=True)
class Rewritten:
    """The quantized graphs. Their new initializers are empty until stitching."""

    models: list[ir.Model]
    result_keys: dict[str, str]  # that of the solved tensor for each new initializer
    float_weights: list[FloatWeight]
    activations: ActivationOutcome | None  # with a method that quantizes them
    size: int


def make_plan(analysis: Analysis, load: Workload, memory: int, solved: Collection[range] = ()) -> Plan:
    """That of the job's first solve. With mixed precision, it solves every width, and foresees the choice."""
    is_sequential = analysis.job.schedule == "sequential" and not analysis.mixer
    widths = analysis.mixer.foreseen() if analysis.mixer else {}
    parts = cut(analysis, load, memory, solved, widths, is_sequential)
    foreseen = rewrite(analysis, parts)
    files = min(-(-foreseen.size // file_cap(analysis.job, foreseen.size)), len(foreseen.result_keys))
    return Plan(analysis, parts, load, memory, foreseen.float_weights, foreseen.size + analysis.fellow_bytes, files)


def cut(
    analysis: Analysis, load: Workload, memory: int, solved: Collection[range], widths: Widths, is_sequential: bool
) -> list[PlannedShard]:
    """A shard is a layer, cut in two until it fits `memory`, and as an earlier run cut it if that was `solved`."""
    cutter = Cutter(
        analysis.view,
        analysis.inventory.at_widths(widths, alone=is_sequential),
        analysis.quantizer,
        foldable=analysis.view is analysis.models[0],
        peak_tracked=analysis.is_fp16 and analysis.reads_rows and analysis.quantizer.tracks_peaks,
        selections=analysis.feeder.selections,
        solves_experts=analysis.quantizer.solves_experts and not is_sequential,
    )
    layers = cutter.layers()

    def parts_of(span: range) -> Iterator[PlannedShard]:
        shard, tokens = cutter.shard(span), load.calibration_tokens + load.gate_tokens
        if span.stop == layers[-1].stop:  # the head's Hessian is of its input, so it need not be run
            tokens = load.calibration_tokens if shard.peak_tracked or shard.needs_ranges else 0
        steps = tuple(cutter.steps(span, shard)) if is_sequential else ()
        cost = costs.sequential_cost(shard, steps, load) if steps else costs.shard_cost(shard, tokens, True, load)
        begun = any(other.start in span and other.stop <= span.stop for other in solved)
        if span in solved or len(span) == 1 or (cost.memory <= memory and not begun):
            yield PlannedShard(span, shard, tokens, cost, steps)
        else:
            yield from parts_of(span[: len(span) // 2])
            yield from parts_of(span[len(span) // 2 :])

    return [part for layer in layers for part in parts_of(layer)]


def rewrite(analysis: Analysis, parts: Sequence[PlannedShard], calibrated: Calibrated | None = None) -> Rewritten:
    """Until activations are `calibrated`, a graph that quantizes them holds stand-ins for their scales."""
    quantizer, inventory = analysis.quantizer, analysis.inventory
    drafts = [Draft.of(model, inventory.weights, quantizer.other_products) for model in analysis.models]
    outcome = quantizer.rewrite(drafts, inventory, [part.shard for part in parts], calibrated)
    models = [draft.editor.model for draft in drafts]
    keys = {name: key for draft in drafts for name, key in draft.editor.result_keys.items()}
    floats = [*inventory.float_weights, *(outcome.float_weights.values() if outcome else ())]
    return Rewritten(models, keys, floats, outcome, sum(stitched_size(model, analysis.makes_fp16) for model in models))
