"""One flat graph to cut and run, from a merged decoder or from an encoder and its decoder."""

from collections.abc import Sequence

import onnx_ir as ir

from shards.errors import InputError
from shards.graph.onnx_graph import is_standard, name_of

ENCODER = "encoder."
ENCODER_STATES = "encoder_hidden_states"


def is_flat(models: Sequence[ir.Model]) -> bool:
    return len(models) == 1 and not _switches(models[0].graph)


def mark_as_encoder(model: ir.Model) -> None:
    """Keep an encoder's inner names apart from its decoder's."""
    graph = model.graph
    for value in [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]:
        if value.name and not value.is_graph_output():
            value.name = ENCODER + value.name


def flat_view(models: Sequence[ir.Model]) -> ir.Model:
    """What a first pass over a prompt runs. It is made out of `models`, which are of no use afterwards."""
    *encoders, decoder = models
    one_branch(decoder, cached=False)
    for encoder in encoders:
        _prepend(encoder, decoder)
    return decoder


def one_branch(model: ir.Model, cached: bool) -> ir.Model:
    """Change a merged decoder into what it runs with a cache, or without. Any other model stays as it is."""
    for switch in _switches(model.graph):
        _take_branch(model.graph, switch, cached)
    return model


def switch_input(model: ir.Model) -> str | None:
    """The input that tells a merged decoder that it has a cache."""
    return next((value.name for switch in _switches(model.graph) if (value := switch.inputs[0])), None)


def _switches(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if is_standard(node, "If") and node.inputs[0] and node.inputs[0].is_graph_input()]


def _take_branch(graph: ir.Graph, switch: ir.Node, cached: bool) -> None:
    taken, dropped = ("then_branch", "else_branch") if cached else ("else_branch", "then_branch")
    for node in switch.attributes[dropped].as_graph().all_nodes():
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
    nodes, results = _emptied(switch.attributes[taken].as_graph())
    for old, result in zip(switch.outputs, results, strict=True):
        new = ir.Value(name=old.name, type=old.type, shape=old.shape)
        nodes.append(ir.node("Identity", [result], outputs=[new]))
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    for node in nodes:
        node.name = None  # the two branches and the encoder may all use one name
    graph.insert_before(switch, nodes)
    graph.remove(switch, safe=True)


def _prepend(encoder: ir.Model, decoder: ir.Model) -> None:
    states = next((value for value in decoder.graph.inputs if value.name == ENCODER_STATES), None)
    if states is None or encoder.opset_imports.get("") != decoder.opset_imports.get(""):
        raise InputError(
            f"The decoder takes no {ENCODER_STATES}, or has another opset than the encoder. Pass one file."
        )
    inputs, constants = list(encoder.graph.inputs), list(encoder.graph.initializers.values())
    encoder.graph.inputs.clear()
    encoder.graph.initializers.clear()
    nodes, results = _emptied(encoder.graph)
    for value in [*results, *(value for value in inputs if value.const_value is None)]:
        value.name = ENCODER + name_of(value)
    for node in nodes:
        node.name = ENCODER + node.name if node.name else None
    decoder.graph.insert_before(decoder.graph[0], nodes)
    decoder.graph.inputs.remove(states)
    decoder.graph.inputs.extend(inputs)
    for value in constants:
        decoder.graph.register_initializer(value)
    states.replace_all_uses_with(results[0])
    decoder.opset_imports.update(encoder.opset_imports)


def _emptied(graph: ir.Graph) -> tuple[list[ir.Node], list[ir.Value]]:
    nodes, results = list(graph), list(graph.outputs)
    graph.outputs.clear()
    graph.remove(nodes)
    return nodes, results
