"""The content of `report.json`. It holds no path, URL or calibration text, since it travels with the model."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

REPORT_FILE = "report.json"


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


class ShardResult(Section):
    weights: list[str]
    tokens: dict[str, int]
    rounded: dict[str, str]
    seconds: float
    resumed: bool


class Tokens(Section):
    rows: int
    tokens: int


class Validation(Section):
    """A figure is null if it is not finite, or, for `decode_kl`, if `decode_check` says that it was not taken."""

    passed: bool
    failure: str | None
    data: Literal["held-out calibration rows", "validation data", "seeded random tokens"]
    tokens: int
    kl: float | None
    max_kl: float
    top1_agreement: float
    perplexity: float | None
    float_perplexity: float | None
    decode_check: str
    decode_kl: float | None
    processor: str
    onnxruntime: str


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
    validation: Validation | None
    shards: list[ShardResult]
    float_weights: list[FloatWeight]
    kept_in_fp32: list[str] = []
    fp16_overflows: dict[str, float] = {}
    files: dict[str, File]
