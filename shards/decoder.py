"""How to feed a language model when all one has is token ids."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

Role = Literal["tokens", "mask", "positions", "zeros", "cache"]


@dataclass(frozen=True)
class Input:
    name: str
    role: Role
    dtype: np.dtype
    empty_shape: tuple[int, ...] = ()  # of a cache
    present: str | None = None  # the output that continues a cache


@dataclass(frozen=True)
class Decoder:
    inputs: tuple[Input, ...]
    output: str
    context_length: int | None
    fixed_length: int | None  # of a graph exported with static shapes
    takes_batches: bool = False

    @property
    def caches(self) -> dict[str, str]:
        """Each cache input's matching output; empty unless all have one."""
        caches = [spec for spec in self.inputs if spec.role == "cache"]
        pairs = {spec.name: spec.present for spec in caches if spec.present}
        return pairs if len(pairs) == len(caches) else {}

    def feeds(
        self,
        ids: np.ndarray,
        wanted: Collection[str] | None = None,
        past: Mapping[str, np.ndarray] | None = None,
        past_length: int = 0,
    ) -> dict[str, np.ndarray]:
        """Graph inputs for one or more unpadded rows of `ids`, which follow `past_length` cached tokens."""
        ids = np.atleast_2d(ids)
        count, total = len(ids), past_length + ids.shape[1]
        rows = {
            "tokens": ids,
            "mask": np.ones((count, total)),
            "positions": np.tile(np.arange(past_length, total), (count, 1)),
            "zeros": np.zeros(ids.shape),
        }
        feeds = {}
        for spec in self.inputs:
            if wanted is not None and spec.name not in wanted:
                continue
            if spec.role == "cache":
                feeds[spec.name] = past[spec.name] if past else np.zeros((count, *spec.empty_shape[1:]), spec.dtype)
            else:
                feeds[spec.name] = rows[spec.role].astype(spec.dtype)
        return feeds
