"""Put multiple-choice questions in the form of lm-evaluation-harness's `mmlu` task, and mark the answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from string import ascii_uppercase as LETTERS

from pipeline.data.tokens import Tokenization
from pipeline.evaluation.questions import Question, read_questions
from pipeline.evaluation.ranking import Marks
from shards.errors import InputError
from shards.inference.multiple_choice import Prompt
from shards.inputs.token_feeder import TokenFeeder

DEFAULT_SHOTS = 5
Answers = Sequence[int | None]


@dataclass(frozen=True)
class Exam:
    subjects: dict[str, list[Question]]
    prompts: list[list[Prompt]]  # in the same order
    shots: int
    shortened: int

    def mark(self, given: Answers, original: Answers) -> tuple[Marks, dict[str, Marks]]:
        """Over all questions, and by subject."""
        correct = [question.answer for questions in self.subjects.values() for question in questions]
        sheet = list(zip(given, correct, original, strict=True))
        lines = iter(sheet)
        return _marks(sheet), {name: _marks(list(islice(lines, len(asked)))) for name, asked in self.subjects.items()}


def set_exam(
    url: str, shots: int | None, per_subject: int | None, tokenization: Tokenization, feeder: TokenFeeder
) -> Exam:
    if (shots or 0) < 0 or (per_subject is not None and per_subject < 1):
        raise InputError("--shots must be 0 or more, and --per-subject 1 or more.")
    if feeder.named("given") or len(feeder.named("tokens")) > 1:
        raise InputError("Multiple choice needs a decoder that takes text alone. Leave out --questions.")
    subjects, examples = read_questions(url)
    if shots is None:
        # At least one is asked for, so that a subject with none is noticed.
        shots = max(1, min(DEFAULT_SHOTS, *(len(examples.get(name, ())) for name in subjects))) if examples else 0
    if not examples:
        examples = {name: questions[:-1][:shots] for name, questions in subjects.items()}
        subjects = {name: questions[shots:] for name, questions in subjects.items()}
    subjects = {name: questions[:per_subject] for name, questions in subjects.items()}

    limit, prompts, shortened = feeder.fixed_length or feeder.context_length, [], 0
    for name, questions in subjects.items():
        shown = examples.get(name, [])[:shots]
        if len(shown) < shots:
            raise InputError(
                f"The subject {name!r} has {len(shown)} questions to use as examples, and {shots} are needed. "
                "Add some to its dev file, or lower --shots."
            )
        opening = f"The following are multiple choice questions (with answers) about {name.replace('_', ' ')}.\n\n"
        opening += "".join(f"{_posed(example)} {LETTERS[example.answer]}\n\n" for example in shown)
        whole = [_prompt(opening, question, tokenization) for question in questions]
        prompts.append([_fitted(prompt, limit) for prompt in whole])
        shortened += sum(len(cut.context) < len(prompt.context) for cut, prompt in zip(prompts[-1], whole, strict=True))
    return Exam(subjects, prompts, shots, shortened)


def _posed(question: Question) -> str:
    choices = (f"{letter}. {choice}" for letter, choice in zip(LETTERS, question.choices, strict=False))
    return "\n".join([question.text, *choices, "Answer:"])


def _prompt(opening: str, question: Question, tokenization: Tokenization) -> Prompt:
    text, letters = opening + _posed(question), LETTERS[: len(question.choices)]
    context = tokenization.encoded(text, question.where)
    # Alone, a letter may be tokenized differently than after the text.
    choices = [tokenization.encoded(f"{text} {letter}", question.where)[len(context) :] for letter in letters]
    if len(context) < 2 or not all(map(len, choices)):
        raise InputError(f"{question.where} gets no tokens for its choices. Check the model's tokenizer.json.")
    return Prompt(context, tuple(tuple(choice.tolist()) for choice in choices))


def _fitted(prompt: Prompt, limit: int | None) -> Prompt:
    return Prompt(prompt.context[max(map(len, prompt.choices)) - 1 - limit :], prompt.choices) if limit else prompt


def _marks(sheet: Sequence[tuple[int | None, int, int | None]]) -> Marks:
    count = len(sheet)
    accuracy = sum(given == correct for given, correct, _ in sheet) / count
    return Marks(
        questions=count,
        accuracy=accuracy,
        accuracy_standard_error=math.sqrt(accuracy * (1 - accuracy) / (count - 1)) if count > 1 else None,
        agreement=sum(given is not None and given == original for given, _, original in sheet) / count,
    )
