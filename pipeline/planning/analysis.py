"""What a job makes of its model's graphs. It is worked out once, from no weights, and is never changed."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from pipeline.job import ACTIVATION_METHODS, ACTIVATION_SETTINGS, Job, flag
from pipeline.models.feeders import tensor_feeder_of, token_feeder_of
from pipeline.models.source import Source
from pipeline.planning.mixed_precision import Mixer
from pipeline.targets import PORTABLE_BLOCKS, TARGETS
from shards import views
from shards.activations.config import ActivationConfig
from shards.activations.quantizer import ActivationQuantizer
from shards.errors import InputError
from shards.experts.mixture import Mixture
from shards.graph import last_token
from shards.graph.onnx_graph import copy_of, float_type_of, is_fed
from shards.graph.weight_uses import counted_tables
from shards.inputs.detect import embeddings_input
from shards.inputs.feeder import NO_INPUTS, Feeder
from shards.inputs.tensor_feeder import is_language_model
from shards.inventory import Inventory
from shards.passes import opsets, split_qkv
from shards.stitching import stitched_size
from shards.weight_selection import take_inventory
from shards.weights.quantizer import Quantizer


@dataclass(frozen=True, kw_only=True)
class Analysis:
    job: Job
    quantizer: Quantizer
    models: list[ir.Model]  # the graphs that are saved
    view: ir.Model  # the one that is cut and run
    inventory: Inventory
    mixer: Mixer | None
    makes_fp16: bool
    predicts_tokens: bool
    reads_rows: bool  # to calibrate or to choose on
    feeder: Feeder
    fellow_bytes: int  # of the graphs that go to OUTPUT in float

    @property
    def runs_model(self) -> bool:
        return self.reads_rows or self.job.validate

    @property
    def is_fp16(self) -> bool:
        """Whether the output is."""
        return self.makes_fp16 or self.inventory.float_type == ir.DataType.FLOAT16

    @property
    def rare_forms(self) -> list[str]:
        """Those in the graph that change where it is cut, or what is solved. Most graphs have none."""
        graph = self.view.graph
        forms = {
            "casts": any(use.matrix.dtype not in (None, use.dtype) for use in self.inventory.uses),
            "defaults": any(map(is_fed, graph.inputs)),
            "counted positions": counted_tables(graph),
            "no table": self.inventory.head and embeddings_input(graph),
            "last token": self.feeder.selections,
            "experts": self.quantizer.solves_experts and any(map(Mixture.of, graph)),
        }
        return [form for form, is_there in forms.items() if is_there]


def analyse(job: Job, source: Source) -> Analysis:
    quantizer = _quantizer(job)
    models = [quantizer.at_opset(model) for model in source.load()]
    opsets.check_opset(models[-1], job.opset)
    is_flat = views.is_flat(models)
    if job.mixed and is_flat:
        split_qkv.unfuse(models[0])
    view = models[0] if is_flat else views.flat_view([*map(copy_of, models)])

    float_type = float_type_of(view.graph)
    wants_fp16 = job.dtype == "fp16" or bool(source.built and source.built.becomes_fp16)
    makes_fp16 = wants_fp16 and float_type != ir.DataType.FLOAT16
    if makes_fp16 and (float_type != ir.DataType.FLOAT or not is_flat or any(view.graph.subgraphs())):
        raise InputError("--dtype fp16 needs one fp32 graph with no branches or loops. Export it as fp16 instead.")
    scale_type = np.dtype(np.float16) if makes_fp16 else None
    inventory = take_inventory(view.graph, [model.graph for model in models], quantizer, scale_type)
    if not inventory.weights:
        largest = max(inventory.float_weights, key=lambda weight: weight.bytes, default=None)
        cause = f"its largest tensor, {largest.name!r}, stays float: {largest.reason}" if largest else "no weights"
        raise InputError(f"The model has nothing to quantize ({cause}). Pass one with constant MatMul weights.")
    mixer = Mixer(job, inventory.weights.values()) if job.mixed else None

    reads_rows = job.calibrated or job.mixed or job.tuned or makes_fp16
    predicts = is_language_model(view.graph, inventory.head is not None, source.embedding_graph is not None)
    feeder = NO_INPUTS
    if reads_rows or job.validate:
        feeder = token_feeder_of(view, source) if predicts else tensor_feeder_of(view, source)
    if predicts and inventory.head:
        feeder = replace(feeder, selections=last_token.selections(view.graph, inventory.uses, inventory.head))
    _check_settings(job, inventory, predicts)
    return Analysis(
        job=job,
        quantizer=quantizer,
        models=models,
        view=view,
        inventory=inventory,
        mixer=mixer,
        makes_fp16=makes_fp16,
        predicts_tokens=predicts,
        reads_rows=reads_rows,
        feeder=feeder,
        fellow_bytes=sum(stitched_size(model, in_fp16=False) for model in source.fellows.values()),
    )


def _quantizer(job: Job) -> Quantizer:
    quantizer = Quantizer(
        method=job.method,
        bits=job.bits,
        head_bits=None if job.head_bits == "float" else job.head_bits,
        widths=job.widths,
        block_size=job.block_size,
        symmetric=job.symmetric,
        positive_scales=TARGETS[job.target].positive_scales,
        float_zeros=job.zero_points == "float",
        form="qdq" if job.format == "qdq" else "nbits",
        accuracy_level=job.accuracy_level,
        overrides=job.overrides,
    )
    if job.method not in ACTIVATION_METHODS:
        return quantizer
    own = {name: getattr(job, name) for name in ACTIVATION_SETTINGS}
    config = ActivationConfig(method=job.method, is_qdq=job.format == "qdq", symmetric=job.symmetric, **own)
    return ActivationQuantizer(**vars(quantizer), config=config)


def _check_settings(job: Job, inventory: Inventory, predicts_tokens: bool) -> None:
    """Refuse those that mean nothing to this model."""
    if job.mixed and not predicts_tokens:
        raise InputError("Widths are mixed by their cost to a language model's output head, and this is not one.")
    if job.head_bits == 4 and inventory.vocabulary is None:
        raise InputError(
            "--head-bits is for a token table and its output head, and the model has none. Use --override."
        )
    has_blocks = any(not weight.linear for weight in inventory.weights.values())
    if not has_blocks and job.block_size != TARGETS[job.target].choices.get("block_size", PORTABLE_BLOCKS)[0]:
        raise InputError(f"With --method {job.method}, no weight of this model is in blocks. Leave out --block-size.")
    check_limits(job, predicts_tokens)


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
