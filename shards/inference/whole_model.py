"""A whole model, driven as its users will drive it: a prompt, and then steps on its cache."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from algorithms.compute.device import Device
from shards.errors import InputError, RefusedError
from shards.inference.sessions import explained, open_session
from shards.inputs.feeder import Feeder
from shards.views import ENCODER, ENCODER_STATES

Cache = dict[str, np.ndarray]
BY_TOKEN = ("tokens", "embeddings", "mask", "positions", "zeros")


@dataclass(frozen=True)
class Stretch:
    """The tokens `start:stop` of a row. `past` holds the tokens before them, and gains them when they are run."""

    start: int = 0
    stop: int | None = None
    past: Cache | None = None


class Session(Protocol):
    inputs: list[str]
    outputs: list[str]

    def run(self, names: Sequence[str], feeds: Sequence[Mapping[str, np.ndarray]]) -> list[list[np.ndarray]]:
        """The named outputs, for each of the `feeds`."""


class StockSession:
    """A graph's file, loaded as its users will load it."""

    def __init__(self, graph: Path, device: Device, qdq_level: int) -> None:
        with explained():
            self._session = open_session(graph, device, qdq_level=qdq_level)
        self.inputs = [spec.name for spec in self._session.get_inputs()]
        self.outputs = [spec.name for spec in self._session.get_outputs()]

    def run(self, names: Sequence[str], feeds: Sequence[Mapping[str, np.ndarray]]) -> list[list[np.ndarray]]:
        with explained():
            return [self._session.run(list(names), feed) for feed in feeds]


class WholeModel:
    def __init__(self, sessions: Sequence[Session], feeder: Feeder) -> None:
        """An encoder, if there is one, comes before its decoder."""
        self.feeder = feeder
        *self._encoders, self._session = sessions
        self._inputs = self._session.inputs
        self._encoding: dict[str, np.ndarray] = {}

    @classmethod
    def load(cls, graphs: Sequence[Path], feeder: Feeder, device: Device, qdq_level: int) -> WholeModel:
        return cls([StockSession(graph, device, qdq_level) for graph in graphs], feeder)

    @property
    def steps(self) -> bool:
        """Whether it can go on from a cache."""
        return bool(self.feeder.caches) and not self.feeder.fixed_length

    def logits(self, ids: np.ndarray, start: int = 0, stop: int | None = None, past: Cache | None = None) -> np.ndarray:
        """`[tokens, vocabulary]` for `ids[start:stop]`. `past` holds the tokens before these, and gains these."""
        return self.logits_of(ids, [Stretch(start, stop, past)])[0]

    def logits_of(self, ids: np.ndarray, stretches: Sequence[Stretch]) -> list[np.ndarray]:
        """As `logits`, in one pass over the weights. Either all of the `stretches` start the row, or none does."""
        caches = self.feeder.caches if any(stretch.past is not None for stretch in stretches) else {}
        encoded, parts = self._encoded(ids, stretches[0].start), [ids[each.start : each.stop] for each in stretches]
        feeds = [
            self.feeder.feeds(part, self._inputs, stretch.past, stretch.start) | encoded
            for part, stretch in zip(parts, stretches, strict=True)
        ]
        results = self._session.run([self.feeder.output, *caches.values()], feeds)
        for stretch, (_, *presents) in zip(stretches, results, strict=True):
            if stretch.past is not None:
                # An encoder's cache is made once; later steps return it empty.
                new = zip(caches, presents, strict=True)
                stretch.past.update((name, cache) for name, cache in new if cache.size or not stretch.start)
        if self.feeder.selections:  # perhaps the last token's alone
            return [logits.reshape(-1, logits.shape[-1]) for logits, *_ in results]
        return [by_token(logits, len(part)) for (logits, *_), part in zip(results, parts, strict=True)]

    def outputs(self, sample: np.ndarray) -> dict[str, np.ndarray]:
        """Every array but the caches, for a sample of tensors."""
        names = [name for name in self._session.outputs if name not in self.feeder.caches.values()]
        (results,) = self._session.run(names, [self.feeder.feeds(sample, self._inputs) | self._encoded(sample, 0)])
        return {name: result for name, result in zip(names, results, strict=True) if _is_numeric(result)}

    def last_step(self, sample: np.ndarray) -> np.ndarray | None:
        """The logits at a sample's last token, from a cache of those before it; None if it cannot step so."""
        feeder = self.feeder
        own = [spec for spec in feeder.inputs if spec.name in self._inputs and spec.role in BY_TOKEN]
        axes = {spec.name: 1 if spec.role == "embeddings" else -1 for spec in own}  # along which the tokens lie
        if not self.steps or not own or any(isinstance((spec.shape or (0,))[axes[spec.name]], int) for spec in own):
            return None
        feeds = feeder.feeds(sample, self._inputs) | self._encoded(sample, 0)
        if (length := feeds[own[0].name].shape[axes[own[0].name]]) < 2 or feeder.named("kept"):
            return None
        before = {name: feeds[name].take(range(length - 1), axis) for name, axis in axes.items()}
        (presents,) = self._session.run([*feeder.caches.values()], [feeds | before])
        feeds |= feeder.feeds(sample, self._inputs, dict(zip(feeder.caches, presents, strict=True)), length - 1)
        last = {spec.name: feeds[spec.name].take([-1], axes[spec.name]) for spec in own if spec.role != "mask"}
        ((logits,),) = self._session.run([feeder.output], [feeds | last])
        return logits[:, -1]

    def greedy(self, ids: np.ndarray) -> Iterator[int]:
        """The likeliest token after `ids`, and after that one, for as long as the context lasts."""
        past: Cache | None = {} if self.steps else None
        start = 0
        while len(ids) <= (self.feeder.context_length or len(ids)):
            scores = self.logits(ids, start, past=past)[-1]
            if ids.max() >= len(scores):  # a quantized table does not refuse these itself
                raise RefusedError(
                    f"The token id {ids.max()} is outside the model's vocabulary. Use its own tokenizer."
                )
            token = int(scores.argmax())
            yield token
            start, ids = len(ids) * self.steps, np.append(ids, token)

    def _encoded(self, ids: np.ndarray, start: int) -> dict[str, np.ndarray]:
        """An encoder reads the whole row, once; steps that follow use its result."""
        if self._encoders and not start:
            (encoder,), feeds = self._encoders, self.feeder.feeds(ids)
            ((states,),) = encoder.run(encoder.outputs[:1], [{name: feeds[ENCODER + name] for name in encoder.inputs}])
            self._encoding = {name: feed for name, feed in feeds.items() if name.startswith("encoder_")}
            self._encoding[ENCODER_STATES] = states
        return self._encoding


def by_token(logits: np.ndarray, tokens: int) -> np.ndarray:
    rows = logits.reshape(-1, logits.shape[-1])
    if len(rows) != tokens:
        raise InputError("The model does not predict at every position.", "It cannot be validated. Use --no-validate.")
    return rows


def _is_numeric(result: object) -> bool:
    return isinstance(result, np.ndarray) and result.dtype.kind in "biuf"
