"""Turn part of a graph into a program that holds references to its weights."""

from collections.abc import Collection, Sequence

import onnx
import onnx_ir as ir

from shards.experts.mixture import Mixture
from shards.graph.onnx_graph import ancestry, external_tensor, is_standard, name_of, stored, swaps_axes
from shards.spec import Program
from shards.tensors import INLINE_LIMIT


class Extractor:
    def __init__(self, model: ir.Model, qdq_level: int = 1, selections: Collection[str] = ()) -> None:
        """The nodes that make the `selections` hand on their whole input instead."""
        self._qdq_level, self._selections = qdq_level, selections
        self._model = model
        self._position = {node: index for index, node in enumerate(model.graph)}
        self._values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)

    def nodes(self, takes: Sequence[str], wanted: Sequence[str]) -> list[ir.Node]:
        return self._walk(takes, wanted)[-1]

    def _walk(self, takes: Sequence[str], wanted: Sequence[str]) -> tuple[set[ir.Value], set[ir.Value], list[ir.Node]]:
        given = {self._values[name] for name in takes}
        needed = ancestry((self._values[name] for name in wanted), stops=given.__contains__)
        nodes = {node for value in needed - given if (node := value.producer())}
        return given, needed, sorted(nodes, key=self._position.__getitem__)

    def extract(self, takes: Sequence[str], wanted: Sequence[str]) -> Program:
        """The nodes that compute `wanted` from `takes` and the graph's own inputs, and no others."""
        given, needed, nodes = self._walk(takes, wanted)
        inputs = sorted(name_of(v) for v in needed if v in given or (v.is_graph_input() and not v.is_initializer()))
        outputs = [name for name in dict.fromkeys(wanted) if name not in inputs]

        proto = onnx.ModelProto(ir_version=self._model.ir_version)
        proto.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in self._model.opset_imports.items())
        proto.graph.name = "shard"
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        for node in nodes:
            data, result = node.inputs[0] if node.inputs else None, name_of(node.outputs[0])
            if data is not None and result in self._selections:
                proto.graph.node.append(onnx.helper.make_node("Identity", [name_of(data)], [result]))
            else:
                proto.graph.node.extend(_lookup_by_column(node) or [ir.serde.serialize_node(node)])
        _drop_unread_transposes(proto.graph, nodes, outputs)

        tensors = []
        for value in sorted((value for value in needed if value.is_initializer()), key=name_of):
            tensor = value.const_value
            assert tensor is not None
            if isinstance(tensor, ir.ExternalTensor) or (tensor.nbytes > INLINE_LIMIT and not tensor.dtype.is_string()):
                tensors.append(stored(value))
                tensor = external_tensor(tensors[-1], location=f"tensor{len(tensors)}")
            proto.graph.initializer.append(ir.serde.serialize_tensor(tensor))
            proto.graph.initializer[-1].name = name_of(value)
        mixtures = tuple(filter(None, map(Mixture.of, nodes)))
        content = proto.SerializeToString()
        return Program(content, tuple(tensors), tuple(inputs), tuple(outputs), self._qdq_level, mixtures)


def _transposed_table(node: ir.Node) -> ir.Node | None:
    """The Transpose in `Gather(Transpose(table), ids)`, which is how exporters tie an embedding to the head."""
    if not is_standard(node, "Gather") or node.attributes.get_int("axis"):
        return None
    data, ids = node.inputs
    transpose = data.producer() if data else None
    if transpose is None or not swaps_axes(transpose) or ids is None or ids.shape is None:
        return None
    table = transpose.inputs[0]
    return transpose if table and table.const_value is not None and len(table.const_value.shape) == 2 else None


def _lookup_by_column(node: ir.Node) -> list[onnx.NodeProto]:
    """Gather columns and transpose those, where the runtime would transpose a second copy of the whole table."""
    transpose = _transposed_table(node)
    if transpose is None:
        return []
    table, ids, result = transpose.inputs[0], node.inputs[1], name_of(node.outputs[0])
    assert table and ids and ids.shape is not None
    columns = f"{result} by column"
    return [
        onnx.helper.make_node("Gather", [name_of(table), name_of(ids)], [columns], axis=1),
        onnx.helper.make_node("Transpose", [columns], [result], perm=[*range(1, len(ids.shape) + 1), 0]),
    ]


def _drop_unread_transposes(graph: onnx.GraphProto, nodes: list[ir.Node], outputs: Sequence[str]) -> None:
    read = {name for node in graph.node for name in node.input}.union(outputs)
    bypassed = {name_of(transpose.outputs[0]) for node in nodes if (transpose := _transposed_table(node))} - read
    for node in [node for node in graph.node if node.output[0] in bypassed]:
        graph.node.remove(node)
