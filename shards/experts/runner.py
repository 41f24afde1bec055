"""Run a float program around its MoE nodes, so that only a few experts are in memory at once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx

from algorithms.compute.device import Device
from shards.experts.mixture import Mixture
from shards.inputs.feeder import Batch, Feeder
from shards.runtime import Runner
from shards.spec import Program
from shards.tensors import Reader

HELD_BYTES = 2**29  # a node's experts, in fp32, that are few enough to keep
WAITING_BYTES = 2**30  # of activations, that gather before a node whose experts have to be read again for each run


def holds_experts(mixture: Mixture) -> bool:
    return 4 * mixture.count * mixture.parameters <= HELD_BYTES


class ExpertRunner(Runner):
    """It runs what follows the last such node, on batches that it has `prepared` with all that comes before."""

    def __init__(self, program: Program, feeder: Feeder, reader: Reader, device: Device) -> None:
        *stages, last = _stages(program)
        super().__init__(last, feeder, reader, device)
        runners = (Runner(stage, feeder, reader, device) for stage in stages)
        self._steps = list(zip(stages, runners, program.mixtures, strict=True))
        for mixture in filter(holds_experts, program.mixtures):
            reader.hold([mixture.up, mixture.down])

    def prepared(self, batches: Iterable[Batch]) -> Iterable[Batch]:
        for stage, runner, mixture in self._steps:
            batches = self._through(stage, runner, mixture, batches)
        return batches

    def _through(self, stage: Program, runner: Runner, mixture: Mixture, batches: Iterable[Batch]) -> Iterator[Batch]:
        waiting, size = list[Batch](), 0
        for batch in batches:
            results = zip(batch, runner.run_all(batch, stage.outputs), strict=True)
            waiting.append([after._replace(values=before.values | after.values) for before, after in results])
            size += sum(value.nbytes for microbatch in waiting[-1] for value in microbatch.values.values())
            if holds_experts(mixture) or size >= WAITING_BYTES:
                yield from self._mixed(mixture, waiting)
                waiting, size = [], 0
        if waiting:
            yield from self._mixed(mixture, waiting)

    def _mixed(self, mixture: Mixture, batches: list[Batch]) -> Iterator[Batch]:
        """`batches` is emptied as they are handed on, to free their memory."""
        runs = [microbatch.values for batch in batches for microbatch in batch]
        X = np.concatenate([values[mixture.tokens].reshape(-1, mixture.width) for values in runs], dtype=np.float32)
        logits = np.concatenate([values[mixture.router].reshape(-1) for values in runs], dtype=np.float32)
        mixed, start = mixture.mix(X, logits, self._reader, self._device.threads).reshape(-1), 0
        for values in runs:
            tokens = values[mixture.tokens]
            values[mixture.output] = mixed[start : start + tokens.size].reshape(tokens.shape)
            start += tokens.size
        del X, runs
        while batches:
            yield batches.pop(0)


def _stages(program: Program) -> list[Program]:
    """The programs before, between and after its MoE nodes. Each gives whatever a later node or the caller needs."""
    proto = onnx.ModelProto.FromString(program.proto)
    nodes, outputs = list(proto.graph.node), {mixture.output for mixture in program.mixtures}
    ends = [*(index for index, node in enumerate(nodes) if node.output[0] in outputs), len(nodes)]
    stages = []
    for start, stop in zip([0, *(end + 1 for end in ends)], ends, strict=False):
        made = [name for node in nodes[start:stop] for name in node.output if name]
        read, needed = _read_by(nodes[start:stop]), _read_by(nodes[stop:]).union(program.outputs)
        gives = tuple(name for name in made if name in needed)
        constants = [tensor for tensor in proto.graph.initializer if tensor.name in read]
        declared = [onnx.ValueInfoProto(name=name) for name in gives]
        graph = onnx.helper.make_graph(nodes[start:stop], proto.graph.name, [], declared, constants)
        model = onnx.ModelProto(ir_version=proto.ir_version, opset_import=proto.opset_import, graph=graph)
        earlier = {*program.inputs, *(name for node in nodes[:start] for name in node.output if name)}
        stages.append(
            replace(
                program,
                proto=model.SerializeToString(),
                tensors=tuple(tensor for tensor in program.tensors if tensor.name in read),
                inputs=tuple(sorted(read & earlier)),
                outputs=gives,
                mixtures=(),
            )
        )
    return stages


def _read_by(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    inner = (_read_by(attribute.g.node) for node in nodes for attribute in node.attribute if attribute.HasField("g"))
    return {name for node in nodes for name in node.input}.union(*inner)
