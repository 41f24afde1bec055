"""Choose the nodes that work on quantized activations, and say why each of the others stays float."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from shards.activations.config import ALL, ActivationConfig
from shards.activations.operator_table import OPERATORS, has_role, operands_of, operator_of
from shards.graph.onnx_graph import SHAPE_READERS, constant_behind, inputs_of, is_fed, is_standard
from shards.spec import Weight
from shards.tensors import INLINE_LIMIT

Obstacle = Callable[["Selection", ir.Node], str | None]
LARGEST_CONSTANT = 2**22  # values; the driver rounds these itself
AMONG_FLOATS = "its neighbours are float, so quantizing it would cost time and accuracy"


class Selection:
    """Products with a weight are always chosen. Other operators are where they lie between chosen ones, or are named.

    Taking a node out never adds to the values that need a range, so one calibration serves every smaller choice.
    """

    def __init__(
        self, graph: ir.Graph, config: ActivationConfig, weights: Mapping[ir.Node, Weight], obstacle: Obstacle
    ) -> None:
        """`obstacle` gives any reason, from outside the graph, for a node to stay float."""
        self._graph, self._config, self._weights, self._obstacle = graph, config, weights, obstacle
        self._data, self._adapted = self._find_data(), self._find_adapted()
        self.reasons: dict[ir.Node, str] = {}
        self.chosen: dict[ir.Node, None] = {}
        for node in filter(self._is_candidate, graph.all_nodes()):
            if reason := self._unfit(node) or obstacle(self, node):
                self.reasons[node] = reason
            else:
                self.chosen[node] = None
        while idle := [node for node in self.chosen if not self._pays(node)]:
            for node in idle:
                del self.chosen[node]
                self.reasons[node] = AMONG_FLOATS

    def activations_of(self, node: ir.Node) -> list[ir.Value]:
        operands = operands_of(node)[: 1 if node in self._weights else None]
        return [value for value in operands if constant_behind(value) is None]

    def bound_of(self, node: ir.Node) -> ir.Node | None:
        """The Relu or Clip that alone reads a node's output, and whose range can stand for it."""
        output = node.outputs[0]
        if len(readers := output.consumers()) != 1 or output.is_graph_output() or readers[0].graph is not node.graph:
            return None
        reader = readers[0]
        return reader if has_role(reader, "bounds") and _holds_zero(reader) and self._is_free(reader) else None

    def result_of(self, node: ir.Node) -> ir.Value:
        return (self.bound_of(node) or node).outputs[0]

    def may_give_codes(self, node: ir.Node) -> bool:
        return self._config.is_static and not self._config.is_fp8 and node.op_type != "Attention"

    def must_give_codes(self, node: ir.Node) -> bool:
        """A matrix product alone has an integer kernel with a float output."""
        return self.may_give_codes(node) and (node.op_type not in ("MatMul", "Gemm") or ALL in self._config.operators)

    def gives_codes(self, node: ir.Node) -> bool:
        if node not in self.chosen or not self.may_give_codes(node):
            return False
        return self.must_give_codes(node) or all(self._demand(self.result_of(node)))

    def carries(self, node: ir.Node) -> bool:
        """Whether a node can pass on its input's codes."""
        return has_role(node, "moves") and len(node.outputs) == 1 and self._is_free(node)

    def ranged(self) -> Iterator[tuple[ir.Node, ir.Value]]:
        """The values that calibration must measure, each with a node that needs it."""
        for node in self.chosen:
            yield from ((node, value) for value in self.activations_of(node))
            if self.gives_codes(node) and not OPERATORS[node.op_type].fixed_range:
                yield self.bound_of(node) or node, self.result_of(node)

    def _is_free(self, node: ir.Node) -> bool:
        return self._obstacle(self, node) is None

    def _is_candidate(self, node: ir.Node) -> bool:
        if node in self._weights:
            return True
        computes = has_role(node, "product") or has_role(node, "computes")
        return computes and self._config.is_static and any(value in self._data for value in operands_of(node))

    def _unfit(self, node: ir.Node) -> str | None:
        config = self._config
        if config.operators and not config.names(node.op_type):
            return "--operators leaves it out"
        if node.graph is not self._graph and not config.is_bytes:
            return "inside a branch, only the 8-bit integer operators load"
        if node in self._weights:
            return None
        if node in self._adapted:
            return "it is part of an adapter, and another that is fed would have other ranges"
        constants = [tensor for value in operands_of(node) if (tensor := constant_behind(value)) is not None]
        is_product = has_role(node, "product")
        if is_product and (node.op_type != "MatMul" or any(value not in self._data for value in operands_of(node))):
            return "its weight stays float"
        if config.is_fp8 and not is_product:
            return "FP8 is for products only"
        if any(tensor.size > LARGEST_CONSTANT for tensor in constants):
            return "its constant is too large"
        if _masks(node) or (node.op_type == "Softmax" and _masks(operands_of(node)[0].producer())):
            return "masked scores do not fit a range"
        if node.op_type == "AveragePool" and set(node.attributes.get_ints("dilations") or [1]) != {1}:
            return "QLinearAveragePool has no dilations"
        if not config.operators and (product := self.product_before(node)):
            return f"it adds a bias to the float output of a {product.op_type}"
        return None

    def product_before(self, node: ir.Node) -> ir.Node | None:
        """The MatMul to which a node adds a constant vector, if that is what it does."""
        if not is_standard(node, "Add") or len(operands := self.activations_of(node)) != 1:
            return None
        product = operands[0].producer()
        if product is None or product not in self._weights or product.op_type != "MatMul":
            return None
        bias = next(constant_behind(value) for value in operands_of(node) if value is not operands[0])
        return product if bias is not None and bias.shape.numpy() == (self._weights[product].n,) else None

    def _pays(self, node: ir.Node) -> bool:
        if node in self._weights or self._config.operators:
            return True
        return all(map(self._arrives_coded, self.activations_of(node))) and any(self._demand(self.result_of(node)))

    def _arrives_coded(self, value: ir.Value) -> bool:
        while (node := value.producer()) is not None and self.carries(node):
            value = operands_of(node)[0]
        if node is not None and has_role(node, "bounds"):
            source = operands_of(node)[0].producer()
            node = source if source in self.chosen and source is not None and self.bound_of(source) is node else None
        return node is not None and self.gives_codes(node)

    def _demand(self, value: ir.Value) -> Iterator[bool]:
        """For each reader of a value, past those that only move it, whether it takes codes."""
        readers = [node for node in value.consumers() if node.op_type not in SHAPE_READERS]
        if value.is_graph_output() or not readers:
            yield False
        for node in readers:
            if self.carries(node) and value in operands_of(node) and not OPERATORS[node.op_type].gives_indices:
                yield from self._demand(node.outputs[0])
            else:
                yield node in self.chosen and value in operands_of(node)

    def _find_adapted(self) -> set[ir.Node]:
        """From each default that may be fed, up to the sum in which its branch joins the model."""
        pending, nodes = list(filter(is_fed, self._graph.inputs)), set[ir.Node]()
        while pending:
            for node in set(pending.pop().consumers()) - nodes:
                nodes.add(node)
                pending += node.outputs if is_standard(node, "Cast", "MatMul", "Mul", "Transpose") else ()
        return nodes

    def _find_data(self) -> set[ir.Value]:
        """The values that come from a float input or a weight, and not just from shapes, ids and masks."""
        inputs = (value for value in self._graph.inputs if not value.is_initializer())
        data = {value for value in inputs if value.dtype and value.dtype.is_floating_point()}
        for node in self._graph.all_nodes():
            reads = node.op_type not in SHAPE_READERS and any(value in data for value in inputs_of(node))
            entry, table = operator_of(node), constant_behind(node.inputs[0]) if is_standard(node, "Gather") else None
            looks_up = table is not None and table.dtype.is_floating_point()
            if (reads or looks_up or node in self._weights) and not (entry and entry.gives_indices):
                data.update(node.outputs)
        return data


def _masks(node: ir.Node | None) -> bool:
    """Whether a node may put a huge negative number into attention scores. Calibration rows need not show it."""
    if node is None or not is_standard(node, "Add", "Where") or not _feeds_softmax(node):
        return False
    constants = (constant_behind(value) for value in node.inputs)
    return node.op_type == "Where" or not any(tensor is not None and len(tensor.shape) == 1 for tensor in constants)


def _feeds_softmax(node: ir.Node) -> bool:
    return any(
        reader.op_type == "Softmax" or (is_standard(reader, "Cast", "Reshape", "Max") and _feeds_softmax(reader))
        for reader in node.outputs[0].consumers()
    )


def _holds_zero(node: ir.Node) -> bool:
    """Whether a Relu's or Clip's bounds are known, and lie on both sides of zero, as a range's ends do."""
    for sign, bound in zip((-1, 1), node.inputs[1:], strict=False):
        if bound is not None:
            tensor = constant_behind(bound)
            if tensor is None or isinstance(tensor, ir.ExternalTensor) or tensor.nbytes > INLINE_LIMIT:
                return False
            if np.any(sign * tensor.numpy() < 0):
                return False
    return True
