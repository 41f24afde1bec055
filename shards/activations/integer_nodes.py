"""Rewrite the chosen nodes to work on quantized activations, as QDQ or as integer operators."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from shards.activations.calibrated import RangeLookup
from shards.activations.node_selection import Selection
from shards.activations.operator_table import OPERATORS, bias_of, operands_of
from shards.activations.qdq_nodes import FLOAT, Coded, Coder, Scale
from shards.graph.editor import CONTRIB, Editor
from shards.graph.onnx_graph import constant_behind, name_of
from shards.spec import Weight
from shards.weights.layout import layout

INT32 = np.iinfo(np.int32)


class Bias(NamedTuple):
    """In int32, on the grid of a product's sums."""

    codes: ir.Value
    scales: np.ndarray


class IntegerRewriter:
    def __init__(
        self,
        editor: Editor,
        selection: Selection,
        ranges: RangeLookup,
        lookups: Mapping[ir.Node, Weight],
        float_type: ir.DataType,
    ) -> None:
        """`lookups` has the table of each node that looks tokens up in one."""
        self._model, self._editor, self._ranges, self._float_type = editor.model, editor, ranges, float_type
        self._config, self._lookups, self._weights = ranges.config, lookups, {**ranges.weights, **lookups}
        self._coder = Coder(editor, self._config.grid)
        self._declared: dict[str, Coded] = {}
        # Everything is read from `selection` now, since the edits change what it would say.
        self._chosen = chosen = selection.chosen
        self._carriers = set(filter(selection.carries, editor.model.graph.all_nodes()))
        self._bounds = {node: selection.bound_of(node) for node in chosen}
        self._input_ranges = {
            node: [ranges.span(value, self._weights.get(node)) for value in operands_of(node)] for node in chosen
        }
        self._output_ranges = {
            node: span
            for node in filter(selection.gives_codes, chosen)
            if (span := OPERATORS[node.op_type].fixed_range or ranges.span(selection.result_of(node)))
        }
        self._bias_adds = {
            product: node for node in selection.reasons if (product := selection.product_before(node)) in chosen
        }

    def rewrite(self) -> None:
        for node in list(self._model.graph.all_nodes()):
            if node in self._lookups:
                self._look_up(node, self._weights[node])
            elif node in self._chosen:
                self._quantize(node)
            elif node in self._weights and self._config.smooths:  # its float weight lacks the gains
                self._as_weight_only(node, self._weights[node])
            elif node in self._carriers and operands_of(node)[0] in self._coder.born_coded:
                self._carry(node)
        self._coder.finish()

    def _quantize(self, node: ir.Node) -> None:
        coder, weight, operands = self._coder, self._weights.get(node), []
        ranged = list(zip(operands_of(node), self._input_ranges[node], strict=True))
        for value, span in ranged[:1] if weight else ranged:
            if constant_behind(value) is None:
                operands.append(coder.encode(value, node, span, self._type_of(node)))
            else:
                operands.append(coder.constant(name_of(value), self._ranges.constant(value)))
        span, result = self._output_ranges.get(node), name_of((self._bounds[node] or node).outputs[0])
        output = coder.scale(result, span) if span else None
        if weight and node.op_type == "Attention" and self._config.is_bytes:
            self._as_qattention(node, operands[0], weight)
        elif weight and self._config.is_dynamic:
            self._replace(node, self._dynamic_product(node, operands[0], weight))
        elif self._is_qdq(node):
            self._as_qdq(node, operands, weight, output)
        else:
            self._as_integer(node, operands, weight, output)

    def _as_qdq(self, node: ir.Node, operands: list[Coded], weight: Weight | None, output: Scale | None) -> None:
        """The float operator between DequantizeLinear and QuantizeLinear, which a runtime fuses."""
        coder, late_bias = self._coder, None
        inputs = [coder.dequantize(node, operand.parts) for operand in operands]
        if weight:
            inputs.append(self._dequantized(node, weight))
            if bias := self._bias(node, bias_of(node), operands[0], weight):
                inputs.append(self._dequantized_bias(node, bias))
            elif (vector := bias_of(node)) is not None and node.op_type == "Gemm" and not self._config.is_fp8:
                late_bias, output = vector, None
            elif vector is not None:
                inputs.append(self._widened(node, vector))
            if not output and node in self._bias_adds:
                self._quantize_added_bias(self._bias_adds[node], node, operands[0], weight)
        result = self._successor(node, inputs)
        if late_bias is not None:
            result = self._add(node, result, late_bias)
        if output is None:
            self._replace(node, result)
            return
        bound = self._bounds[node]
        if bound and self._config.symmetric:  # its range reaches past the bound, which must therefore stay
            limits = [value and self._widened(node, value) for value in bound.inputs[1:]]
            result = self._editor.insert(node, bound.op_type, [result, *limits], f"{name_of(result)}.bounded")
        self._replace_with_codes(node, coder.quantize(node, result, output, name_of(node.outputs[0])), bound)

    def _as_integer(self, node: ir.Node, operands: list[Coded], weight: Weight | None, output: Scale | None) -> None:
        """The operator's integer form."""
        entry, attributes = OPERATORS[node.op_type], self._attributes(node)
        operands = [*operands, self._declare(weight)] if weight else operands
        parts = [part for operand in operands for part in operand.parts]
        bias = self._bias(node, bias_of(node), operands[0], weight) if weight else None
        late_bias = bias_of(node) if weight and not bias else None  # added in float, so the result is float too
        if late_bias is not None:
            output = None
        output_grid = [output.scale, output.zero] if output else []
        op_type, domain = entry.integer, entry.domain
        inputs: Sequence[ir.Value | None]
        if node.op_type == "MatMul" and not output:
            op_type, domain, (a, b) = "MatMulIntegerToFloat", CONTRIB, operands
            inputs = [a.codes, b.codes, a.grid.scale, b.grid.scale, a.grid.zero, b.grid.zero]
        elif node.op_type == "Gemm":
            inputs = [*parts, bias.codes if bias else None, *output_grid]
        elif node.op_type == "Concat":
            inputs = [*output_grid, *parts]
        else:
            inputs = [*parts, *output_grid, *([bias.codes] if bias else [])]
        if node.op_type == "Softmax":
            attributes = {"axis": -1, **attributes, "opset": self._model.opset_imports[""]}
        elif node.op_type == "AveragePool":
            attributes.pop("dilations", None)
        result = self._successor(node, inputs, op_type, attributes, domain)
        if output:
            self._replace_with_codes(
                node, Coded(result, output), None if self._config.symmetric else self._bounds[node]
            )
        else:
            self._replace(node, result if late_bias is None else self._add(node, result, late_bias))

    def _dynamic_product(self, node: ir.Node, operand: Coded, weight: Weight) -> ir.Value:
        editor, stem, coded = self._editor, name_of(node.outputs[0]), self._declare(weight)
        op_type, attributes, scales, zeros = "MatMulInteger", {}, coded.grid.scale, coded.grid.zero
        bias = bias_of(node)
        if weight.kernel:
            assert weight.linear is not None
            op_type, attributes = "ConvInteger", self._attributes(node)
            zeros = editor.constant(f"{stem}.zero", weight.linear.fit(0, 0)[1])  # it takes one for all channels
            shape = editor.constant(f"{stem}.shape", np.array([-1] + [1] * (len(weight.kernel) - 2), np.int64))
            scales = editor.insert(node, "Reshape", [scales, shape], f"{stem}.scales")
            bias = bias and editor.insert(node, "Reshape", [bias, shape], f"{stem}.bias")
        sums = self._successor(node, [operand.codes, coded.codes, operand.grid.zero, zeros], op_type, attributes)
        scales = editor.insert(node, "Mul", [operand.grid.scale, scales], f"{stem}.scales")
        result = editor.insert(node, "Mul", [self._coder.cast(node, sums, ir.DataType.INT32, FLOAT), scales], stem)
        return result if bias is None else self._add(node, result, bias)

    def _as_qattention(self, node: ir.Node, operand: Coded, weight: Weight) -> None:
        """QAttention, in either format: no runtime fuses QDQ around Attention. It may have a second output."""
        coded, old = self._declare(weight), list(node.inputs)
        _, _, bias, mask, past = (*old, None, None)[:5]
        scales, zeros = (operand.grid.scale, coded.grid.scale), (operand.grid.zero, coded.grid.zero)
        inputs = [operand.codes, coded.codes, bias, *scales, mask, *zeros, past]
        node.op_type = "QAttention"
        node.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            node.replace_input_with(index, value)
        for value in old[:2]:
            self._editor.drop_if_unread(value)

    def _carry(self, node: ir.Node) -> None:
        """Move or select codes, where the operator moved or selected floats."""
        coded, is_qdq = self._coder.born_coded[operands_of(node)[0]], self._is_qdq(node)
        moved = self._coder.dequantize(node, coded.parts) if is_qdq else coded.codes
        result = self._successor(node, [moved, *node.inputs[1:]])
        if OPERATORS[node.op_type].gives_indices:
            self._editor.replace(node, result)
        elif is_qdq:
            self._replace_with_codes(node, self._coder.quantize(node, result, coded.grid, name_of(node.outputs[0])))
        else:
            self._replace_with_codes(node, Coded(result, coded.grid))

    def _as_weight_only(self, node: ir.Node, weight: Weight) -> None:
        """ONNX Runtime turns this into MatMulNBits."""
        # It fails to load a branch that dequantizes an outer weight.
        matrix = self._dequantized(node if node.graph is self._model.graph else self._model.graph[0], weight)
        result = self._successor(node, [self._widened(node, operands_of(node)[0]), matrix], "MatMul", {})
        self._replace(node, result if (bias := bias_of(node)) is None else self._add(node, result, bias))

    def _look_up(self, node: ir.Node, weight: Weight) -> None:
        assert weight.linear is not None
        editor, stem, coded, ids = self._editor, f"{weight.name}.lookup", self._declare(weight), node.inputs[1]
        table = coded.codes
        if not weight.by_rows:
            table = editor.insert(node, "Transpose", [table], f"{stem}.table", {"perm": [1, 0]})
        codes = editor.insert(node, "Gather", [table, ids], stem)
        if not weight.linear.per_channel:
            self._replace(node, self._coder.dequantize(node, [codes, *coded.parts[1:]]))
            return
        last = editor.constant(f"{stem}.axis", np.array([-1], np.int64))

        def of_each_token(vector: ir.Value) -> ir.Value:
            return editor.insert(node, "Unsqueeze", [editor.insert(node, "Gather", [vector, ids], stem), last], stem)

        code_type = ir.DataType.from_numpy(weight.linear.dtype)
        rows = self._coder.cast(node, codes, code_type, FLOAT)
        if code_type == ir.DataType.UINT8:
            zeros = self._coder.cast(node, of_each_token(coded.grid.zero), code_type, FLOAT)
            rows = editor.insert(node, "Sub", [rows, zeros], stem)
        self._replace(node, editor.insert(node, "Mul", [rows, of_each_token(coded.grid.scale)], stem))

    def _declare(self, weight: Weight) -> Coded:
        if weight.name not in self._declared:
            codes, scales, zeros = (
                self._editor.solved(f"{weight.name}.{part}", part, weight.label, dtype, shape)
                for part, (dtype, shape) in layout(weight).items()
            )
            self._declared[weight.name] = Coded(codes, Scale(scales, zeros))
        return self._declared[weight.name]

    def _dequantized(self, before: ir.Node, weight: Weight) -> ir.Value:
        assert weight.linear is not None
        axis = int(not weight.by_rows) if weight.linear.per_channel else None
        return self._coder.dequantize(before, self._declare(weight).parts, axis)

    def _bias(self, node: ir.Node, bias: ir.Value | None, operand: Coded, weight: Weight) -> Bias | None:
        """None unless it is a constant vector that the integer operator takes."""
        if self._config.is_fp8 or node.op_type == "Attention" or not self._ranges.is_vector(bias, weight):
            return None
        assert bias is not None and operand.grid.step is not None
        scales = np.asarray(operand.grid.step * self._ranges.scales(weight))
        codes = np.clip(np.rint(self._ranges.constant(bias).astype(np.float64) / scales), INT32.min, INT32.max)
        return Bias(self._editor.constant(f"{name_of(bias)}.codes", codes.astype(np.int32)), scales)

    def _dequantized_bias(self, before: ir.Node, bias: Bias) -> ir.Value:
        scale = self._editor.constant(f"{name_of(bias.codes).removesuffix('.codes')}.scales", bias.scales)
        return self._coder.dequantize(before, [bias.codes, scale], 0 if bias.scales.ndim else None)

    def _quantize_added_bias(self, add: ir.Node, product: ir.Node, operand: Coded, weight: Weight) -> None:
        """ONNX Runtime may fuse MatMul and Add into Gemm, which it runs in float unless the bias is int32."""
        index = int(add.inputs[0] is product.outputs[0])
        old = add.inputs[index]
        assert old is not None
        fits = self._type_of(product) == FLOAT and self._ranges.holds_bias(old, weight, operand.grid.step)
        if fits and (bias := self._bias(product, old, operand, weight)):
            add.replace_input_with(index, self._dequantized_bias(product, bias))
            self._editor.drop_if_unread(old)

    def _successor(
        self,
        node: ir.Node,
        inputs: Sequence[ir.Value | None],
        op_type: str | None = None,
        attributes: Mapping[str, Any] | None = None,
        domain: str = "",
    ) -> ir.Value:
        """The node that takes over `node`'s work, and its name."""
        attributes = self._attributes(node) if attributes is None else attributes
        stem = f"{name_of(node.outputs[0])}.computed"
        return self._editor.insert(node, op_type or node.op_type, inputs, stem, attributes, domain, name=node.name)

    def _attributes(self, node: ir.Node) -> dict[str, Any]:
        """A Gemm's weight is stored `[K, N]`, and its factors are 1."""
        return {} if node.op_type == "Gemm" else dict(node.attributes)

    def _add(self, node: ir.Node, result: ir.Value, bias: ir.Value) -> ir.Value:
        return self._editor.insert(node, "Add", [result, self._widened(node, bias)], f"{name_of(result)}.biased")

    def _widened(self, node: ir.Node, value: ir.Value) -> ir.Value:
        return self._coder.cast(node, value, self._type_of(node), FLOAT)

    def _replace(self, node: ir.Node, result: ir.Value) -> ir.Value:
        result = self._coder.cast(node, result, FLOAT, self._type_of(node))
        self._editor.replace(node, result)
        return result

    def _replace_with_codes(self, node: ir.Node, coded: Coded, folded: ir.Node | None = None) -> None:
        """Put codes in place of a node's output, and of the `folded` Relu's or Clip's. Float readers get them back."""
        restored = self._replace(node, self._coder.dequantize(node, coded.parts))
        if folded:
            self._editor.replace(folded, restored)
        self._coder.born_coded[restored] = coded

    def _is_qdq(self, node: ir.Node) -> bool:
        """ONNX Runtime 1.32 fails to load a branch that dequantizes an outer weight."""
        return self._config.is_qdq and node.graph is self._model.graph

    def _type_of(self, node: ir.Node) -> ir.DataType:
        if node in self._weights:
            return ir.DataType.from_numpy(self._weights[node].float_type)
        return node.outputs[0].dtype or self._float_type
