"""Read multiple-choice questions in MMLU's two layouts: CSV files with no header, and the Hub's tables."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import PurePosixPath
from string import ascii_uppercase as LETTERS
from typing import Any, BinaryIO

from pipeline.data.cells import parsed
from pipeline.data.datafiles import READERS, find_files, read_file, suffixes
from pipeline.data.records import ROW_LIMIT, Columns, Record, Records, listed, plain
from pipeline.data.text_records import TITLE_LINES, find_table, text_lines
from pipeline.redaction import redacted
from shards.errors import InputError

BARE_COLUMNS = ("question", "a", "b", "c", "d", "answer")
SPLIT = r"(dev|test|val|validation|(?:auxiliary_)?train)"
# As in `anatomy_test`, or the Hub's `test-00000-of-00001`.
SPLIT_IN_NAME = re.compile(rf"(?:^|[_ -]){SPLIT}(?:-\d+-of-\d+.*)?$")
UNNAMED_SUBJECT = "miscellaneous"


@dataclass(frozen=True)
class Question:
    text: str
    choices: tuple[str, ...]
    answer: int
    where: str


Subjects = dict[str, list[Question]]


class QuestionColumns(Columns):
    @property
    def wanted(self) -> tuple[str, ...]:
        return ("question",)

    def are_among(self, names: Iterable[str]) -> bool:
        return "question" in map(plain, names)

    def with_lists(self, record: Record, chosen: Mapping[str, str], where: str) -> Record:
        return record  # a question may look like anything

    def choose(self, names: Iterable[str], where: str) -> dict[str, str]:
        names = list(names)
        chosen = self.among(
            names, {role: role for role in (*BARE_COLUMNS, "choices", "subject", *LETTERS.lower())}, where
        )
        if not {"question", "answer"} <= chosen.keys() or not ("choices" in chosen or {"a", "b"} <= chosen.keys()):
            raise InputError(
                f"{where} needs the columns question, choices (or A, B, ...) and answer, but has {listed(names)}."
            )
        return chosen


def read_questions(url: str) -> tuple[Subjects, Subjects]:
    """The questions to ask, and the examples of the dev split, each by subject."""
    folder, names = find_files(url, [kind for kind in READERS if kind != ".txt"])
    # The Hub's repository has every question twice: under its subject, and in `all`.
    names = [name for name in names if name.startswith("all/")] or names
    readers = READERS | {".csv": _table, ".tsv": _table}
    splits: dict[str, Subjects] = {"test": {}, "dev": {}}
    for name in names:
        split, named_subject = _split_and_subject(name)
        if (subjects := splits.get("test" if len(names) == 1 else split)) is None:
            continue
        empty = True
        for where, record in read_file(folder, name, QuestionColumns(), readers):
            subject = "_".join(_text(record.get("subject"), where).lower().split()) or named_subject
            subjects.setdefault(subject, []).append(_question(record, where))
            empty = False
        if empty:
            raise InputError(f"{folder.label(name)} holds no questions. Fill or remove it.")
    if not splits["test"]:
        raise InputError(f"{redacted(url)} has no test split. Pass the folder above it, or one file of questions.")
    return dict(sorted(splits["test"].items())), splits["dev"]


def _split_and_subject(name: str) -> tuple[str, str]:
    path = PurePosixPath(redacted(name).lower().removesuffix("".join(suffixes(name))))
    homes = [part for part in path.parent.parts if re.fullmatch(SPLIT, part)]
    named = SPLIT_IN_NAME.search(path.name)
    split = homes[-1] if homes else named[1] if named else "test"
    stem = re.sub(r"^data-\d+-of-\d+$", "", path.name[: named.start()] if named else path.name)
    subject = next(filter(None, (stem, *(part for part in reversed(path.parent.parts) if part not in homes))), "")
    return split, "_".join(subject.split()) or UNNAMED_SUBJECT


def _question(record: Record, where: str) -> Question:
    if not (text := _text(record.get("question"), where)):
        raise InputError(f"{where} has no question. Correct or remove it.")
    choices = _choices(record, where)
    letters, given = LETTERS[: len(choices)], _text(record.get("answer"), where)
    if letter := re.fullmatch(rf"\(?([{letters}])[.)]?", given.upper()):
        return Question(text, choices, letters.index(letter[1]), where)
    if (number := re.fullmatch(r"([0-9]{1,2})(\.0+)?", given)) and int(number[1]) < len(choices):
        return Question(text, choices, int(number[1]), where)
    raise InputError(
        f"{where} has the answer {given[:40]!r}. Use a letter from A to {letters[-1]}, "
        f"or a number from 0 to {len(choices) - 1}."
    )


def _choices(record: Record, where: str) -> tuple[str, ...]:
    if "choices" in record:
        given = record["choices"]
        with suppress(InputError):  # the refusal below says what choices look like
            given = parsed(given, where) if isinstance(given, str) and given.lstrip().startswith("[") else given
        choices = [_text(choice, where) for choice in given] if isinstance(given, list) else []
    else:
        choices = [_text(record.get(letter), where) for letter in LETTERS.lower()]
        while choices and not choices[-1]:
            choices.pop()
        if "" in choices:
            raise InputError(f"{where} has no choice {LETTERS[choices.index('')]}. Fill it in.")
    if not 2 <= len(choices) <= len(LETTERS):
        raise InputError(f'{where} needs 2 to {len(LETTERS)} choices, as a list such as ["one", "two"]. Correct it.')
    return tuple(choices)


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str | int | float | None):
        raise InputError(f"{where} has a {type(value).__name__} where text should be. Correct it.")
    return "" if value is None else str(value).strip()


def _table(file: BinaryIO, label: str, columns: Columns) -> Records:
    lines = text_lines(file, label, ROW_LIMIT)
    opening = list(islice(lines, 10 * TITLE_LINES))  # a question may take many lines
    _, separator, _ = find_table(opening, lambda row: _begins_table(_trimmed(row)))
    header: list[str] = []
    for where, fields in _rows(chain(opening, lines), separator, label):
        if fields == header:  # joined files repeat it
            continue
        if not header and _is_header(fields):
            header = fields
            places = {role: header.index(name) for role, name in columns.choose(header, where).items()}
        elif header and len(fields) > len(header):
            raise InputError(f"{where} has {len(fields)} fields, and the header {len(header)}. Put the text in quotes.")
        elif header:
            yield where, {role: fields[place] if place < len(fields) else None for role, place in places.items()}
        elif _is_bare_question(fields):
            yield where, dict(zip(BARE_COLUMNS, fields, strict=True))
        else:
            raise InputError(
                f"{where} has {len(fields)} fields, the last of them {fields[-1][:40]!r}. With no header, a row is a "
                "question, four choices and a letter from A to D; text that holds the separator goes in quotes."
            )


def _rows(lines: Iterable[str], separator: str, label: str) -> Iterator[tuple[str, list[str]]]:
    """Without blank rows, empty fields at a row's end, and any title."""
    reader, begun = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), False
    for row in reader:
        fields = _trimmed(row)
        begun = begun or len(fields) > 2 or reader.line_num > TITLE_LINES
        if fields and begun:
            yield f"{label}, line {reader.line_num},", fields


def _begins_table(fields: list[str]) -> bool:
    return len(fields) > 2 and (_is_header(fields) or _is_bare_question(fields))


def _trimmed(row: list[str]) -> list[str]:
    fields = [field.strip() for field in row]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _is_header(fields: list[str]) -> bool:
    return bool({"question", "answer"} & set(map(plain, fields))) and not _is_bare_question(fields)


def _is_bare_question(fields: list[str]) -> bool:
    return len(fields) == len(BARE_COLUMNS) and bool(re.fullmatch(r"\(?[A-D][.)]?", fields[-1].upper()))
