"""Lists that were saved as text: by a spreadsheet, by pandas, or in a table that has no column type for them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from shards.errors import InputError

NUMBERS = re.compile(r"[\[(]*+\s*+(?:[0-9]++(?:\.0*+)?+[\s,;]*+)++[\])]*+")
SHORTENED = re.compile(r"\[[\s0-9,]+\.\.\.[\s0-9,]+\]")
TURNS = re.compile(r"\[\s*\{\s*[\"']")
FEWEST_BARE_IDS = 8  # in a column whose name does not say that it holds ids
LONGEST_LITERAL = 2**20  # Python's parser takes hundreds of bytes for each character


def looks_like_a_list(cell: str, column: str) -> bool:
    """Of token ids or of messages, and not like text."""
    cell = cell.strip()
    if TURNS.match(cell):
        return re.search(r"[\"'](role|from)[\"']\s*:", cell) is not None
    if not NUMBERS.fullmatch(cell):
        return SHORTENED.fullmatch(cell) is not None
    is_said = cell.startswith("[") or re.search(r"ids?\b|tok", column) is not None
    return len(re.split(r"[\s,;]+", cell, maxsplit=FEWEST_BARE_IDS)) >= (2 if is_said else FEWEST_BARE_IDS)


def parsed(cell: str, where: str) -> Any:
    """From JSON, from Python's or NumPy's way of printing it, or from numbers with spaces between them."""
    cell = cell.strip()
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    if NUMBERS.fullmatch(cell):
        return [int(number[1]) for number in re.finditer(r"([0-9]{1,20})[0-9.]*", cell)]
    if SHORTENED.fullmatch(cell):
        raise InputError(f"{where} has a list that was shortened with '...' when it was saved. Save it as JSON.")
    if TURNS.match(cell) and len(cell) <= LONGEST_LITERAL:
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(cell)
    raise InputError(f"{where} has {cell[:20]!r} where a list belongs, and that is not valid JSON. Correct it.")
