"""Load a graph without its weights, and walk it."""

import re
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import cache
from itertools import count

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes

from shards.errors import InputError
from shards.tensors import TensorRef

# Before this version every initializer had to be a graph input too.
OLDEST_IR_VERSION = 4
SHAPE_READERS = ("Shape", "Size")
# Notes on a weight that is some columns of a stored one: that one's row length, and its names.
ROW_BYTES, OTHER_NAMES = "row bytes", "other names"
FED = "may be fed"  # a note on an initializer that is only an input's default
ADAPTER_NAME = re.compile("lora|adapter", re.IGNORECASE)
MOST_INLINED_NODES = 500_000


def load(content: bytes, label: str) -> ir.Model:
    """The model in one form: sorted, functions inlined, and every constant an initializer of the main graph."""
    try:
        proto = onnx.ModelProto.FromString(content)
        if proto.functions and _inlined_size(proto) > MOST_INLINED_NODES:
            raise InputError(f"{label} has functions that make over {MOST_INLINED_NODES:,} nodes. Export it without.")
        model = ir.from_proto(proto)
        _note_defaults(model.graph, proto.graph)
        if not len(model.graph) or not model.graph.outputs:
            raise ValueError("it holds no graph")
        if model.functions:
            passes.InlinePass()(model)
        _rename_shared_names(model.graph)
        passes.LiftConstantsToInitializersPass(size_limit=0)(model)
        passes.LiftSubgraphInitializersToMainGraphPass()(model)
        model.graph.sort()
    except (DecodeError, ValueError, RecursionError, ir.serde.SerdeError, ir.passes.PassError) as error:
        pointer = content.startswith(b"version https://git-lfs")
        cause = "it is a Git LFS pointer; run `git lfs pull`" if pointer else str(error.__cause__ or error)
        raise InputError(f"{label} is not an ONNX model ({cause}). Pass a complete .onnx file.") from None
    model.ir_version = max(model.ir_version, OLDEST_IR_VERSION)
    return model


def _inlined_size(model: onnx.ModelProto) -> int:
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}

    def size_of(nodes: Iterable[onnx.NodeProto]) -> int:
        inner = (size_of(attribute.g.node) for node in nodes for attribute in node.attribute if attribute.g.node)
        return sum(size_of_call(node.domain, node.op_type, node.overload) for node in nodes) + sum(inner)

    @cache
    def size_of_call(domain: str, name: str, overload: str) -> int:
        function = functions.get((domain, name, overload))
        return 1 if function is None else size_of(function.node)

    return size_of(model.graph.node)


def _note_defaults(graph: ir.Graph, declared: onnx.GraphProto) -> None:
    """An input with an initializer, such as a LoRA matrix, may be fed, unless the exporter made every weight one."""
    tensors = {name: value.const_value for name, value in graph.initializers.items()}
    sizes = {name: tensor.size for name, tensor in tensors.items() if tensor is not None}
    defaults = [entry for entry in declared.input if entry.name in sizes]
    lists_all = sum(sizes[entry.name] for entry in defaults) > sum(sizes.values()) / 2
    for entry in defaults:
        value, shape = graph.initializers[entry.name], ir.serde.deserialize_type_proto_for_shape(entry.type)
        if not lists_all or ADAPTER_NAME.search(entry.name) or (shape is not None and shape.is_dynamic()):
            value.meta[FED], value.shape = True, shape


def is_fed(value: ir.Value) -> bool:
    return bool(value.meta.get(FED))


def _rename_shared_names(graph: ir.Graph) -> None:
    """Two branches may use one name, which would clash once either's constant is lifted out of it."""
    taken: set[str] = set()
    for scope in (graph, *graph.subgraphs()):
        values = [*scope.inputs, *scope.initializers.values(), *(value for node in scope for value in node.outputs)]
        own = set(map(name_of, values))
        for value in dict.fromkeys(value for value in values if value.name and value.name in taken):
            names = (f"{value.name}_{number}" for number in count(1))
            value.name = next(name for name in names if name not in taken and name not in own)
            own.add(value.name)
        taken |= own


def copy_of(model: ir.Model) -> ir.Model:
    clone = model.clone()
    # A clone shares its values' types with the original, and setting a value's dtype changes its type in place.
    for value in ir.convenience.create_value_mapping(clone.graph).values():
        value.type = copy(value.type)
    return clone


