"""Lists that were saved as text: by a spreadsheet, by pandas, or in a table that has no column type for them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from shards.errors import InputError

NUMBERS = re.compile(r"[\[(]*+\s*+(?:[0-9]++(?:\.0*+)?+[\s,;]*+)++[\])]*+")
WRAPPERS = re.compile(r"\b(?:np\.u?int[0-9]+|tensor|array)\(|,\s*dtype=[\w.]+|\)")  # as NumPy and torch print
SHORTENED = re.compile(r"\[[\s0-9,]+\.\.\.[\s0-9,]+\].{0,40}")
OBJECTS = re.compile(r"\s*\[\s*\{\s*[\"']")
QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
FEWEST_BARE_IDS = 8  # in a column whose name does not say that it holds ids
LONGEST_LITERAL = 2**20  # Python's parser takes hundreds of bytes for each character


def looks_like_ids(cell: str, column: str) -> bool:
    cell = WRAPPERS.sub("", cell).strip()
    is_named_so = re.search(r"(\b|_)ids?$|tok", column) is not None
    if not NUMBERS.fullmatch(cell):
        return SHORTENED.fullmatch(cell) is not None or (is_named_so and cell == "[]")
    count = len(re.split(r"[\s,;]+", cell, maxsplit=FEWEST_BARE_IDS))
    return is_named_so or count >= (2 if cell.startswith("[") else FEWEST_BARE_IDS)


def turns_in(cell: str) -> list[dict[str, Any]] | None:
    """None unless it is a list of messages. An answer may well be some other JSON."""
    if OBJECTS.match(cell):
        with suppress(InputError):
            turns: list[dict[str, Any]] = parsed(cell, "")
            if turns[0].keys() >= {"role", "content"} or turns[0].keys() >= {"from", "value"}:
                return turns
    return None


def parsed(cell: str, where: str) -> Any:
    """From JSON, from Python's or NumPy's way of printing it, or from numbers with spaces between them."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    numbers = WRAPPERS.sub("", cell).strip()
    if NUMBERS.fullmatch(numbers):
        return [int(number[1]) for number in re.finditer(r"([0-9]{1,20})[0-9.]*", numbers)]
    if SHORTENED.fullmatch(numbers):
        raise InputError(f"{where} has a list that was shortened with '...' when it was saved. Save it as JSON.")
    if cell.lstrip().startswith("[") and len(cell) <= LONGEST_LITERAL:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if re.fullmatch(rf"\[[\s,]*(?:(?:{QUOTED})[\s,]*)*\]", cell.strip()):  # NumPy leaves out the commas
                return [ast.literal_eval(item) for item in re.findall(QUOTED, cell)]
            return ast.literal_eval(cell.strip())
    raise InputError(f"{where} has {cell[:20]!r} where a list belongs, and that is not valid JSON. Correct it.")
