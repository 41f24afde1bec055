"""The work on a model from end to end: loaded whole as its users will or, if it is too large, shard by shard."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from algorithms.compute.device import Device
from algorithms.metrics.divergence import Divergence, compare
from pipeline.models.source import ModelFiles, Source, WeightFiles
from pipeline.workers.context import Context
from pipeline.workers.scheduler import Task
from shards.errors import RefusedError
from shards.inference.chained_model import Chain, ChainSession
from shards.inference.predictions import decode_divergence
from shards.inference.whole_model import WholeModel
from shards.inputs.feeder import Feeder, Values

GENERATED_TOKENS = 12


@dataclass(frozen=True)
class SavedModel:
    files: ModelFiles
    feeder: Feeder
    qdq_level: int

    @contextmanager
    def loaded(self, device: Device) -> Iterator[WholeModel]:
        with self.files.graphs_on_disk() as graphs:
            yield WholeModel.load(graphs, self.feeder, device, self.qdq_level)


@dataclass(frozen=True)
class ChainedModel:
    weights: WeightFiles
    chains: Sequence[Chain]
    feeder: Feeder
    stays_loaded: bool = False

    def load(self, device: Device) -> WholeModel:
        sessions = [ChainSession(chain, self.weights, device, self.stays_loaded) for chain in self.chains]
        return WholeModel(sessions, self.feeder)

    def loaded(self, device: Device) -> AbstractContextManager[WholeModel]:
        return nullcontext(self.load(device))


def whole_source(source: Source, feeder: Feeder, qdq_level: int) -> SavedModel | ChainedModel:
    """All of it at once. A checkpoint has no file for a runtime to load, so its weights are handed over in memory."""
    if not source.built:
        return SavedModel(source.saved, feeder, qdq_level)
    chains = [Chain.of(graph, sys.maxsize, qdq_level) for graph in source.load()]
    return ChainedModel(source.weights, chains, feeder, stays_loaded=True)


@dataclass(frozen=True)
class WholeModelTask(Task):
    model: SavedModel | ChainedModel
    work: Callable[[WholeModel], Any]
    is_optional: bool = False  # then its result is None if the runtime refuses the model

    def run(self, context: Context) -> Any:
        with suppress(*[RefusedError] if self.is_optional else []), self.model.loaded(context.cpu) as model:
            return self.work(model)
        return None


def decode(ids: np.ndarray, prompts: Sequence[np.ndarray], model: WholeModel) -> tuple[Divergence, list[list[int]]]:
    """How far one-token steps on `ids` are from a full pass, and each prompt's continuation."""
    return decode_divergence(model, ids), continuations(prompts, model)


def continuations(prompts: Sequence[np.ndarray], model: WholeModel) -> list[list[int]]:
    try:
        return [list(islice(model.greedy(ids), GENERATED_TOKENS)) for ids in prompts]
    except RefusedError:  # they only illustrate; a tokenizer that does not fit is no fault of the model
        return []


def run_samples(samples: Sequence[np.ndarray], model: WholeModel) -> tuple[Divergence, list[Values]]:
    """How far a cached step is from a full pass, and all of the model's outputs for each sample."""
    steps, outputs = Divergence(), [model.outputs(sample) for sample in samples]
    for sample, found in zip(samples, outputs, strict=True):
        if (step := model.last_step(sample)) is not None:
            steps += compare(found[model.feeder.output][:, -1], step, step.argmax(axis=1))
    return steps, outputs
