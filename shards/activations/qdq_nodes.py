"""Put QuantizeLinear and DequantizeLinear around values, each once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from algorithms.grids.linear import FP8, Linear
from algorithms.statistics.ranges import Range
from shards.activations.operator_table import has_role
from shards.graph.editor import Editor
from shards.graph.onnx_graph import name_of

FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True)
class Scale:
    """A grid's scale and zero point in the graph."""

    scale: ir.Value
    zero: ir.Value
    step: np.ndarray | None = None  # the scale's value, where it is known before the model runs


@dataclass(frozen=True)
class Coded:
    codes: ir.Value
    grid: Scale

    @property
    def parts(self) -> list[ir.Value]:
        return [self.codes, self.grid.scale, self.grid.zero]


class Coder:
    """The quantized operators take fp32 scales, so a 16-bit model's values are cast on their way in and out."""

    def __init__(self, editor: Editor, grid: Linear) -> None:
        self._editor, self._grid = editor, grid
        self._coded: dict[tuple[ir.Value, ir.Graph | None], Coded] = {}
        self.born_coded: dict[ir.Value, Coded] = {}  # by the float value that is made from them

    def scale(self, stem: str, span: Range) -> Scale:
        scale, zero = self._grid.fit(*span)
        return Scale(self._editor.constant(f"{stem}.scale", scale), self._editor.constant(f"{stem}.zero", zero), scale)

    def encode(self, value: ir.Value, reader: ir.Node, span: Range | None, float_type: ir.DataType) -> Coded:
        """The codes of `value`, for `reader`. With no `span`, its range is found on every run."""
        if value in self.born_coded:
            return self.born_coded[value]
        if (key := (value, reader.graph)) not in self._coded:
            stem, wide = name_of(value), self.cast(reader, value, float_type, FLOAT)
            if span is None:
                names = [f"{stem}.{part}" for part in ("codes", "scale", "zero")]
                codes, scale, zero = self._editor.insert_many(reader, "DynamicQuantizeLinear", [wide], names)
                self._coded[key] = Coded(codes, Scale(scale, zero))
            else:
                grid = self.scale(stem, span)
                self._coded[key] = self.quantize(reader, self._shielded(reader, wide, grid), grid, stem)
        return self._coded[key]

    def _shielded(self, before: ir.Node, value: ir.Value, grid: Scale) -> ir.Value:
        """ONNX Runtime 1.32 drops a Relu, and refuses a Clip, that leads to FP8. A Min at the grid's top hides them."""
        producer = value.producer()
        if self._grid.dtype != FP8 or not producer or not (has_role(producer, "bounds") or has_role(producer, "moves")):
            return value
        assert grid.step is not None
        top = self._editor.constant(f"{name_of(value)}.top", np.asarray(grid.step * np.float32(self._grid.ends[1])))
        return self._editor.insert(before, "Min", [value, top], f"{name_of(value)}.capped")

    def constant(self, stem: str, array: np.ndarray) -> Coded:
        span = float(array.min(initial=0)), float(array.max(initial=0))
        codes = self._grid.codes(array, *self._grid.fit(*span))
        return Coded(self._editor.constant(f"{stem}.codes", codes), self.scale(stem, span))

    def quantize(self, before: ir.Node, value: ir.Value, grid: Scale, stem: str) -> Coded:
        inputs = [value, grid.scale, grid.zero]
        return Coded(self._editor.insert(before, "QuantizeLinear", inputs, f"{stem}.codes"), grid)

    def dequantize(self, before: ir.Node, parts: Sequence[ir.Value], axis: int | None = None) -> ir.Value:
        stem = f"{name_of(parts[0]).removesuffix('.codes')}.dequantized"
        return self._editor.insert(before, "DequantizeLinear", parts, stem, {} if axis is None else {"axis": axis})

    def cast(self, before: ir.Node, value: ir.Value, source: ir.DataType, target: ir.DataType) -> ir.Value:
        if source == target:
            return value
        return self._editor.insert(before, "Cast", [value], f"{name_of(value)}.cast", {"to": int(target)})

    def finish(self) -> None:
        """Cuts are named by values, so codes take the name of the value that they stand for, and cross cuts for it."""
        for value, coded in self.born_coded.items():
            name = name_of(value)
            if not value.is_graph_output():
                value.name = self._editor.unique(f"{name}.dequantized")
                coded.codes.name = name
            self._editor.drop_if_unread(value)
