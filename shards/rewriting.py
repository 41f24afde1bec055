"""Rewrite the float graph into the quantized one. It depends on the plan alone, so it is known before any solve."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np
import onnx_ir as ir

from shards import folding, nbits
from shards.graph import name_of
from shards.inventory import Inventory, Use
from shards.spec import Shard, Site, Weight, result_key

CONTRIB = "com.microsoft"
SIGNATURE = "shardquant, shard by shard"


def rewrite(model: ir.Model, inventory: Inventory, shards: Sequence[Shard], accuracy_level: int) -> dict[str, str]:
    """Change `model` in place. Returns the result key that will fill each new initializer, by its name."""
    rewriter = _Rewriter(model.graph, accuracy_level)
    uses = defaultdict(list)
    for use in inventory.uses:
        uses[name_of(use.matrix)].append(use)
    for shard in shards:
        for site in shard.sites:
            rewriter.equalize(site, [use for weight in site.weights for use in uses[weight.name]])
    for shard in shards:
        for weight in shard.weights:
            rewriter.quantize(weight, uses[weight.name])
    model.opset_imports.setdefault(CONTRIB, 1)
    model.metadata_props["quantized_by"] = SIGNATURE
    return rewriter.result_keys


class _Rewriter:
    def __init__(self, graph: ir.Graph, accuracy_level: int) -> None:
        self._graph = graph
        self._accuracy_level = accuracy_level
        self._taken = {*ir.convenience.create_value_mapping(graph), *(node.name for node in graph.all_nodes())}
        self.result_keys: dict[str, str] = {}

    def equalize(self, site: Site, uses: list[Use]) -> None:
        activation = uses[0].activation
        assert activation is not None
        stem = f"{site.weights[0].name}.equalizer"
        if site.needs_mul:
            inverse = self._solved(stem, "vector0", site.activation, site.weights[0].tensor.dtype, (site.k,))
            first = min((use.node for use in uses), key=self._graph.index)
            scaled = self._insert(first, "Mul", [activation, inverse], f"{stem}.output")
            for use in uses:
                use.node.replace_input_with(0, scaled)
        elif site.vectors:
            producer = activation.producer()
            assert producer is not None
            # A new initializer, since other nodes may share the old one.
            positions = folding.vector_inputs(activation, site.k)
            for index, (position, vector) in enumerate(zip(positions, site.vectors, strict=True)):
                old = producer.inputs[position]
                new = self._solved(
                    f"{vector.name}.equalized", f"vector{index}", site.activation, vector.dtype, vector.shape
                )
                producer.replace_input_with(position, new)
                self._drop_if_unread(old)

    def quantize(self, weight: Weight, uses: list[Use]) -> None:
        layout = nbits.layout(weight)
        dtype, (n, blocks, block_bytes) = layout["codes"]
        if all(use.activation is None for use in uses):
            layout["codes"] = (dtype, (n, blocks * block_bytes))
        parts = [self._solved(f"{weight.name}.{part}", part, weight.name, *spec) for part, spec in layout.items()]
        for use in uses:
            result = (
                self._look_up(weight, use.node, parts)
                if use.activation is None
                else self._multiply(weight, use.node, parts)
            )
            old, matrix = use.node.outputs[0], use.node.inputs[0 if use.activation is None else 1]
            # Cuts are named by values, so the result keeps its name.
            result.name, result.type, result.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(result, replace_graph_outputs=True)
            self._graph.remove(use.node, safe=True)
            self._drop_if_unread(matrix)

    def _multiply(self, weight: Weight, node: ir.Node, parts: list[ir.Value]) -> ir.Value:
        grid = weight.grid
        attributes = {"K": weight.k, "N": weight.n, "bits": grid.bits, "block_size": grid.block_size}
        attributes["accuracy_level"] = self._accuracy_level
        stem = f"{weight.name}.product"
        product = self._insert(node, "MatMulNBits", [node.inputs[0], *parts], stem, attributes, CONTRIB)
        bias = node.inputs[2] if len(node.inputs) > 2 else None
        return product if bias is None else self._insert(node, "Add", [product, bias], f"{stem}.biased")

    def _look_up(self, weight: Weight, node: ir.Node, parts: list[ir.Value]) -> ir.Value:
        grid, stem = weight.grid, f"{weight.name}.lookup"
        codes, *grids = parts
        if codes.shape is not None and len(codes.shape) == 3:
            shape = self._constant(f"{stem}.shape", np.array([weight.n, -1], np.int64))
            codes = self._insert(node, "Reshape", [codes, shape], f"{stem}.table")
        attributes = {"bits": grid.bits, "block_size": grid.block_size, "gather_axis": 0, "quantize_axis": 1}
        rows = self._insert(node, "GatherBlockQuantized", [codes, node.inputs[1], *grids], stem, attributes, CONTRIB)
        if weight.k % grid.block_size == 0:
            return rows
        channels = self._constant(f"{stem}.channels", np.arange(weight.k, dtype=np.int32))
        return self._insert(node, "Gather", [rows, channels], f"{stem}.unpadded", {"axis": -1})

    def _insert(
        self,
        before: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        stem: str,
        attributes: Mapping[str, int] | None = None,
        domain: str = "",
    ) -> ir.Value:
        name = self._unique(stem)
        output = ir.Value(name=name)
        self._graph.insert_before(
            before, ir.node(op_type, inputs, attributes, domain=domain, outputs=[output], name=name)
        )
        return output

    def _solved(self, stem: str, part: str, owner: str, dtype: np.dtype, shape: tuple[int, ...]) -> ir.Value:
        """An initializer of the right type and shape, whose content comes at stitching."""
        value = self._constant(stem, np.broadcast_to(np.zeros((), dtype), shape))
        self.result_keys[name_of(value)] = result_key(part, owner)
        return value

    def _constant(self, stem: str, array: np.ndarray) -> ir.Value:
        tensor = ir.Tensor(array, name=self._unique(stem))
        value = ir.val(tensor.name, tensor.dtype, tensor.shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def _unique(self, stem: str) -> str:
        name = next(name for n in count() if (name := f"{stem}_{n}" if n else stem) not in self._taken)
        self._taken.add(name)
        return name

    def _drop_if_unread(self, value: ir.Value | None) -> None:
        """Remove a constant that lost its last reader, with the Transpose and Identity nodes that led from it."""
        while value is not None and not value.uses() and not value.is_graph_output():
            producer = value.producer()
            if producer is None:
                if value.is_graph_input():
                    self._graph.inputs.remove(value)
                del self._graph.initializers[name_of(value)]
                return
            value = producer.inputs[0]
            self._graph.remove(producer, safe=True)
