"""The one settings model behind the flags, the YAML file and the Python call."""

import os
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol, get_args

from pydantic import BeforeValidator, ByteSize, ConfigDict, Field, ValidationError, model_validator
from pydantic.dataclasses import dataclass
from pydantic.fields import FieldInfo
from pydantic_core import ArgsKwargs

from algorithms.methods.registry import METHODS
from pipeline.redaction import redacted
from pipeline.streams import Stream
from pipeline.targets import TARGETS
from shards.errors import InputError
from shards.weights.overrides import Override

DEFAULT_TOKENS = 32_768
DEFAULT_SEQ_LEN = 512
GATE_TOKENS = 4096  # in each set of rows
MAX_KL = 0.4
MAX_LOSS, MAX_TRIALS = 0.01, 12
DEFAULT_SAMPLES, GATE_SAMPLES = 128, 64  # for a model that is not a language model
GATE_SETTINGS = ("validation", "max_kl", "min_snr", "min_agreement")
# A switch's other spelling, as a flag and in a job file.
OPPOSITES = {"symmetric": "asymmetric", "validate": "no_validate", "per_channel": "per_tensor"}
ACTIVATION_METHODS = tuple(name for name, method in METHODS.items() if method.activations)
# The methods that each setting is for.
ACTIVATION_SETTINGS = {
    "activations": ("smoothquant", "static"),
    "weight_type": ACTIVATION_METHODS,
    "per_channel": ACTIVATION_METHODS,
    "ranges": ("static",),
    "percentile": ("static",),
    "strength": ("smoothquant",),
    "operators": ("static", "dynamic"),
}


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class DataReader(Protocol):
    """As onnxruntime's CalibrationDataReader."""

    def get_next(self) -> Mapping[str, Any] | None: ...


def _as_data(value: Any) -> Any:
    value = _path_as_text(value)
    is_stream = isinstance(value, Iterable) and not isinstance(value, Mapping | bytes) and not hasattr(value, "dtype")
    if not (value is None or is_stream or hasattr(value, "get_next")) or (isinstance(value, str | list) and not value):
        raise ValueError("give a location, an iterable of feed dictionaries, or an object with get_next()")
    return value if isinstance(value, str | list | Stream | None) else Stream(value)


def _as_choice(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return int(value) if value.isdecimal() else value.lower()


def _as_names(value: Any) -> Any:
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, list | tuple) or not all(isinstance(entry, str) for entry in entries):
        return value
    return sorted({name.strip() for entry in entries for name in entry.split(",")})


