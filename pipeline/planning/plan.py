"""From a graph and the settings to shards and the shape of the output. No weight is read."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from pipeline.job import ACTIVATION_METHODS, ACTIVATION_SETTINGS, Job, flag
from pipeline.models.source import Source
from pipeline.planning import costs
from pipeline.planning.costs import Workload
from pipeline.planning.mixed_precision import Mixer
from pipeline.planning.naming import file_cap
from pipeline.report import FloatWeight
from pipeline.targets import PORTABLE_BLOCKS, TARGETS
from pipeline.workers.resources import Cost
from shards import views
from shards.activations.calibrated import Calibrated
from shards.activations.config import Scheme
from shards.activations.rewrite import ActivationRewriter, Outcome, check_operators
from shards.cutting import Cutter
from shards.errors import InputError
from shards.graph.last_token import selections
from shards.graph.onnx_graph import is_fed, is_standard, stored
from shards.graph.weight_uses import counted_tables
from shards.inputs.caches import Heads
from shards.inputs.detect import embeddings_input, read_decoder
from shards.inputs.tensor_feeds import is_language_model, read_signature
from shards.inputs.token_feeds import Decoder
from shards.inventory import Precision, take_inventory
from shards.passes import opsets
from shards.passes.split_qkv import unfuse
from shards.rewriting import rewrite
from shards.spec import Shard, Step
from shards.stitching import stitched_size

SHORTEST_LIMIT = 8  # a smaller table holds something else, such as the kinds of token


@dataclass(frozen=True)
class Part:
    """A shard, the segments of the graph that it spans, and what it costs in a run from scratch."""

    span: range
    shard: Shard
    tokens_run: int
    cost: Cost
    steps: tuple[Step, ...] = ()  # in the sequential schedule


@dataclass(frozen=True)
class Plan:
    parts: list[Part]
    load: Workload
    decoder: Decoder | None  # None if the model is never run
    float_weights: list[FloatWeight]
    quantized: list[ir.Model]  # their new initializers are empty until stitching
    result_keys: dict[str, str]
    output_bytes: int
    file_cap: int
    activations: Outcome | None = None  # with a method that quantizes them

    @property
    def worker_bytes(self) -> int:
        """The most that any task needs, leaving aside the whole-model check, which runs only if it fits."""
        needs = [part.cost.memory for part in self.parts]
        if self.load.gate_tokens:
            needs.append(costs.comparison_cost(self.parts[-1].shard, self.load).memory)
        return max(needs)


class Planner:
    """Good for one plan, since planning rewrites its copy of the graph."""

    def __init__(self, job: Job, source: Source, widths: Mapping[str, int] | None = None) -> None:
        """`widths` are what mixed precision has chosen."""
        self._job, self.scheme = job, scheme_of(job)
        if self.scheme:
            check_operators(self.scheme)
        self._models = self._load(source)
        opsets.check_opset(self._models[-1], job.opset)
        self._is_flat = views.is_flat(self._models)
        if job.mixed and self._is_flat:
            unfuse(self._models[0])
        self._view = self._models[0] if self._is_flat else views.flat_view(self._load(source))
        self.float_type = _float_type(self._view.graph)
        self.makes_fp16 = job.dtype == "fp16" and self.float_type != ir.DataType.FLOAT16
        self.is_half = self.makes_fp16 or self.float_type == ir.DataType.FLOAT16
        if self.makes_fp16 and (
            self.float_type != ir.DataType.FLOAT or not self._is_flat or any(self._view.graph.subgraphs())
        ):
            raise InputError("--dtype fp16 needs one fp32 graph with no branches or loops. Export it as fp16 instead.")
        precision = Precision(
            job.bits, None if job.head_bits == "float" else job.head_bits, job.block_size, job.symmetric,
            "qdq" if job.format == "qdq" else "nbits",
            np.dtype(np.float16) if self.makes_fp16 else None, TARGETS[job.target].positive_scales,
            job.zero_points == "float", job.overrides, job.widths, self.scheme,
        )  # fmt: skip
        self._inventory = take_inventory(self._view.graph, [model.graph for model in self._models], precision)
        if not self._inventory.weights:
            largest = max(self._inventory.skipped, key=lambda weight: weight.bytes, default=None)
            cause = f"its largest tensor, {largest.name!r}, stays float: {largest.reason}" if largest else "no weights"
            raise InputError(f"The model has nothing to quantize ({cause}). Pass one with constant MatMul weights.")
        self.is_sequential = job.schedule == "sequential" and (widths is not None or not job.mixed)
        self.mixer = Mixer(job, self._inventory.weights.values()) if job.mixed else None
        if self.mixer:
            self._inventory.choose(widths or self.mixer.foreseen(), alone=self.is_sequential)
        self.vocabulary = self._inventory.vocabulary
        self.decoder = None
        self.reads_rows = job.calibrated or job.mixed or job.tuned or self.makes_fp16
        head = self._inventory.head
        self.predicts = is_language_model(self._view.graph, head is not None, source.embedding_graph is not None)
        self._selections = selections(self._view.graph, self._inventory.uses, head) if head and self.predicts else ()
        if self.reads_rows or job.validate:
            decoder = (decoder_of if self.predicts else signature_of)(self._view, source)
            self.decoder = replace(decoder, selections=self._selections)
        self.rare_forms = self._rare_forms()
        self._check_settings()

    def _check_settings(self) -> None:
        """Refuse those that mean nothing to this model."""
        job = self._job
        if job.mixed and not self.predicts:
            raise InputError("Widths are mixed by their cost to a language model's output head, and this is not one.")
        if job.head_bits == 4 and self.vocabulary is None:
            raise InputError(
                "--head-bits is for a token table and its output head, and the model has none. Use --override."
            )
        has_blocks = any(not weight.linear for weight in self._inventory.weights.values())
        if not has_blocks and job.block_size != TARGETS[job.target].choices.get("block_size", PORTABLE_BLOCKS)[0]:
            raise InputError(
                f"With --method {job.method}, no weight of this model is in blocks. Leave out --block-size."
            )
        check_limits(job, self.predicts)

    def _rare_forms(self) -> list[str]:
        graph, inventory = self._view.graph, self._inventory
        forms = {
            "casts": any(use.matrix.dtype not in (None, use.dtype) for use in inventory.uses),
            "defaults": any(map(is_fed, graph.inputs)),
            "counted positions": counted_tables(graph),
            "no table": inventory.head and embeddings_input(graph),
            "last token": self._selections,
        }
        return [form for form, is_there in forms.items() if is_there]

    def plan(
        self, load: Workload, memory: int, solved: Collection[range] = (), calibrated: Calibrated | None = None
    ) -> Plan:
        """A shard is a layer, halved until it fits `memory`, and as an earlier run halved it if that was `solved`.

        Until activations are `calibrated`, a graph that quantizes them holds stand-ins for their scales.
        """
        job, scheme = self._job, self.scheme
        float_type = self.float_type or ir.DataType.FLOAT
        rewriter = scheme and ActivationRewriter(scheme, self._inventory, job.overrides, float_type, calibrated)
        ranged = rewriter.ranged(self._view.graph) if rewriter else {}
        peak_tracked = self.is_half and self.reads_rows and not scheme
        cutter = Cutter(
            self._view, self._inventory, job.method, self._is_flat, peak_tracked, scheme, ranged, self._selections
        )
        layers = cutter.layers()

        def parts_of(span: range) -> Iterator[Part]:
            shard = cutter.shard(span)
            is_last = span.stop == layers[-1].stop
            tokens = (0 if is_last else load.gate_tokens) + (
                load.calibration_tokens if shard.peak_tracked or (scheme and shard.measures) or not is_last else 0
            )
            steps = tuple(cutter.steps(span, shard)) if self.is_sequential else ()
            cost = costs.sequential_cost(shard, steps, load) if steps else costs.shard_cost(shard, tokens, True, load)
            begun = any(other.start in span and other.stop <= span.stop for other in solved)
            if span in solved or len(span) == 1 or (cost.memory <= memory and not begun):
                yield Part(span, shard, tokens, cost, steps)
            else:
                yield from parts_of(span[: len(span) // 2])
                yield from parts_of(span[len(span) // 2 :])

        parts = [part for layer in layers for part in parts_of(layer)]
        shards, keys = [part.shard for part in parts], dict[str, str]()
        for model in self._models:
            prefix = "" if model is self._models[-1] else views.ENCODER
            then = partial(rewriter.rewrite, model, prefix=prefix) if rewriter else None
            keys |= rewrite(model, self._inventory.to_rewrite, shards, job.accuracy_level, then)
        outcome = rewriter.finish() if rewriter else None
        skipped = [FloatWeight(**vars(weight)) for weight in self._inventory.skipped]
        size = sum(stitched_size(model, self.makes_fp16) for model in self._models)
        return Plan(parts, load, self.decoder, skipped, self._models, keys, size, file_cap(job, size), outcome)

    def _load(self, source: Source) -> list[ir.Model]:
        job, models = self._job, source.load()
        if self.scheme:
            models = [opsets.at_least(model, self.scheme.opset) for model in models]
        widths = [job.bits, *(entry.bits for entry in job.overrides if entry.bits)]
        has_blocks = not self.scheme or self.scheme.smooths or min(widths) < 8 or job.head_bits == 4
        return [opsets.ready_for_qdq(m, min(widths)) for m in models] if job.format == "qdq" and has_blocks else models


def scheme_of(job: Job) -> Scheme | None:
    if job.method not in ACTIVATION_METHODS:
        return None
    own = {name: getattr(job, name) for name in ACTIVATION_SETTINGS}
    return Scheme(method=job.method, is_qdq=job.format == "qdq", symmetric=job.symmetric, **own)


def check_limits(job: Job, predicts_tokens: bool) -> None:
    """The gate cannot hold a limit on a figure that this model lacks."""
    if predicts_tokens and job.labels:
        raise InputError("--labels is for classifiers, and this is a language model. Use --target-kl.")
    for name in job.stricter_limits:
        if predicts_tokens and name != "max_kl":
            raise InputError(f"{flag(name)} is not for language models, which are judged by their KL. Use --max-kl.")
        if not predicts_tokens and name == "max_kl":
            raise InputError(
                "--max-kl is for models that predict tokens from tokens. Use --min-snr or --min-agreement."
            )


def decoder_of(view: ir.Model, source: Source) -> Decoder:
    limit = _length_limit(view, source, "context_length", "max_position_embeddings", "n_positions")
    start = source.setting("decoder_start_token_id")
    return read_decoder(view.graph, _heads(source), limit, start, can_embed=source.embedding_graph is not None)


def signature_of(view: ir.Model, source: Source) -> Decoder:
    limit = _length_limit(view, source, "max_position_embeddings", "max_target_positions")
    return read_signature(view.graph, _heads(source), limit)


def _heads(source: Source) -> Heads:
    count = source.setting("num_key_value_heads", "num_attention_heads", "n_head")
    return Heads(source.setting("head_size", "head_dim"), count)


def _length_limit(view: ir.Model, source: Source, *keys: str) -> int | None:
    """Counted positions start after the padding token's id, so the config's figure is too high for them."""
    pad = source.setting("pad_token_id")
    counted = [stored(table).shape[0] - (1 if pad is None else pad) - 1 for table in counted_tables(view.graph)]
    limits = [source.setting(*keys), *(limit for limit in counted if limit >= SHORTEST_LIMIT)]
    return min(filter(None, limits), default=None)


def _float_type(graph: ir.Graph) -> ir.DataType | None:
    """That in which the largest float tensor is used: after any Cast of it, or of the rows looked up in it."""
    floats = {v: v.const_value for v in graph.initializers.values() if v.const_value is not None}
    floats = {value: tensor for value, tensor in floats.items() if tensor.dtype.is_floating_point()}
    if not floats:
        return None
    value = max(floats, key=lambda value: floats[value].size)
    dtype = floats[value].dtype
    while (readers := value.consumers()) and is_standard(readers[0], "Cast", "Gather", "Identity", "Transpose"):
        value, dtype = readers[0].outputs[0], ir.DataType(readers[0].attributes.get_int("to", dtype))
    return dtype
