"""What workers do. A task is plain data, needs no Ray, and may be run twice."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import numpy as np

from algorithms.divergence import Divergence
from algorithms.gram import Gram
from pipeline.fleet import Cost
from pipeline.report import File
from pipeline.scheduler import CancelledError
from pipeline.source import GRAPH_FILE
from pipeline.storage import Folder
from pipeline.store import IDS, Lane, Row, Solutions
from shards import comparing, stitching
from shards.decoder import Decoder
from shards.errors import InputError
from shards.readahead import ahead
from shards.runtime import Runner
from shards.spec import Program, Shard
from shards.tensors import Reader

DATA_FILES = "model.onnx.*.data"
SHORTEST_POLL, LONGEST_POLL = 0.002, 0.25


@dataclass
class Context:
    """The worker, as a task sees it."""

    threads: int
    gpu: bool = False
    cancelled: threading.Event = field(default_factory=threading.Event)

    def check(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError


@dataclass(frozen=True)
class Pass:
    """A lane's way through one shard."""

    lane: Lane
    calibrates: bool
    hands_on: bool


@dataclass(frozen=True)
class ShardTask:
    """Run a shard on its lanes' batches and, given `solutions` to put the result in, solve it."""

    label: str
    cost: Cost
    span: range
    shard: Shard
    weights: Folder
    decoder: Decoder | None
    passes: Sequence[Pass]
    solutions: Solutions | None
    quantized: bool = False

    @property
    def in_wave(self) -> bool:
        return bool(self.passes)

    def run(self, context: Context) -> None:
        started = time.monotonic()
        reader = Reader(self.weights)
        grams = self._run_passes(reader, context) if self.passes else {}
        if self.solutions is None:
            return
        from shards import solving  # Numba is slow to import

        silent = [site for site in self.shard.sites if solving.saw_no_signal(grams[site.activation])]

        def solved() -> Iterator[tuple[str, np.ndarray]]:
            for result in solving.solve(self.shard, grams, reader, context.threads):
                context.check()
                yield result

        tensors = self.solutions.put_tensors(self.span, solved())
        rounded = [weight.name for site in silent for weight in site.weights]
        self.solutions.mark(self.span, tensors, rounded, time.monotonic() - started)

    def _run_passes(self, reader: Reader, context: Context) -> dict[str, Gram]:
        assert self.decoder is not None
        runner = Runner(self.shard.program, self.decoder, reader, context.threads, packed=self.quantized)
        grams: dict[str, Gram] = {}
        for one_pass in self.passes:
            measured = {site.activation: Gram(site.k) for site in self.shard.sites if one_pass.calibrates}
            self._run_pass(one_pass, runner, measured, context)
            grams |= measured
        return grams

    def _run_pass(self, one_pass: Pass, runner: Runner, grams: dict[str, Gram], context: Context) -> None:
        gives = self.shard.gives if one_pass.hands_on else ()
        written: Future[None] | None = None
        samples = 0
        with ThreadPoolExecutor(1) as writer, _arriving(one_pass.lane, self.span.start, context) as batches:
            for index, rows in enumerate(batches):
                context.check()
                results = [row | runner.run(row[IDS], row, [*gives, *grams]) for row in rows]
                if gives:
                    if written:
                        written.result()
                    handed = [{name: result[name] for name in (IDS, *gives)} for result in results]
                    written = writer.submit(one_pass.lane.put, self.span.stop, index, handed)
                for name, gram in grams.items():
                    self._measure(name, gram, [result[name] for result in results], samples, context)
                samples += len(rows)
                del results
            if written:
                written.result()

    def _measure(self, name: str, gram: Gram, rows: list[np.ndarray], first_sample: int, context: Context) -> None:
        rows = [row.reshape(-1, len(gram.H)) for row in rows]
        gram.add(rows[0] if len(rows) == 1 else np.concatenate(rows), context.threads)
        if not gram.finite:
            worst = int(np.argmax([np.nan_to_num(np.abs(row), nan=np.inf).max(initial=0) for row in rows]))
            weight = next(site.weights[0].name for site in self.shard.sites if site.activation == name)
            raise InputError(
                f"Calibration sample {first_sample + worst + 1} makes the input of {weight!r} ({self.label}) infinite, "
                "NaN or too large to square. Remove that sample, or check the model."
            )


@dataclass(frozen=True)
class Head:
    program: Program
    weights: Folder
    lane: Lane


@dataclass(frozen=True)
class CompareTask:
    """The end of the gate's wave: both models' last shards, each on its own activations."""

    label: str
    cost: Cost
    span: range
    decoder: Decoder
    original: Head
    quantized: Head
    in_wave: bool = True

    def run(self, context: Context) -> Divergence:
        original, quantized = (
            Runner(head.program, self.decoder, Reader(head.weights), context.threads, packed=True)
            for head in (self.original, self.quantized)
        )
        total = Divergence()
        with (
            _arriving(self.original.lane, self.span.start, context) as expected,
            _arriving(self.quantized.lane, self.span.start, context) as actual,
        ):
            for batches in zip(expected, actual, strict=True):
                for rows in zip(*batches, strict=True):
                    context.check()
                    carried = tuple({name: value for name, value in row.items() if name != IDS} for row in rows)
                    total += comparing.compare_heads(rows[0][IDS], (original, quantized), carried, self.decoder.output)
        return total


@dataclass(frozen=True)
class WholeModelTask:
    label: str
    cost: Cost
    folder: Folder
    files: Sequence[str]
    decoder: Decoder
    ids: np.ndarray
    in_wave: bool = False

    def run(self, context: Context) -> Divergence:
        with self.folder.on_disk(self.files) as directory:
            return comparing.decode_divergence(directory / GRAPH_FILE, self.decoder, self.ids, context.threads)


@dataclass(frozen=True)
class StitchTask:
    label: str
    cost: Cost
    pieces: Sequence[stitching.Piece]
    origins: stitching.Origins
    destination: Folder
    in_wave: bool = False

    def run(self, context: Context) -> tuple[str, File]:
        def content() -> Iterator[bytes | memoryview]:
            for chunk in stitching.file_content(self.pieces, self.origins):
                context.check()
                yield chunk

        # Named by content, so that a new model never overwrites the data of the one that it replaces.
        return self.destination.write(lambda digest: DATA_FILES.replace("*", digest[:12]), content())


@contextmanager
def _arriving(lane: Lane, cut: int, context: Context) -> Iterator[Iterator[list[Row]]]:
    """A lane's batches in order, each fetched while the one before it is in use."""
    abandoned = threading.Event()

    def fetch(index: int) -> list[Row]:
        pause = SHORTEST_POLL
        while (rows := lane.get(cut, index)) is None:
            context.check()
            if abandoned.wait(pause):
                raise CancelledError
            pause = min(1.25 * pause, LONGEST_POLL)
        return rows

    with closing(ahead(fetch, range(lane.batches))) as batches:
        try:
            yield batches
        finally:
            abandoned.set()