def _as_entries(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [f"{pattern}:{settings}" for pattern, settings in value.items()]
    return [value] if isinstance(value, str) else value


if TYPE_CHECKING:
    MethodName = str
    Data = str | Iterable[Mapping[str, Any] | str] | DataReader
else:
    Data = Annotated[Any, BeforeValidator(_as_data)]
    MethodName = Literal[tuple(METHODS)]
Location = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
Choice = BeforeValidator(_as_choice)
Entries = BeforeValidator(_as_entries)


class Invalidates(StrEnum):
    """What a change to a setting makes stale."""

    SOLVES = "the solved shards, and the output"
    OUTPUT = "the output alone"
    INPUTS = "whatever is made from the weights, rows or scores that it selects, which are keyed by their content"
    NOTHING = "nothing"


SOLVES, OUTPUT, INPUTS, NOTHING = Invalidates.SOLVES, Invalidates.OUTPUT, Invalidates.INPUTS, Invalidates.NOTHING


@dataclass(frozen=True, config=ConfigDict(extra="forbid", hide_input_in_errors=True, use_attribute_docstrings=True))
class Job:
    """What to quantize, and how. Each field but `metric` is also a flag and a key of the job file.

    A setting declares what it invalidates. Its docstring is its text in `--help`.
    """

    model: Annotated[Location, INPUTS]
    """An .onnx file, a folder that holds one, or a safetensors checkpoint."""
    output: Annotated[Location, NOTHING]
    """The folder to write."""
    calibration: Annotated[Data | None, INPUTS] = None
    """Parquet, Arrow, JSON, CSV or plain text: a file, folder or glob.  [default: built-in text]"""
    column: Annotated[str | None, INPUTS] = None
    """The data's column.  [default: input_ids, text or messages]"""
    method: Annotated[MethodName, Choice, SOLVES] = "gptq"
    """The last three quantize activations too. rtn, kquant, hqq and dynamic do not calibrate."""
    bits: Annotated[Literal[2, 4, 8], Choice, SOLVES] = 4
    """Bits for each weight; 8 where activations are quantized too."""
    block_size: Annotated[Literal[16, 32, 64, 128, 256], Choice, SOLVES] = 32
    """Weights for each scale."""
    symmetric: Annotated[bool, SOLVES] = False
    """A symmetric grid stores no zero points."""
    head_bits: Annotated[Literal[4, 8, "float"], Choice, SOLVES] = 8
    """Bits for the head and token table."""
    target: Annotated[Literal["cpu", "cuda", "webgpu", "dml", "tensorrt"], Choice, SOLVES] = "cpu"
    """Where the model will run. It sets other defaults, and refuses what is not legal there."""
    format: Annotated[Literal["nbits", "qdq", "qoperator"], Choice, SOLVES] = "nbits"
    """nbits is MatMulNBits; qdq is standard DequantizeLinear; qoperator is integer operators."""
    dtype: Annotated[Literal["source", "fp16"], Choice, SOLVES] = "source"
    """The output's float type."""
    layout: Annotated[Literal["plain", "transformers.js"], Choice, OUTPUT] = "plain"
    """How files are named."""
    max_file_size: Annotated[ByteSize, OUTPUT, Field(ge=4096)] = ByteSize(2 * 10**9)
    """For a data file, unless one tensor is larger."""
    accuracy_level: Annotated[Literal[0, 1, 2, 3, 4], Choice, OUTPUT] = 4
    """MatMulNBits' attribute: 4 multiplies in int8, 0 keeps activations float."""
    schedule: Annotated[Literal["parallel", "sequential"], Choice, SOLVES] = "parallel"
    """sequential corrects each layer for the errors before it: better, and slower."""
    samples: Annotated[int | None, INPUTS, Field(ge=1, le=1_000_000)] = None
    """Rows to calibrate on.  [default: 32,768 tokens, or 128 samples]"""
    seq_len: Annotated[int | None, INPUTS, Field(ge=2, le=131_072)] = None
    """Longer rows are cut into several.  [default: 512]"""
    shuffle: Annotated[int | None, INPUTS, Field(ge=0)] = None
    """Draw rows at random with this seed, not from the start."""
    validate: Annotated[bool, OUTPUT] = True
    """Compare the result with the original before delivering it."""
    validation: Annotated[Data | None, INPUTS] = None
    """To validate on, beside the built-in text.  [default: the rows after the calibration rows]"""
    max_kl: Annotated[float, OUTPUT, Field(ge=0, allow_inf_nan=False)] = MAX_KL
    """The mean KL above which validation fails."""
    workers: Annotated[int | None, NOTHING, Field(ge=1)] = None
    """At most this many workers."""
    threads: Annotated[int | None, NOTHING, Field(ge=1)] = None
    """Threads for each worker.  [default: from its node's cores]"""
    worker_memory: Annotated[ByteSize | None, NOTHING, Field(gt=0)] = None
    """Cut shards to fit this size, such as 8GiB.  [default: what the nodes have]"""
    device: Annotated[Literal["auto", "cpu", "cuda"], Choice, NOTHING] = "auto"
    """What calibrates and solves. auto uses the GPUs that the cluster or CuPy reports."""
    executor: Annotated[Literal["auto", "ray", "process"], Choice, NOTHING] = "auto"
    """With no cluster, auto runs a short job in this process and a long one on an embedded Ray."""
    work: Annotated[Location | None, NOTHING] = None
    """The work store, from which a job resumes.  [default: OUTPUT.work]"""
    publish: Annotated[str | None, NOTHING] = None
    """A Hub repository to publish to, once validation passes."""
    zero_points: Annotated[Literal["integer", "float"], Choice, SOLVES] = "integer"
    """float ones fit a little better, and run many times slower."""
    override: Annotated[tuple[str, ...], Entries, SOLVES, Field(max_length=1000)] = ()
    """Such as '*down_proj*:bits=8,block-size=64' or '*lm_head*:float'. May be repeated."""
    budget_bits: Annotated[float | None, OUTPUT, Field(ge=2, le=8)] = None
    """Mix widths, to this mean number of bits for each weight."""
    target_kl: Annotated[float | None, OUTPUT, Field(gt=0, allow_inf_nan=False)] = None
    """Mix widths, to the smallest model with at most this KL."""
    min_snr: Annotated[float, OUTPUT, Field(allow_inf_nan=False)] = 6.0
    """For a model that is not an LLM: the least output SNR."""
    min_agreement: Annotated[float, OUTPUT, Field(ge=0, le=1)] = 0.5
    """The least top-1 agreement of such a model's logits."""
    labels: Annotated[str | None, INPUTS, Field(min_length=1)] = None
    """A column of class numbers, to tune accuracy to."""
    dim: Annotated[tuple[str, ...], Entries, OUTPUT] = ()
    """Fix a dynamic dimension, as batch_size=1, or an input, as x=1x3x224x224. May be repeated."""
    opset: Annotated[int | None, OUTPUT, Field(ge=7, le=28)] = None
    """The output's opset.  [default: the least change]"""
    activations: Annotated[Literal["uint8", "int8", "uint16", "int16", "fp8"], Choice, SOLVES] = "uint8"
    """The type of quantized activations. fp8 is E4M3, for weights too."""
    weight_type: Annotated[Literal["safe", "int8", "uint8"], Choice, SOLVES] = "safe"
    """Beside quantized activations. safe is int8 that cannot saturate on x86 without VNNI."""
    per_channel: Annotated[bool, SOLVES] = True
    """Whether such weights have a scale for each output channel."""
    ranges: Annotated[Literal["mse", "minmax", "percentile", "entropy"], Choice, SOLVES] = "mse"
    """How static chooses each activation's range from its histogram."""
    percentile: Annotated[float, SOLVES, Field(gt=50, le=100)] = 99.999
    """The share of values that such a range holds."""
    strength: Annotated[float | None, SOLVES, Field(ge=0, le=1)] = None
    """How far smoothquant moves outliers into weights.  [default: chosen by site]"""
    operators: Annotated[tuple[str, ...], BeforeValidator(_as_names), SOLVES, Field(max_length=100)] = ()
    """Quantize just these, as Conv,Add, or all.  [default: each where it pays]"""
    metric: Annotated[Callable[[str], Any] | None, INPUTS] = None
    """Scores the model at a path; higher is better."""
    max_loss: Annotated[float, OUTPUT, Field(ge=0, le=1)] = MAX_LOSS
    """The share of the float model's accuracy that may be lost."""
    max_trials: Annotated[int, OUTPUT, Field(ge=1, le=1000)] = MAX_TRIALS
    """The most models that tuning to --labels may try."""

    @model_validator(mode="wrap")
    @classmethod
    def _explained(cls, given: Any, validate: Any) -> Any:
        """Fill in the target's and the method's defaults, and turn any refusal into a message for users."""
        try:
            job = validate(_with_defaults(given) if isinstance(given, ArgsKwargs) else given)
        except ValidationError as error:
            raise InputError(" ".join(_explain(problem) for problem in error.errors())) from None
        job._check_choices()
        job._check_combinations()
        return job

    def _check_choices(self) -> None:
        for name, choices in TARGETS[self.target].choices_for(self.method).items():
            if getattr(self, name) not in choices:
                legal = flag(name) if name in OPPOSITES else f"{flag(name)} {' or '.join(map(str, choices))}"
                by_method = self.target == "cpu" or (self.method in ACTIVATION_METHODS and name == "bits")
                cause = f"--method {self.method} cannot have" if by_method else f"--target {self.target} cannot run"
                raise InputError(f"{cause} {name} {getattr(self, name)}. Use {legal}.")
        for entry in self.overrides:
            for name in ("bits", "block_size"):
                if getattr(entry, name) not in (None, *self.legal(name)):
                    raise InputError(
                        f"--override {entry.pattern!r} cannot have {flag(name)[2:]}={getattr(entry, name)}. "
                        f"With --target {self.target}, use {' or '.join(map(str, self.legal(name)))}."
                    )

    def _check_combinations(self) -> None:
        mixing = "--target-kl" if self.target_kl else "--budget-bits"
        conflicts: dict[str, object] = {
            "--labels and a metric each score the trials. Use one.": self.labels and self.metric,
            "--max-loss and --max-trials need --labels, or a metric from Python.": (
                not self.tuned and (self.max_loss, self.max_trials) != (MAX_LOSS, MAX_TRIALS)
            ),
            "Tuning to labels or a metric needs data. Pass --calibration DATA.": self.tuned and not self.calibration,
            f"{mixing} tunes by itself. Leave out the labels or the metric.": self.tuned and self.mixed,
            "--budget-bits and --target-kl each choose the widths. Use one.": self.budget_bits and self.target_kl,
            f"{mixing} needs two widths, and --target {self.target} has one.": self.mixed and len(self.widths) < 2,
            f"{mixing} chooses the bits. Leave out --bits, or set some with --override.": (
                self.mixed and self.bits != 4 and not METHODS[self.method].activations
            ),
            "--column names a column of the data. Pass --calibration DATA or --validation DATA.": (
                self.column and not (self.calibration or self.validation)
            ),
            "--validation is for the gate, which --no-validate turns off. Use one.": self.validation
            and not self.validate,
            "A stricter limit is for the gate, which --no-validate turns off. Use one.": (
                self.stricter_limits and not self.validate
            ),
            "--schedule sequential needs --method gptq.": self.schedule == "sequential" and self.method != "gptq",
            "--zero-points float needs an asymmetric grid of one width, 2 or 4 bits, and --format nbits.": (
                self.zero_points == "float"
                and (self.symmetric or self.bits == 8 or self.format != "nbits" or self.mixed)
            ),
        }
        defaults = {name: field.default for name, field in FIELDS.items()}
        defaults |= _defaults({"target": self.target, "method": self.method})
        changed = [name for name in ACTIVATION_SETTINGS if getattr(self, name) != defaults[name]]
        conflicts |= _activation_conflicts(self, {name: flag(OPPOSITES.get(name, name)) for name in changed})
        if conflict := next((message for message, holds in conflicts.items() if holds), None):
            raise InputError(conflict)

    @property
    def stricter_limits(self) -> list[str]:
        """The gate's limits that are tighter than by default. A looser one is kept even where it is not checked."""
        higher = [name for name in ("min_snr", "min_agreement") if getattr(self, name) > FIELDS[name].default]
        return ["max_kl", *higher] if self.max_kl < MAX_KL else higher

    def legal(self, name: str) -> tuple[Any, ...]:
        """The values that a setting may have on this job's target."""
        return TARGETS[self.target].choices.get(name) or get_args(FIELDS[name].annotation)

    @property
    def calibrated(self) -> bool:
        return METHODS[self.method].calibrated

    @property
    def qdq_level(self) -> int:
        """The accuracy level at which the runtime is to fuse DequantizeLinear, where 0 would mean its own default."""
        return self.accuracy_level or 1

    @property
    def overrides(self) -> tuple[Override, ...]:
        return tuple(map(Override.parse, self.override))

    @property
    def tuned(self) -> bool:
        return bool(self.labels or self.metric)

    @property
    def may_fail(self) -> bool:
        """Whether it can end with exit status 3."""
        return self.validate or self.tuned or self.target_kl is not None

    @property
    def mixed(self) -> bool:
        return bool(self.budget_bits or self.target_kl)

    @property
    def widths(self) -> tuple[int, ...]:
        """Those that mixed precision solves. In qdq, 2 bits would need an opset that few runtimes have."""
        legal = sorted(self.legal("bits")) if self.mixed else []
        return tuple(bits for bits in legal if bits > 2 or self.format != "qdq")


FIELDS: Mapping[str, FieldInfo] = Job.__pydantic_fields__  # type: ignore[attr-defined]


def _activation_conflicts(job: Job, changed: dict[str, str]) -> dict[str, object]:
    """Each message, with whether it holds. `changed` has the flag of each setting that is not at its default."""
    found: dict[str, object] = {
        f"{flag} needs --method {' or '.join(ACTIVATION_SETTINGS[name])}.": job.method not in ACTIVATION_SETTINGS[name]
        for name, flag in changed.items()
    }
    if job.method not in ACTIVATION_METHODS:
        return found
    is_bytes, method = job.activations in ("uint8", "int8"), f"--method {job.method}"
    return found | {
        "--method dynamic needs --target cpu.": job.method == "dynamic" and job.target != "cpu",
        "--method dynamic has no symmetric form. Leave out --symmetric.": job.method == "dynamic" and job.symmetric,
        f"--activations {job.activations} needs --format qdq.": not is_bytes and job.format != "qdq",
        "--ranges entropy needs --activations uint8 or int8.": job.ranges == "entropy" and not is_bytes,
        "--percentile needs --ranges percentile.": "percentile" in changed and job.ranges != "percentile",
        "--weight-type uint8 needs --activations uint8 or uint16.": (
            job.weight_type == "uint8" and not job.activations.startswith("uint")
        ),
        f"{method} has one width. Leave out --budget-bits and --target-kl.": job.mixed,
        f"{method} keeps the model's float type. Leave out --dtype.": job.dtype != "source",
    }


def _with_defaults(given: ArgsKwargs) -> ArgsKwargs:
    keywords = given.kwargs or {}
    named = dict(zip(FIELDS, given.args, strict=False)) | keywords
    missing = {name: value for name, value in _defaults(named).items() if name not in named}
    return ArgsKwargs(given.args, keywords | missing)


def _defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    target = TARGETS.get(str(given.get("target", "cpu")).lower())
    choices = target.choices_for(str(given.get("method")).lower()) if target else {}
    only_in_qdq = str(given.get("activations")).lower() in ("uint16", "int16", "fp8")
    return {name: values[0] for name, values in choices.items()} | ({"format": "qdq"} if only_in_qdq else {})


def flag(name: str) -> str:
    return name.upper() if name in ("model", "output") else "--" + name.replace("_", "-")


def _explain(problem: Mapping[str, Any]) -> str:
    name = str(problem["loc"][0])
    if problem["type"].startswith("missing") or (isinstance(problem["input"], str) and not problem["input"]):
        return f"{flag(name)} is missing; give it as an argument or in --config."
    if problem["type"] == "unexpected_keyword_argument":
        nearest = get_close_matches(name, list(FIELDS), n=1)
        return f"There is no setting {name!r}; " + (f"did you mean {nearest[0]!r}?" if nearest else "see --help.")
    shown = redacted(str(problem["input"]))[:60]
    return f"{flag(name)} cannot be {shown!r}: {problem['msg'][0].lower()}{problem['msg'][1:]}."
