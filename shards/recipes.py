"""A tensor as a recipe: byte ranges of a checkpoint's files, and a few operations on them, replayed in NumPy.

A recipe stands in a graph as the location of external data. Any rows of it can be made without making the rest, so a
worker reads one expert of a layer, or one band of a token table.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from algorithms.compute.tiles import tiles

# No graph from a user can hold a recipe, since a location that starts with a slash is refused.
PREFIX = "/recipe "
TILE = 256  # a transposed square of this side stays in the processor's cache
FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "exp": np.exp,
}
FP4_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
FP4_PAIRS = np.stack([np.tile(FP4_VALUES, 16), FP4_VALUES.repeat(16)], axis=1)  # of a byte, its low half first

type Shape = tuple[int, ...]
type ReadRange = Callable[[str, int, int], np.ndarray]


class Recipe(NamedTuple):
    operation: str
    shape: Shape
    arguments: Sequence[Any] = ()
    sources: Sequence[Recipe] = ()

    @classmethod
    def stored(cls, file: str, offset: int, dtype: str, shape: Sequence[int]) -> Recipe:
        return cls("stored", tuple(shape), (file, offset, dtype))

    @classmethod
    def joined(cls, parts: Sequence[Recipe], axis: int) -> Recipe:
        shape = _with(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return parts[0] if len(parts) == 1 else cls("joined", shape, (axis,), parts)

    @classmethod
    def stacked(cls, parts: Sequence[Recipe], axis: int) -> Recipe:
        return cls.joined([part.reshaped((*part.shape[:axis], 1, *part.shape[axis:])) for part in parts], axis)

    def reshaped(self, shape: Sequence[int]) -> Recipe:
        if self.operation in ("stored", "reshaped") or tuple(shape) == self.shape:
            return self._replace(shape=tuple(shape))
        return Recipe("reshaped", tuple(shape), (), (self,))

    def permuted(self, axes: Sequence[int]) -> Recipe:
        if self.operation == "permuted":
            return self.sources[0].permuted([self.arguments[axis] for axis in axes])
        if list(axes) == sorted(axes):
            return self
        return Recipe("permuted", tuple(self.shape[axis] for axis in axes), tuple(axes), (self,))

    def sliced(self, axis: int, span: range) -> Recipe:
        """Parts that the slice misses are dropped, so that one expert's recipe does not hold the whole layer's."""
        shape = _with(self.shape, axis, len(span))
        if shape == self.shape:
            return self
        if self.operation == "stored" and span.step == 1 and math.prod(shape[:axis]) == 1:
            file, offset, dtype = self.arguments
            step = math.prod(shape[axis + 1 :]) * np.dtype(dtype).itemsize
            return Recipe.stored(file, offset + span.start * step, dtype, shape)
        if self.operation == "joined" and self.arguments[0] != axis:
            return Recipe.joined([part.sliced(axis, span) for part in self.sources], self.arguments[0])
        if self.operation == "joined" and span.step == 1:
            return Recipe.joined([part.sliced(axis, own) for part, own in _overlaps(self.sources, axis, span)], axis)
        if self.operation == "reshaped" and self.sources[0].shape == (1, *self.shape):
            return self.sources[0].sliced(axis + 1, span).reshaped(shape)
        return Recipe("sliced", shape, (axis, span.start, span.stop, span.step), (self,))

    def leaves(self) -> Iterator[Recipe]:
        """The stored tensors that it is made from."""
        if self.operation == "stored":
            yield self
        for source in self.sources:
            yield from source.leaves()

    @property
    def location(self) -> str:
        return PREFIX + json.dumps(self, separators=(",", ":"))


@lru_cache(64)
def recipe_at(location: str) -> Recipe | None:
    """None if the location is a file's name."""

    def parsed(operation: str, shape: list[int], arguments: list[Any], sources: list[Any]) -> Recipe:
        return Recipe(operation, tuple(shape), arguments, [parsed(*source) for source in sources])

    return parsed(*json.loads(location.removeprefix(PREFIX))) if location.startswith(PREFIX) else None


def files_behind(location: str) -> set[str]:
    recipe = recipe_at(location)
    return {leaf.arguments[0] for leaf in recipe.leaves()} if recipe else {location}


