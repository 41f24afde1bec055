"""Settings for the weights that a pattern matches."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from shards.errors import InputError

EXAMPLES = "'*down_proj*:bits=8', '*layers.0[./]*:bits=8,block-size=16' or '*lm_head*:float'"


@dataclass(frozen=True)
class Override:
    pattern: str
    bits: int | None = None
    block_size: int | None = None
    stays_float: bool = False

    @classmethod
    def parse(cls, text: str) -> "Override":
        pattern, _, settings = (part.strip() for part in text.rpartition(":"))
        settings = settings.lower().replace("-", "_")
        if pattern and re.fullmatch(r"(bits\s*=\s*)?float", settings):
            return cls(pattern, stays_float=True)
        entries = [re.fullmatch(r"(bits|block_size)\s*=\s*(\d{1,9})", entry.strip()) for entry in settings.split(",")]
        given = {entry[1]: int(entry[2]) for entry in entries if entry}
        if not pattern or len(given) < len(entries):
            raise InputError(f"--override cannot be {text[:80]!r}. Write it as {EXAMPLES}.")
        return cls(pattern, given.get("bits"), given.get("block_size"))

    def matches(self, names: Iterable[str]) -> bool:
        return any(name == self.pattern or fnmatchcase(name, self.pattern) for name in names)
