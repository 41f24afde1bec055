"""Torch tensors that hold recipes in place of values, so that a builder's work on the weights is only recorded."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

from shards.recipes import FUNCTIONS, Recipe

UNCHANGED = ("_to_copy", "alias", "clone", "contiguous", "detach", "lift_fresh")  # the graph says which type it wants
RESHAPES = ("_unsafe_view", "reshape", "squeeze", "unsqueeze", "view")


class Traced(torch.Tensor):
    """It passes for an fp32 tensor on the CPU, whatever the checkpoint stores."""

    recipe: Recipe
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, recipe: Recipe, dtype: torch.dtype = torch.float32) -> Traced:
        tensor = torch.Tensor._make_wrapper_subclass(cls, recipe.shape, dtype=dtype)
        tensor.recipe = recipe
        return tensor

    def __init__(self, recipe: Recipe, dtype: torch.dtype = torch.float32) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, options = function.overloadpacket.__name__, kwargs or {}
        if name == "count_nonzero":  # builders leave out a bias of zeros, and it does no harm to keep one
            return torch.tensor(args[0].numel())
        if name == "equal":  # asked of a tied head that is stored apart; opening.py has compared the two
            return True
        if name in UNCHANGED:
            return Traced(args[0].recipe, options.get("dtype") or args[0].dtype)
        if name in RESHAPES:
            return Traced(args[0].recipe.reshaped(function(_meta(args[0]), *args[1:], **options).shape))
        result = _apply(name, *args, **options)
        return Traced(result) if isinstance(result, Recipe) else [Traced(part) for part in result]


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, device="meta")


def _apply(name: str, first: Any, *rest: Any, **options: Any) -> Recipe | list[Recipe]:
    if name in ("cat", "stack") and all(isinstance(part, Traced) for part in first):
        axis = (rest or [options.get("dim", 0)])[0] % (first[0].ndim + (name == "stack"))
        if len({part.shape if name == "stack" else part.shape[:axis] + part.shape[axis + 1 :] for part in first}) > 1:
            raise RuntimeError("tensors of different shapes cannot be joined")
        return (Recipe.joined if name == "cat" else Recipe.stacked)([part.recipe for part in first], axis)
    if not isinstance(first, Traced) or options:
        raise NotImplementedError(f"the builder applies torch's {name} to a weight")
    recipe, axes = first.recipe, list(range(first.ndim))
    call: tuple[Any, ...] = (name, *rest)
    match call:
        case ("t",):
            return recipe.permuted(axes[::-1])
        case "permute", order:
            return recipe.permuted([axes[axis] for axis in order])
        case "transpose", one, other:
            axes[one], axes[other] = axes[other], axes[one]
            return recipe.permuted(axes)
        case "slice", axis, *bounds:
            return recipe.sliced(axes[axis], range(recipe.shape[axis])[slice(*bounds, *[None] * (3 - len(bounds)))])
        case "select", axis, index:
            return _selected(recipe, axes[axis], index % recipe.shape[axis])
        case "unbind", *axis:
            return [_selected(recipe, axes[sum(axis)], index) for index in range(recipe.shape[sum(axis)])]
        case "split", int(size), *axis:
            return _split(recipe, axes[sum(axis)], [size] * -(-recipe.shape[sum(axis)] // size))
        case "split_with_sizes", sizes, *axis:
            return _split(recipe, axes[sum(axis)], sizes)
        case _, Traced() as other if name in FUNCTIONS and other.shape == first.shape:
            return Recipe(name, recipe.shape, (), (recipe, other.recipe))
        case _ if name in FUNCTIONS and all(isinstance(number, int | float) for number in rest):
            return Recipe(name, recipe.shape, rest, (recipe,))
    raise NotImplementedError(f"the builder applies torch's {name} to a weight")


def _selected(recipe: Recipe, axis: int, index: int) -> Recipe:
    return recipe.sliced(axis, range(index, index + 1)).reshaped(recipe.shape[:axis] + recipe.shape[axis + 1 :])


def _split(recipe: Recipe, axis: int, sizes: Sequence[int]) -> list[Recipe]:
    whole = range(recipe.shape[axis])
    return [recipe.sliced(axis, whole[start:stop]) for start, stop in pairwise(accumulate(sizes, initial=0))]
