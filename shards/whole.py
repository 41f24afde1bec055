"""A whole model, loaded in stock ONNX Runtime as its users will load it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from algorithms.device import Device
from shards.decoder import Decoder
from shards.errors import InputError, RefusedError
from shards.sessions import explained, open_session
from shards.views import ENCODER, ENCODER_STATES

Cache = dict[str, np.ndarray]
BY_TOKEN = ("tokens", "mask", "positions", "zeros")


class WholeModel:
    def __init__(self, graphs: Sequence[Path], decoder: Decoder, device: Device, qdq_level: int) -> None:
        """An encoder, if there is one, comes before its decoder."""
        self.decoder = decoder
        with explained():
            *self._encoders, self._session = (open_session(graph, device, qdq_level=qdq_level) for graph in graphs)
        self._inputs = [spec.name for spec in self._session.get_inputs()]
        self._encoding: dict[str, np.ndarray] = {}

    @property
    def steps(self) -> bool:
        """Whether it can go on from a cache."""
        return bool(self.decoder.caches) and not self.decoder.fixed_length

    def logits(self, ids: np.ndarray, start: int = 0, stop: int | None = None, past: Cache | None = None) -> np.ndarray:
        """`[tokens, vocabulary]` for `ids[start:stop]`. `past` holds the tokens before these, and gains these."""
        part, caches = ids[start:stop], {} if past is None else self.decoder.caches
        with explained():
            feeds = self.decoder.feeds(part, self._inputs, past, start) | self._encoded(ids, start)
            logits, *presents = self._session.run([self.decoder.output, *caches.values()], feeds)
        if past is not None:
            # An encoder's cache is made once; later steps return it empty.
            past.update((name, new) for name, new in zip(caches, presents, strict=True) if new.size or not start)
        return by_token(logits, len(part))

    def outputs(self, sample: np.ndarray) -> dict[str, np.ndarray]:
        """Every array but the caches, for a sample of tensors."""
        names = [spec.name for spec in self._session.get_outputs() if spec.name not in self.decoder.caches.values()]
        with explained():
            results = self._session.run(names, self.decoder.feeds(sample, self._inputs) | self._encoded(sample, 0))
        return {name: result for name, result in zip(names, results, strict=True) if _is_numeric(result)}

    def last_step(self, sample: np.ndarray) -> np.ndarray | None:
        """The logits at a sample's last token, from a cache of those before it; None if it cannot step so."""
        decoder = self.decoder
        own = [spec for spec in decoder.inputs if spec.name in self._inputs and spec.role in BY_TOKEN]
        if not self.steps or not own or any(isinstance((spec.shape or (0,))[-1], int) for spec in own):
            return None
        if (length := sample[own[0].name].shape[-1]) < 2:
            return None
        with explained():
            feeds = decoder.feeds(sample, self._inputs) | self._encoded(sample, 0)
            before = {spec.name: feeds[spec.name][:, :-1] for spec in own}
            past = dict(zip(decoder.caches, self._session.run([*decoder.caches.values()], feeds | before), strict=True))
            feeds |= decoder.feeds(sample, self._inputs, past, length - 1)
            last = {spec.name: feeds[spec.name][:, -1:] for spec in own if spec.role != "mask"}
            return self._session.run([decoder.output], feeds | last)[0][:, -1]

    def greedy(self, ids: np.ndarray) -> Iterator[int]:
        """The likeliest token after `ids`, and after that one, for as long as the context lasts."""
        past: Cache | None = {} if self.steps else None
        start = 0
        while len(ids) <= (self.decoder.context_length or len(ids)):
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
            (encoder,), feeds = self._encoders, self.decoder.feeds(ids)
            states = encoder.run(None, {spec.name: feeds[ENCODER + spec.name] for spec in encoder.get_inputs()})[0]
            self._encoding = {name: feed for name, feed in feeds.items() if name.startswith("encoder_")}
            self._encoding[ENCODER_STATES] = states
        return self._encoding


def by_token(logits: np.ndarray, tokens: int) -> np.ndarray:
    rows = logits.reshape(-1, logits.shape[-1])
    if len(rows) != tokens:
        raise InputError("The model does not predict at every position, so it cannot be validated. Use --no-validate.")
    return rows


def _is_numeric(result: object) -> bool:
    return isinstance(result, np.ndarray) and result.dtype.kind in "biuf"
