"""Fix a graph's dynamic dimensions, for runtimes that compile it for one shape."""

import re
from collections.abc import Iterable, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from shards.errors import InputError
from shards.graph.onnx_graph import name_of
from shards.inputs.detect import free_inputs


def _parse(entries: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """Each dimension's size, or each input's shape."""
    sizes: dict[str, tuple[int, ...]] = {}
    for entry in entries:
        if not (match := re.fullmatch(r"\s*(.+?)\s*[=:]\s*(\d{1,9}(\s*[x,]\s*\d{1,9})*)\s*", entry)):
            raise InputError(f"--dim cannot be {entry[:80]!r}. Write it as batch_size=1 or pixel_values=1x3x224x224.")
        shape = tuple(map(int, re.findall(r"\d+", match[2])))
        if sizes.setdefault(match[1], shape) != shape:
            raise InputError(f"--dim gives {match[1]} twice. Keep one.")
    return sizes


def fix_dimensions(models: Sequence[ir.Model], entries: Iterable[str]) -> None:
    inputs = [value for model in models for value in free_inputs(model.graph)]
    dynamic = sorted({name for value in inputs for name in _names(value) if name})
    sizes: dict[str, int] = {}
    for name, shape in _parse(entries).items():
        named = [value for value in inputs if value.name == name]
        if not named and (name not in dynamic or len(shape) > 1):
            raise InputError(
                f"--dim {name} must give one size to a dynamic dimension ({', '.join(dynamic) or 'there are none'}), "
                f"or a shape to an input ({', '.join(map(name_of, inputs))})."
            )
        found = [pair for value in named for pair in _give_shape(value, shape)] if named else [(name, shape[0])]
        for dimension, size in found:
            if sizes.setdefault(dimension, size) != size:
                raise InputError(f"--dim makes {dimension} both {sizes[dimension]} and {size}. Make them agree.")
    for model in models:
        for value in [*model.graph.inputs, *(value for node in model.graph.all_nodes() for value in node.outputs)]:
            if value.shape is not None:
                dims = zip(_names(value), value.shape, strict=True)
                value.shape = ir.Shape([sizes.get(name or "", dim) for name, dim in dims])
        ShapeInferencePass(check_type=False, strict_mode=False)(model)


def _names(value: ir.Value) -> list[str | None]:
    return [None if isinstance(dim, int) else dim.value for dim in value.shape or ()]


def _give_shape(value: ir.Value, shape: tuple[int, ...]) -> list[tuple[str, int]]:
    """Returns the sizes that this gives to named dimensions, which other values share."""
    declared, names = value.shape, _names(value)
    if declared is not None and (
        len(declared) != len(shape)
        or any(isinstance(dim, int) and dim != size for dim, size in zip(declared, shape, strict=True))
    ):
        raise InputError(f"--dim gives {value.name} the shape {list(shape)}, and the model takes {declared}.")
    value.shape = ir.Shape(shape)
    return [(name, size) for name, size in zip(names, shape, strict=False) if name]
