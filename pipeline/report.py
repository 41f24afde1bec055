"""The content of `report.json`. It holds no path, URL or calibration text, since it travels with the model."""

import math
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

REPORT_FILE = "report.json"
CalibrationData = Literal["the user's data", "built-in text", "seeded random tokens"]
GateData = Literal[
    "held-out calibration rows", "validation data", "held-back built-in text", "seeded random tokens", "tuning rows"
]


def finite(value: float) -> float | None:
    """A figure as JSON can hold it."""
    return value if math.isfinite(value) else None


class Section(BaseModel):
    model_config = ConfigDict(defer_build=True)


class File(Section):
    bytes: int
    xxh128: str


class FloatWeight(Section):
    name: str
    shape: tuple[int, ...]
    bytes: int
    reason: str


class WeightResult(Section):
    """An error is the squared error of the weight's output over its squared size, on tuning tokens, if any."""

    bits: int
    block_size: int
    parameters: int
    error: float | None = None
    rounding_error: float | None = None  # what plain rounding would have left


class ShardResult(Section):
    weights: list[str]
    results: dict[str, WeightResult] = {}
    tokens: dict[str, int]
    expert_tokens: dict[str, list[int]] = {}  # for each weight of an MoE node, those that were routed to each expert
    rounded: dict[str, str]
    seconds: float
    resumed: bool


class Tokens(Section):
    rows: int
    tokens: int  # 0 if the rows are samples of tensors
    sources: dict[CalibrationData, int] = {}  # of calibration's tokens


class Mix(Section):
    """What mixed precision chose."""

    mean_bits: float
    tuning_kl: float | None = None  # with --target-kl


class FloatNode(Section):
    name: str
    operator: str
    reason: str


class Smoothing(Section):
    """`error` is what rounding the activation adds to a typical tuning token's output, whether or not it is rounded."""

    strength: float
    error: float


class Activations(Section):
    """What a method that quantizes activations did with them."""

    type: str
    integer_share: float  # of the multiplications by weights, for one token or pixel each, without the head's
    operators: dict[str, int]  # how many of each take quantized activations
    float_nodes: list[FloatNode]  # that could have
    weight_only: dict[str, str] = {}  # quantized weights that multiply a float activation, with the reason
    smoothing: dict[str, Smoothing] = {}  # by weight


class Trial(Section):
    """`loss` is a share of the float model's score. Both are null if they are not finite."""

    number: int
    float_operators: int
    score: float | None
    loss: float | None
    bytes: int
    met: bool


class AccuracyTuning(Section):
    """What tuning to labels or a metric tried. The best trial is first, and is the one that was validated."""

    measure: Literal["accuracy", "metric"]
    float_score: float
    max_loss: float
    trials: list[Trial]
    returned: dict[str, float]  # to float, each with the relative squared error that it alone put into the output


class TaskSpan(Section):
    """One task on one worker, in seconds since the run began."""

    worker: int
    stage: str
    task: str
    start: float
    end: float


class ShardCheck(Section):
    """A shard's relative squared error on probe inputs, as its solve predicted it and as the stitched files give it."""

    shard: int
    predicted: float
    measured: float | None
    passed: bool


class Generation(Section):
    """Greedy text after a built-in prompt. `original` is null if the float model was too large to load whole."""

    prompt: str
    original: str | None
    quantized: str


class Outputs(Section):
    """The figures of a model that is not a language model. A signal-to-noise ratio is null if it is not finite."""

    name: str  # of the main output
    samples: int
    snr_db: float | None
    variation_snr_db: float | None = None  # of its changes from one input to the next
    min_snr_db: float
    other_snr_db: dict[str, float | None] = {}
    accuracy: float | None = None  # with --labels
    float_accuracy: float | None = None


class Predictions(Section):
    """How far a language model is from its float original on one set of rows. A figure is null if it is not finite."""

    data: GateData
    tokens: int
    kl: float | None
    kl_standard_error: float | None = None
    kl_p99: float | None = None  # the tail: one token in a hundred is further off than this
    max_kl: float
    top1_agreement: float
    perplexity: float | None
    float_perplexity: float | None


class Validation(Predictions):
    """Its own figures are of the set that failed or, if none did, of the first: the user's, where there is data."""

    passed: bool
    failure: str | None
    decode_check: str
    decode_kl: float | None  # null if the model has no cache to step with
    processor: str
    onnxruntime: str
    shard_checks: list[ShardCheck] = []
    generations: list[Generation] = []
    sets: list[Predictions] = []  # every set of rows that was judged
    outputs: Outputs | None = None  # in place of the tokens, the KL and the perplexities


class Report(Section):
    format_version: int = 1
    shardquant: str
    job_key: str
    status: Literal["passed", "unvalidated", "failed"]
    settings: dict[str, Any]
    source_bytes: int
    output_bytes: int
    seconds: float
    calibration: Tokens | None
    tuning: Tokens | None = None  # those of the calibration rows that were held back
    validation: Validation | None
    shards: list[ShardResult]
    float_weights: list[FloatWeight]
    mix: Mix | None = None
    accuracy_tuning: AccuracyTuning | None = None
    activations: Activations | None = None
    timeline: list[TaskSpan] = []
    kept_in_fp32: list[str] = []
    fp16_overflows: dict[str, float] = {}
    files: dict[str, File]
    found_in_place: list[str] = []  # those of the files that were in OUTPUT already, and so remain their owner's
    seal: str | None = None  # the digest of report.json with null here
