"""Check a stitched QMoE node: each of some experts, alone, must answer as its solved tensors say."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from algorithms.compute.device import Device
from algorithms.compute.tiles import sample_of
from algorithms.metrics.sampling import PROBES, probes, relative_error
from shards.experts.mixture import Expert, Mixture
from shards.inputs.feeder import NO_INPUTS, Microbatch
from shards.packing import unpacked
from shards.runtime import Runner
from shards.spec import Program, Weight, result_key
from shards.tensors import Reader, TensorRef
from shards.weights.layout import layout

PROBED_EXPERTS = 16  # of each node; the others' bytes are compared too
DECISIVE = 100  # a logit that takes all of a token
TOLERANCE = 0.002  # the relative squared error that the runtime's int8 activations and fp16 biases may add


@dataclass(frozen=True)
class ExpertProbe:
    mixture: Mixture
    weights: tuple[Weight, Weight]
    program: Program  # from the node's inputs to its output, in the stitched graph
    solved: Mapping[str, TensorRef]
    gains: TensorRef | None

    def passes(self, source: Reader, stitched: Reader, solutions: Reader, device: Device) -> bool:
        mixture, X = self.mixture, probes(self.mixture.width)
        numbers = range(mixture.count)[sample_of(mixture.count, PROBED_EXPERTS)]
        logits = DECISIVE * np.eye(mixture.count, dtype=np.float32)[numbers].repeat(PROBES, axis=0)
        feeds = Microbatch({mixture.tokens: np.tile(X, (len(numbers), 1)), mixture.router: logits})
        answers = Runner(self.program, NO_INPUTS, stitched, device).run(feeds, [mixture.output]).values[mixture.output]
        if self.gains:
            X = X / solutions.checked(self.gains).view(np.float32)
        for number, answer in zip(numbers, answers.reshape(len(numbers), PROBES, -1), strict=True):
            up, down = (self._matrix(weight, number, solutions) for weight in self.weights)
            expected = mixture.response(X, Expert(up, down, *mixture.biases_of(number, source)))
            if not relative_error(answer, expected) <= TOLERANCE:  # so that NaN fails
                return False
        return True

    def _matrix(self, weight: Weight, number: int, solutions: Reader) -> np.ndarray:
        parts = {}
        for part in layout(weight):
            tensor = self.solved[result_key(part, weight.label)]
            size = tensor.nbytes // weight.experts
            parts[part] = solutions.raw(tensor, number * size, (number + 1) * size)
        alone = replace(weight.tensor, shape=(weight.n // weight.experts, weight.k))
        return unpacked(replace(weight, tensor=alone), parts)
