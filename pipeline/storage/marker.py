"""The schema of a solved shard's marker. Later releases must read it, so a new field needs a default."""

from pydantic import BaseModel


class StoredLog(BaseModel):
    """`shards.spec.SolveLog` says what each field means."""

    tokens: dict[str, int] = {}
    expert_tokens: dict[str, list[int]] = {}
    rounded: dict[str, str] = {}
    peaks: dict[str, float | None] = {}
    errors: dict[str, float] = {}
    rounding_errors: dict[str, float] = {}
    predicted: dict[str, float] = {}
    seconds: float = 0
    ranges: dict[str, list[float]] = {}
    strengths: dict[str, float] = {}
    activation_errors: dict[str, float] = {}
    weight_only: dict[str, str] = {}


class Marker(BaseModel):
    file: str
    tensors: dict[str, tuple[int, int, str]]  # each one's offset in the file, its size and its XXH3 digest
    findings: StoredLog
