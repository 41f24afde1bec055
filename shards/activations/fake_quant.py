"""Give one node of a float program the rounding errors that it has when it is quantized."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from shards.activations.config import ActivationConfig
from shards.activations.operator_table import OPERATORS
from shards.activations.outcome import ActivationOutcome
from shards.spec import Program, Shard, Weight

FLOAT_OUTPUTS = ("MatMul", "Gemm", "Attention")  # their integer kernels need not round what they give
BOUNDS = [name for name, entry in OPERATORS.items() if entry.role == "bounds"]


@dataclass(frozen=True)
class Rounding:
    """One operator, known by its output. A value with no range finds its own on every run."""

    output: str
    config: ActivationConfig
    weight: Weight | None
    reads: Mapping[str, Sequence[float] | None]
    gives: Mapping[str, Sequence[float] | None]

    @property
    def ranges(self) -> dict[str, Sequence[float] | None]:
        return {**self.reads, **self.gives}


def roundings(shard: Shard, outcome: ActivationOutcome, ranges: Mapping[str, Sequence[float]]) -> dict[str, Rounding]:
    """Those of the shard's operators that are quantized, each under its weight's name or, with none, its own."""
    quantized = outcome.integer_weights | outcome.quantized.keys()
    nodes = onnx.ModelProto.FromString(shard.program.proto).graph.node
    weights = {weight.ends[1]: weight for weight in shard.weights if weight.multiplied}

    def ranged(names: Iterable[str]) -> dict[str, Sequence[float] | None]:
        return {name: ranges[name] for name in names if name in ranges}

    found = {}
    for node in nodes:
        output, weight = node.output[0], weights.get(node.output[0])
        if (name := weight.name if weight else node.name or output) in quantized:
            bounds = (n.output[0] for n in nodes if n.op_type in BOUNDS and n.input[0] == output)
            gives = {} if node.op_type in FLOAT_OUTPUTS else ranged([output]) or ranged(bounds)
            operands = node.input[: OPERATORS[node.op_type].operands]
            reads = {operands[0]: ranges.get(operands[0])} if weight else ranged(operands)
            found[name] = Rounding(output, outcome.config, weight, reads, gives)
    return found


def error_of(value: str) -> str:
    return f"{value} rounding error"


def exposed(program: Program, rounding: Rounding) -> Program:
    """`program`, which also gives the values that are rounded."""
    proto = onnx.ModelProto.FromString(program.proto)
    more = [name for name in rounding.ranges if name not in program.inputs + program.outputs]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in more)
    return replace(program, proto=proto.SerializeToString(), outputs=(*program.outputs, *more))


def disturbed(program: Program, rounding: Rounding) -> Program:
    """`program`, which also takes the `error_of` each rounded value, and adds it."""
    proto, nodes = onnx.ModelProto.FromString(program.proto), []
    for node in proto.graph.node:
        if node.output[0] == rounding.output:
            for name in rounding.reads:
                nodes.append(onnx.helper.make_node("Add", [name, error_of(name)], [f"{name} rounded"]))
            node.input[:] = [f"{name} rounded" if name in rounding.reads else name for name in node.input]
        nodes.append(node)
        if (name := node.output[0]) in rounding.gives:
            node.output[0] = f"{name} exact"
            nodes.append(onnx.helper.make_node("Add", [node.output[0], error_of(name)], [name]))
    graph = onnx.helper.make_graph(nodes, proto.graph.name, [], proto.graph.output, proto.graph.initializer)
    proto.graph.CopyFrom(graph)
    inputs = (*program.inputs, *map(error_of, rounding.ranges))
    return replace(program, proto=proto.SerializeToString(), inputs=inputs)
