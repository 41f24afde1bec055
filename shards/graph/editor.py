"""Small edits to a graph, under names that are unique and the same on every run."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from shards.graph.onnx_graph import is_fed, name_of
from shards.spec import result_key

CONTRIB = "com.microsoft"


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._graph = model.graph
        self._taken = {
            *ir.convenience.create_value_mapping(model.graph),
            *(node.name for node in model.graph.all_nodes()),
        }
        self.result_keys: dict[str, str] = {}

    def insert(
        self,
        before: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        stem: str,
        attributes: Mapping[str, Any] | None = None,
        domain: str = "",
        name: str | None = None,
    ) -> ir.Value:
        return self.insert_many(before, op_type, inputs, [stem], attributes, domain, name)[0]

    def insert_many(
        self,
        before: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        stems: Sequence[str],
        attributes: Mapping[str, Any] | None = None,
        domain: str = "",
        name: str | None = None,
    ) -> list[ir.Value]:
        """A node with an output for each stem. It is named after the first, unless it takes over a `name`."""
        assert before.graph is not None
        outputs = [ir.Value(name=self.unique(stem)) for stem in stems]
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=name or outputs[0].name)
        before.graph.insert_before(before, node)
        self.model.opset_imports.setdefault(domain, 1)
        return outputs

    def replace(self, node: ir.Node, result: ir.Value) -> None:
        """Cuts are named by values, so `result` takes the name of the output that it replaces."""
        assert node.graph is not None
        old, inputs = node.outputs[0], node.inputs
        result.name, result.type, result.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(result, replace_graph_outputs=True)
        node.graph.remove(node, safe=True)
        for value in dict.fromkeys(inputs):
            self.drop_if_unread(value)

    def solved(self, stem: str, part: str, owner: str, dtype: np.dtype, shape: tuple[int, ...]) -> ir.Value:
        """An initializer of the right type and shape, whose content comes at stitching."""
        value = self.constant(stem, np.broadcast_to(np.zeros((), dtype), shape))
        self.result_keys[name_of(value)] = result_key(part, owner)
        return value

    def constant(self, stem: str, array: np.ndarray) -> ir.Value:
        tensor = ir.Tensor(array, name=self.unique(stem))
        value = ir.val(tensor.name, tensor.dtype, tensor.shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def unique(self, stem: str) -> str:
        name = next(name for n in count() if (name := f"{stem}_{n}" if n else stem) not in self._taken)
        self._taken.add(name)
        return name

    def drop_if_unread(self, value: ir.Value | None) -> None:
        """Remove a value that lost its last reader, with the nodes and constants that led only to it."""
        pending = [value]
        while pending:
            value = pending.pop()
            if value is None or value.uses() or value.is_graph_output() or is_fed(value):
                continue
            if value.is_initializer():
                if value.is_graph_input():
                    self._graph.inputs.remove(value)
                del self._graph.initializers[name_of(value)]
            elif (producer := value.producer()) is not None and producer.graph and len(producer.outputs) == 1:
                pending += producer.inputs
                producer.graph.remove(producer, safe=True)
