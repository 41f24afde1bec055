"""The tasks after the first wave. A task is plain data, needs no Ray, and may be run twice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice

import numpy as np

from algorithms.divergence import Divergence, compare
from algorithms.fidelity import Fidelity
from pipeline.context import Context, arriving
from pipeline.fleet import Cost
from pipeline.naming import DATA_FILE
from pipeline.report import File
from pipeline.storage import Folder
from pipeline.store import IDS, NUMBERS, Lane
from shards import comparing, stitching
from shards.decoder import Decoder
from shards.errors import RefusedError
from shards.runtime import Runner
from shards.signature import Signature
from shards.spec import Program
from shards.tensors import Reader
from shards.whole import WholeModel

GENERATED_TOKENS = 12


@dataclass(frozen=True)
class Head:
    program: Program
    decoder: Decoder
    weights: Folder
    lane: Lane


@dataclass(frozen=True)
class CompareTask:
    """The end of the gate's wave: both models' last shards, each on its own activations."""

    label: str
    cost: Cost
    span: range
    original: Head
    quantized: Head
    in_wave: bool = True

    def run(self, context: Context) -> Divergence | Fidelity:
        original, quantized = (
            Runner(head.program, head.decoder, Reader(head.weights), context.cpu, quantized=head is self.quantized)
            for head in (self.original, self.quantized)
        )
        total, fidelity, decoder = Divergence(), Fidelity(), self.original.decoder
        with (
            arriving(self.original.lane, self.span.start, context) as expected,
            arriving(self.quantized.lane, self.span.start, context) as actual,
        ):
            for batches in zip(expected, actual, strict=True):
                for rows in zip(*batches, strict=True):
                    context.check()
                    carried = tuple(
                        {name: value for name, value in row.items() if name not in (IDS, NUMBERS)} for row in rows
                    )
                    ids, runners = rows[0][IDS], (original, quantized)
                    if isinstance(decoder, Signature):
                        fidelity += comparing.compare_last_shards(ids, runners, carried, decoder.output)
                    else:
                        total += comparing.compare_heads(ids[0], runners, carried, decoder.output, context.cpu.threads)
        return fidelity if isinstance(decoder, Signature) else total


@dataclass(frozen=True)
class WholeModelTask:
    """Check one-token steps on `ids`, if given, and continue each prompt."""

    label: str
    cost: Cost
    folder: Folder
    files: Sequence[str]
    graphs: Sequence[str]
    qdq_level: int
    decoder: Decoder
    ids: np.ndarray | None
    prompts: Sequence[np.ndarray]
    in_wave: bool = False

    def run(self, context: Context) -> tuple[Divergence, list[list[int]]]:
        with self.folder.on_disk(self.files) as directory:
            load = cache(
                partial(
                    WholeModel, [directory / name for name in self.graphs], self.decoder, context.cpu, self.qdq_level
                )
            )
            steps = Divergence() if self.ids is None else comparing.decode_divergence(load(), self.ids)
            try:
                return steps, [list(islice(load().greedy(ids), GENERATED_TOKENS)) for ids in self.prompts]
            except RefusedError:  # the samples only illustrate; a tokenizer that does not fit is no fault of the model
                return steps, []


@dataclass(frozen=True)
class OutputsTask:
    """All of a whole model's outputs, for each of a few samples, and how far a cached step is from a full pass."""

    label: str
    cost: Cost
    folder: Folder
    files: Sequence[str]
    graphs: Sequence[str]
    qdq_level: int
    decoder: Decoder
    samples: Sequence[np.ndarray]
    in_wave: bool = False

    def run(self, context: Context) -> tuple[list[dict[str, np.ndarray]], Divergence]:
        with self.folder.on_disk(self.files) as directory:
            model = WholeModel([directory / name for name in self.graphs], self.decoder, context.cpu, self.qdq_level)
            outputs, steps = [model.outputs(sample) for sample in self.samples], Divergence()
            for sample, found in zip(self.samples, outputs, strict=True):
                if (step := model.last_step(sample)) is not None:
                    steps += compare(found[self.decoder.output][:, -1], step, step.argmax(axis=1))
            return outputs, steps


@dataclass(frozen=True)
class StitchTask:
    label: str
    cost: Cost
    pieces: Sequence[stitching.Piece]
    origins: stitching.Origins
    destination: Folder
    name: str | None  # if it is not to be named after its content
    in_wave: bool = False

    def run(self, context: Context) -> tuple[str, File]:
        def content() -> Iterator[bytes | memoryview]:
            for chunk in stitching.file_content(self.pieces, self.origins):
                context.check()
                yield chunk

        return self.destination.write(self.name or (lambda digest: DATA_FILE.format(digest[:12])), content())
