"""Check stitched weights against their solves: by probes through their own nodes, or by their bytes."""

from dataclasses import dataclass

import numpy as np
import xxhash

from algorithms.compute.device import Device
from algorithms.compute.tiles import tiles
from algorithms.metrics.sampling import PROBES, probes, relative_error, sampled_columns
from shards.inputs.feeder import NO_INPUTS, Microbatch
from shards.runtime import Runner
from shards.spec import Program, Weight
from shards.stitching import CHUNK
from shards.tensors import Reader, TensorRef


@dataclass(frozen=True)
class Probe:
    weight: Weight
    program: Program  # between the weight's `ends`, in the stitched graph
    float_response: TensorRef  # the float weight's answer, from its solve

    def error(self, stitched: Reader, solutions: Reader, device: Device) -> float:
        weight, (start, end) = self.weight, self.weight.ends
        inputs, columns = probes(weight.k), sampled_columns(weight.n)
        # A row of zeros shows any bias.
        feed = np.pad(inputs, ((0, 1), (0, 0))) if weight.multiplied else np.arange(weight.n)[columns]
        output = Runner(self.program, NO_INPUTS, stitched, device).run(Microbatch({start: feed}), [end]).values[end]
        with np.errstate(invalid="ignore", over="ignore"):
            answer = output[:-1, columns] - output[-1, columns] if weight.multiplied else inputs @ output.T
            return relative_error(answer, solutions.checked(self.float_response).view(np.float32).reshape(PROBES, -1))


def is_copy(stitched: TensorRef, solved: TensorRef, stitched_files: Reader, solutions: Reader) -> bool:
    if solved.nbytes == 2 * stitched.nbytes:  # a vector of a model that became fp16
        return np.array_equal(
            stitched_files.raw(stitched), solutions.checked(solved).view(np.float32).astype(np.float16).view(np.uint8)
        )
    digest = xxhash.xxh3_64()
    for part in tiles(stitched.nbytes, CHUNK):
        digest.update(stitched_files.raw(stitched, part.start, part.stop).data)
    return digest.hexdigest() == solved.digest
