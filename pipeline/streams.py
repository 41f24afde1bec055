"""Data that is given from Python as anything but a list."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any


@dataclass(frozen=True)
class Stream:
    """Loaders and onnxruntime's readers have a `__len__` that may raise, so they cannot even be tested for truth."""

    items: Any

    def __iter__(self) -> Iterator[Any]:
        if hasattr(self.items, "get_next"):
            return takewhile(bool, iter(self.items.get_next, None))
        return iter(self.items)

    @property
    def may_be_endless(self) -> bool:
        with suppress(TypeError, NotImplementedError):
            len(self.items)
            return False
        return True