def float_type_of(graph: ir.Graph) -> ir.DataType | None:
    """That in which the largest float tensor is used: after any Cast of it, or of the rows looked up in it."""
    floats = {v: v.const_value for v in graph.initializers.values() if v.const_value is not None}
    floats = {value: tensor for value, tensor in floats.items() if tensor.dtype.is_floating_point()}
    if not floats:
        return None
    value = max(floats, key=lambda value: floats[value].size)
    dtype = floats[value].dtype
    while (readers := value.consumers()) and is_standard(readers[0], "Cast", "Gather", "Identity", "Transpose"):
        value, dtype = readers[0].outputs[0], ir.DataType(readers[0].attributes.get_int("to", dtype))
    return dtype


def name_of(value: ir.Value) -> str:
    return value.name or ""


def node_names(node: ir.Node) -> list[str]:
    """Its own name and, from torch's exporter, that of the innermost module which it came from."""
    scopes = re.findall(r"'([^']*)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
    return [name for name in (node.name, *scopes[-2:-1]) if name]


def stored(value: ir.Value) -> TensorRef:
    tensor = value.const_value
    assert tensor is not None
    return reference_to(tensor, name_of(value))


def reference_to(tensor: ir.TensorProtocol, name: str) -> TensorRef:
    described = (name, tensor.dtype.numpy(), tuple(tensor.shape.numpy()), tensor.nbytes)
    if isinstance(tensor, ir.ExternalTensor):
        return TensorRef(
            *described, location=str(tensor.location), offset=tensor.offset or 0, row_bytes=tensor.meta.get(ROW_BYTES)
        )
    return TensorRef(*described, inline=tensor.tobytes())


def external_attributes(model: ir.Model) -> list[tuple[ir.Node, str, TensorRef]]:
    """Tensor attributes, such as ConstantOfShape's value, that an exporter moved to a data file."""
    return [
        (node, name, reference_to(attribute.value, attribute.value.name or name))
        for node in model.graph.all_nodes()
        for name, attribute in node.attributes.items()
        if isinstance(attribute.value, ir.ExternalTensor)
    ]


def external_initializers(model: ir.Model) -> list[TensorRef]:
    return [stored(v) for v in model.graph.initializers.values() if isinstance(v.const_value, ir.ExternalTensor)]


def inline_tensor(tensor: TensorRef, content: bytes) -> onnx.TensorProto:
    data_type = ir.DataType.from_numpy(tensor.dtype)
    return onnx.TensorProto(name=tensor.name, data_type=int(data_type), dims=tensor.shape, raw_data=content)


def external_tensor(tensor: TensorRef, location: str, offset: int = 0) -> ir.ExternalTensor:
    data_type = ir.DataType.from_numpy(tensor.dtype)
    return ir.ExternalTensor(location, offset, tensor.nbytes, data_type, shape=ir.Shape(tensor.shape), name=tensor.name)


def inputs_of(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, with the outer values that its subgraphs capture."""
    yield from (value for value in node.inputs if value is not None)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for inner in attribute.as_graph().all_nodes():
                yield from (value for value in inner.inputs if value is not None and value.graph is node.graph)


def ancestry(values: Iterable[ir.Value], stops: Callable[[ir.Value], bool]) -> set[ir.Value]:
    """`values` and all that they are computed from, looking no further back than a value that `stops`."""
    seen = set(values)
    pending = list(seen)
    while pending:
        value = pending.pop()
        producer = value.producer()
        if producer is not None and not stops(value):
            fresh = set(inputs_of(producer)) - seen
            seen |= fresh
            pending += fresh
    return seen


def constant_behind(value: ir.Value | None) -> ir.TensorProtocol | None:
    value = before_identities(value)
    return None if value is None or is_fed(value) else value.const_value


def before_identities(value: ir.Value | None) -> ir.Value | None:
    while value is not None and (producer := value.producer()) is not None and is_standard(producer, "Identity"):
        value = producer.inputs[0]
    return value


def is_standard(node: ir.Node, *op_types: str) -> bool:
    return node.domain == "" and node.op_type in op_types


def swaps_axes(node: ir.Node) -> bool:
    return is_standard(node, "Transpose") and tuple(node.attributes.get_ints("perm") or (1, 0)) == (1, 0)