class Replayer:
    def __init__(self, read_range: ReadRange) -> None:
        self._read_range = read_range
        # A band of a transposed matrix needs all of the stored one, and the next band will need it again.
        self._transposed: tuple[Recipe, np.ndarray] | None = None

    def raw(self, recipe: Recipe, dtype: np.dtype, offset: int, length: int) -> np.ndarray:
        """Some bytes of the tensor as it would be stored in `dtype`."""
        row_bytes = math.prod(recipe.shape[1:]) * dtype.itemsize
        first = offset // row_bytes
        rows = self._rows(recipe, range(first, -(-(offset + length) // row_bytes)))
        return _contiguous(rows, dtype).reshape(-1).view(np.uint8)[offset - first * row_bytes :][:length]

    def _rows(self, recipe: Recipe, span: range) -> np.ndarray:
        """They stay in their stored type and order for as long as they can."""
        shape, source = _with(recipe.shape, 0, len(span)), recipe.sources[0] if recipe.sources else recipe
        step: tuple[Any, ...] = (recipe.operation, *recipe.arguments)
        match step:
            case "stored", file, offset, dtype:
                row_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize
                content = self._read_range(file, offset + span.start * row_bytes, len(span) * row_bytes)
                return content.view(dtype).reshape(shape)
            case ("reshaped",):
                wanted, given = math.prod(shape[1:]), math.prod(source.shape[1:])
                first = span.start * wanted // given
                flat = self._rows(source, range(first, -(-span.stop * wanted // given))).reshape(-1)
                return flat[span.start * wanted - first * given :][: math.prod(shape)].reshape(shape)
            case "permuted", 0, *axes:
                return self._rows(source, span).transpose(0, *axes)
            case "permuted", *axes:
                return self._whole(source, keeps=shape != recipe.shape).transpose(axes)[span.start : span.stop]
            case "sliced", 0, start, stop, stride:
                own = range(start, stop, stride)[span.start : span.stop]
                return self._rows(source, range(own[0], own[-1] + 1))[::stride]
            case "sliced", axis, *bounds:
                return self._rows(source, span)[(slice(None),) * axis + (slice(*bounds),)]
            case "joined", 0:
                return _concatenated([self._rows(*overlap) for overlap in _overlaps(recipe.sources, 0, span)], 0)
            case "joined", axis:
                return _concatenated([self._rows(part, span) for part in recipe.sources], axis)
            case "repeated", *counts:  # each element, as a block's scale is
                values = self._whole(source, keeps=False)[np.array(span) // counts[0]].astype(np.float32)
                for axis, count in enumerate(counts[1:], 1):
                    values = values.repeat(count, axis)[(slice(None),) * axis + (slice(shape[axis]),)]
                return values
            case ("mxfp4",):
                blocks, exponents = (self._rows(part, span) for part in recipe.sources)
                values = FP4_PAIRS[blocks].reshape(*exponents.shape, -1)
                values *= exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)[..., None]
                return values.reshape(shape)
            case function, *numbers:  # of sources that have its shape
                operands = [self._rows(part, span).astype(np.float32) for part in recipe.sources]
                return FUNCTIONS[function](*operands, *map(np.float32, numbers))
        raise AssertionError(recipe.operation)

    def _whole(self, recipe: Recipe, keeps: bool) -> np.ndarray:
        if (kept := self._transposed) and kept[0] is recipe:
            return kept[1]
        values = self._rows(recipe, range(recipe.shape[0]))
        if keeps:
            self._transposed = recipe, values
        return values


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _overlaps(parts: Sequence[Recipe], axis: int, span: range) -> Iterator[tuple[Recipe, range]]:
    """Those of the parts, end to end along `axis`, that `span` meets, each with its own share of it."""
    start = 0
    for part in parts:
        stop = start + part.shape[axis]
        if start < span.stop and span.start < stop:
            yield part, range(max(span.start, start) - start, min(span.stop, stop) - start)
        start = stop


def _concatenated(parts: list[np.ndarray], axis: int) -> np.ndarray:
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def _contiguous(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if values.ndim < 2 or values.strides[-1] == values.itemsize:
        return np.ascontiguousarray(values, dtype)
    result = np.empty(values.shape, dtype)
    for columns in tiles(values.shape[-1], TILE):
        for rows in tiles(values.shape[-2], TILE):
            result[..., rows, columns] = values[..., rows, columns]
    return result
