"""The tasks that run a model from end to end: loaded whole as its users will or, if too large, shard by shard."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np

from algorithms.metrics.divergence import Divergence, compare
from pipeline.storage.folders import Folder
from pipeline.workers.context import Context
from pipeline.workers.scheduler import Task
from shards.errors import RefusedError
from shards.inference.chained_model import Chain, ChainSession
from shards.inference.predictions import decode_divergence
from shards.inference.whole_model import WholeModel
from shards.inputs.feeder import Feeder

GENERATED_TOKENS = 12


@dataclass(frozen=True)
class SavedModel:
    folder: Folder
    files: Sequence[str]
    graphs: Sequence[str]  # those of the files
    feeder: Feeder
    qdq_level: int

    @contextmanager
    def loaded(self, context: Context) -> Iterator[WholeModel]:
        with self.folder.on_disk(self.files) as directory:
            yield WholeModel.load([directory / name for name in self.graphs], self.feeder, context.cpu, self.qdq_level)


@dataclass(frozen=True)
class ChainedModel:
    weights: Folder
    chains: Sequence[Chain]
    feeder: Feeder

    @contextmanager
    def loaded(self, context: Context) -> Iterator[WholeModel]:
        yield WholeModel([ChainSession(chain, self.weights, context.cpu) for chain in self.chains], self.feeder)


type Model = SavedModel | ChainedModel


@dataclass(frozen=True)
class DecodeTask(Task):
    """How far one-token steps on `ids` are from a full pass, and each prompt's continuation."""

    model: Model
    ids: np.ndarray
    prompts: Sequence[np.ndarray]

    def run(self, context: Context) -> tuple[Divergence, list[list[int]]]:
        with self.model.loaded(context) as model:
            return decode_divergence(model, self.ids), _continuations(model, self.prompts)


@dataclass(frozen=True)
class PromptsTask(Task):
    """Each prompt's continuation, or none if the model does not load whole."""

    model: Model
    prompts: Sequence[np.ndarray]

    def run(self, context: Context) -> list[list[int]]:
        with suppress(RefusedError), self.model.loaded(context) as model:
            return _continuations(model, self.prompts)
        return []


@dataclass(frozen=True)
class OutputsTask(Task):
    """How far a cached step is from a full pass, and all of the model's outputs for each sample."""

    model: Model
    samples: Sequence[np.ndarray]

    def run(self, context: Context) -> tuple[Divergence, list[dict[str, np.ndarray]]]:
        with self.model.loaded(context) as model:
            steps, outputs = Divergence(), [model.outputs(sample) for sample in self.samples]
            for sample, found in zip(self.samples, outputs, strict=True):
                if (step := model.last_step(sample)) is not None:
                    steps += compare(found[model.feeder.output][:, -1], step, step.argmax(axis=1))
            return steps, outputs


def _continuations(model: WholeModel, prompts: Sequence[np.ndarray]) -> list[list[int]]:
    try:
        return [list(islice(model.greedy(ids), GENERATED_TOKENS)) for ids in prompts]
    except RefusedError:  # they only illustrate; a tokenizer that does not fit is no fault of the model
        return []
