"""The result of `evaluate`, as data and as a table."""

import math
from collections.abc import Callable, Iterator, Sequence

from pydantic import Field

from pipeline import units
from pipeline.display import table
from pipeline.report import Section


class Marks(Section):
    """`agreement` is the share of questions on which the model chose what the float model did."""

    questions: int
    accuracy: float
    accuracy_standard_error: float | None
    agreement: float


class Score(Section):
    """One model's figures. One is null if it was not taken, or is not finite."""

    model: str
    rank: int | None = None
    bytes: int
    peak_memory_bytes: int
    prompt_tokens_per_second: float
    decode_tokens_per_second: float | None
    decode_kl: float | None  # one-token steps against the same model's full pass
    kl: float | None = None
    kl_standard_error: float | None = None
    kl_p99: float | None = None
    top1_agreement: float | None = None
    perplexity: float | None = None
    choices: Marks | None = None
    subjects: dict[str, Marks] = Field(default_factory=dict)


class Evaluation(Section):
    format_version: int = 1
    shardquant: str
    onnxruntime: str
    processor: str
    threads: int
    rows: int
    tokens: int
    shots: int | None
    shortened_prompts: int  # questions whose opening was cut to fit the context
    original: Score
    ranking: list[Score]  # the closest to the original first


def ranked(scores: Sequence[Score], by_kl: bool) -> list[Score]:
    """Closest to the float model first: by KL or, with no text to take one on, by agreement of answers."""

    def distance(score: Score) -> float:
        if by_kl or score.choices is None:
            return math.inf if score.kl is None else score.kl
        return -score.choices.agreement

    ordered = sorted(scores, key=lambda score: (distance(score), score.bytes))
    return [score.model_copy(update={"rank": rank}) for rank, score in enumerate(ordered, 1)]


def table_lines(evaluation: Evaluation) -> Iterator[str]:
    scores = [evaluation.original, *evaluation.ranking]
    columns: dict[str, Callable[[Score], str]] = {"model": lambda score: score.model, "rank": _place}
    if evaluation.tokens:
        columns |= {
            "KL": lambda score: _shown(score.kl, ".4f") if score.kl is not None or not score.rank else "not finite",
            "+/-": lambda score: _shown(score.kl_standard_error, ".4f"),
            "KL p99": lambda score: _shown(score.kl_p99, ".3f"),
            "top-1": lambda score: _shown(score.top1_agreement, ".1%"),
            "perplexity": lambda score: _shown(score.perplexity, ".2f"),
        }
    columns |= {
        "step KL": lambda score: _shown(score.decode_kl, ".4f"),
        "size": lambda score: units.size(score.bytes),
        "memory": lambda score: units.size(score.peak_memory_bytes),
        "prompt/s": lambda score: _shown(score.prompt_tokens_per_second, ".0f"),
        "decode/s": lambda score: _shown(score.decode_tokens_per_second, ".1f"),
    }
    yield from table([list(columns), *([cell(score) for cell in columns.values()] for score in scores)])
    if evaluation.original.choices:
        yield f"\nAccuracy, {evaluation.shots}-shot (and agreement with the float model's answers), by rank"
        yield from table([["subject", "questions", *map(_place, scores)], *_subject_rows(scores)])
    if evaluation.shortened_prompts:
        yield f"{evaluation.shortened_prompts} prompts lost their opening to fit the context; try fewer --shots."
    data = f"{evaluation.tokens:,} tokens; " if evaluation.tokens else ""
    yield f"\n{data}ONNX Runtime {evaluation.onnxruntime}; {evaluation.threads} threads of {evaluation.processor}"


def _subject_rows(scores: Sequence[Score]) -> Iterator[list[str]]:
    subjects = [(name, [score.subjects[name] for score in scores]) for name in scores[0].subjects]
    for name, (original, *others) in [*subjects, ("all", [score.choices for score in scores if score.choices])]:
        cells = (f"{marks.accuracy:.1%} ({marks.agreement:.1%})" for marks in others)
        yield [name, str(original.questions), f"{original.accuracy:.1%}", *cells]


def _place(score: Score) -> str:
    return str(score.rank or "float")


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
