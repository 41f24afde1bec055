"""Run a whole graph a shard at a time, with all of its inputs and outputs, when it is too large to load."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_ir as ir

from algorithms.compute.device import Device
from shards import views
from shards.cutting import SEQUENCE_MAKERS
from shards.graph.onnx_graph import ancestry, copy_of, inputs_of, name_of, stored
from shards.graph.subgraph import Extractor
from shards.inputs.detect import free_inputs
from shards.inputs.feeder import NO_INPUTS, Microbatch, Values
from shards.runtime import Runner
from shards.spec import Program
from shards.tensors import Files, Reader


@dataclass(frozen=True)
class Chain:
    """A graph as programs to run in turn. A merged decoder has a second series, for when its `switch` input is true."""

    inputs: list[str]
    outputs: list[str]
    programs: list[Program]
    switch: str | None = None
    cached_programs: Sequence[Program] = ()

    @classmethod
    def of(cls, model: ir.Model, shard_bytes: int, qdq_level: int) -> Chain:
        """A program has up to `shard_bytes` of weights, or one node."""
        inputs, switch = [name_of(value) for value in free_inputs(model.graph)], views.switch_input(model)
        outputs = [name_of(value) for value in model.graph.outputs if isinstance(value.type, ir.TensorType | None)]
        programs = _cut(views.one_branch(copy_of(model), cached=False), outputs, shard_bytes, qdq_level)
        if switch is None:
            return cls(inputs, outputs, programs)
        cached = _cut(views.one_branch(copy_of(model), cached=True), outputs, shard_bytes, qdq_level)
        return cls(inputs, outputs, programs, switch, cached)


class ChainSession:
    """Unless it `stays_loaded`, each call reads all the weights once, so it pays to give it several feeds."""

    def __init__(self, chain: Chain, files: Files, device: Device, stays_loaded: bool = False) -> None:
        self.inputs, self.outputs = chain.inputs, chain.outputs
        self._chain, self._files, self._device = chain, files, device
        self._runner_for = cache(self._runner) if stays_loaded else self._runner

    def _runner(self, program: Program) -> Runner:
        return Runner(program, NO_INPUTS, Reader(self._files), self._device, quantized=True)

    def run(self, names: Sequence[str], feeds: Sequence[Mapping[str, np.ndarray]]) -> list[list[np.ndarray]]:
        """The feeds must all take the same branch."""
        chain, runs = self._chain, [dict(feed) for feed in feeds]
        is_cached = chain.switch is not None and feeds[0][chain.switch].all()
        for program in chain.cached_programs if is_cached else chain.programs:
            self._advance(program, runs)
        return [[values[name] for name in names] for values in runs]

    def _advance(self, program: Program, runs: list[Values]) -> None:
        runner = self._runner_for(program)
        for values in runs:
            values |= runner.run(Microbatch(values), program.outputs).values


def _cut(model: ir.Model, outputs: Sequence[str], shard_bytes: int, qdq_level: int) -> list[Program]:
    """Only values that depend on an input cross a cut. Constants are computed again wherever they are needed."""
    extractor = Extractor(model, qdq_level)
    varying, nodes = set(free_inputs(model.graph)), []
    for node in extractor.nodes([], outputs):
        if not varying.isdisjoint(inputs_of(node)):
            varying.update(node.outputs)
            nodes.append(node)
    last_read = {value: index for index, node in enumerate(nodes) for value in inputs_of(node)}
    programs, taken = [], list[str]()
    for span in _spans(nodes, varying, last_read, shard_bytes):
        made = (value for index in span for value in nodes[index].outputs)
        gives = [name_of(value) for value in made if value.name in outputs or last_read.get(value, 0) >= span.stop]
        if span.stop == len(nodes):
            gives = [name for name in outputs if name not in taken]
        programs.append(extractor.extract(taken, gives))
        taken += gives
    return [program for program in programs if program.outputs]


def _spans(
    nodes: Sequence[ir.Node], varying: set[ir.Value], last_read: Mapping[ir.Value, int], shard_bytes: int
) -> Iterator[range]:
    start, held, sequences_end = 0, 0, 0
    for index, node in enumerate(nodes):
        constants = ancestry(inputs_of(node), stops=varying.__contains__)
        size = sum(stored(value).nbytes for value in constants if value.const_value is not None)
        # A sequence of tensors cannot be handed from one session to the next.
        if size and held + size > shard_bytes and index > sequences_end:
            yield range(start, index)
            start, held = index, 0
        held += size
        if node.op_type in SEQUENCE_MAKERS:
            sequences_end = max(sequences_end, last_read.get(node.outputs[0], 0))
    yield range(start, len(nodes))
