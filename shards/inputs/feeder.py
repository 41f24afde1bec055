"""What every kind of model shares: its inputs' roles, and the microbatches that are fed to them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from shards.errors import RUN_REMEDY

Role = Literal["tokens", "embeddings", "mask", "positions", "zeros", "cache", "cached", "kept", "adapter", "given"]
Values = dict[str, np.ndarray]  # by their names in the graph


class Microbatch(NamedTuple):
    """Samples that go through the model in one run, with the values that have been computed from them so far."""

    values: Values
    samples: np.ndarray = np.zeros(0)
    numbers: np.ndarray = np.zeros(0)  # the samples' places in the data

    def only(self, names: Collection[str]) -> Microbatch:
        return self._replace(values={name: self.values[name] for name in names})


type Batch = list[Microbatch]  # what one shard hands to the next at a time


def row_lengths(batch: Batch) -> list[int]:
    """Of its rows of tokens. Samples of tensors have none."""
    return [len(row) for microbatch in batch if microbatch.samples.ndim > 1 for row in microbatch.samples]


@dataclass(frozen=True)
class Input:
    name: str
    role: Role
    dtype: np.dtype
    empty_shape: tuple[int, ...] = ()  # of a cache or an adapter, for one row
    present: str | None = None  # the output that continues a cache
    shape: tuple[int | str, ...] | None = None  # as declared, of an input that samples hold whole
    batch_axis: int | None = None  # of a cache
    axes: tuple[int, ...] | None = None  # where they are not [rows, tokens]: the sizes, with 0 for those two

    def empty(self, rows: int) -> np.ndarray:
        shape = [size * rows if axis == self.batch_axis else size for axis, size in enumerate(self.empty_shape)]
        return np.zeros(shape, self.dtype)

    def arranged(self, values: np.ndarray) -> np.ndarray:
        """`[rows, tokens]` as the input takes them. In text, every axis of a position has the same number."""
        if self.role == "kept":  # how many of the last positions are to be predicted, or which
            if self.axes == (0,):
                return np.arange(values.shape[1], dtype=self.dtype)
            return np.full(self.axes or (), values.shape[1], self.dtype)
        if self.axes == (0,):
            values = values[0]
        elif self.axes:
            values = np.broadcast_to(values, (*self.axes[:-2], *values.shape))
        return values.astype(self.dtype, order="C")


@dataclass(frozen=True)
class Feeder:
    """Makes a graph's inputs from samples. This one has no inputs; each kind of sample has a subclass."""

    predicts_tokens: ClassVar[bool] = False
    inputs: tuple[Input, ...] = ()
    output: str = ""  # the main one
    context_length: int | None = None
    fixed_length: int | None = None  # of a graph exported with static shapes
    takes_batches: bool = False
    selections: tuple[str, ...] = ()  # the values in which the graph keeps only its last positions

    @property
    def caches(self) -> dict[str, str]:
        """Each cache input's matching output; empty unless all have one."""
        caches = [spec for spec in self.inputs if spec.role == "cache"]
        pairs = {spec.name: spec.present for spec in caches if spec.present}
        return pairs if len(pairs) == len(caches) else {}

    def named(self, *roles: Role) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.inputs if spec.role in roles)

    def remedy(self, samples: np.ndarray) -> str:
        """What to try if the runtime refuses these samples."""
        return RUN_REMEDY

    def feeds(
        self,
        samples: np.ndarray,
        wanted: Collection[str] | None = None,
        past: Mapping[str, np.ndarray] | None = None,
        past_length: int = 0,
    ) -> Values:
        """The graph's inputs, or just those `wanted`, for samples that follow `past_length` tokens in `past`."""
        feeds = {}
        for spec in self.inputs:
            if wanted is not None and spec.name not in wanted:
                continue
            if spec.role == "cached":
                feeds[spec.name] = np.array([past_length > 0], spec.dtype)
            elif spec.role == "cache" and past:
                feeds[spec.name] = past[spec.name]
            else:
                feeds[spec.name] = self._feed(spec, samples, past_length)
        return feeds

    def _feed(self, spec: Input, samples: np.ndarray, past_length: int) -> np.ndarray:
        raise NotImplementedError


NO_INPUTS = Feeder()  # for a caller that gives every value itself
