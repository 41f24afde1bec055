"""The built-in prompts whose continuations a report shows. Users' data is never used, since reports are published."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from pipeline.models.source import TOKENIZER_FILE, Source
from pipeline.report import Generation
from shards.errors import InputError
from shards.inputs.feeder import Feeder

PROMPTS = (
    "The three primary colours are",
    "Water boils at a lower temperature on a mountain because",
    "def is_even(n):",
)


class Prompts:
    """`rows` is empty if the model has no usable tokenizer, or cannot go on from a text alone."""

    def __init__(self, source: Source, feeder: Feeder) -> None:
        self.rows: list[np.ndarray] = []
        if TOKENIZER_FILE not in source.companions or len(source.graphs) > 1:
            return
        if feeder.fixed_length or feeder.named("given", "embeddings"):
            return

        from pipeline.data.tokens import Tokenization  # Arrow and the tokenizer are slow to import

        self._tokenization = Tokenization(source, feeder, None, None)
        try:
            self._end = source.setting("eos_token_id")
            self.rows = [self._tokenization.encoded(prompt, "A prompt") for prompt in PROMPTS]
        except InputError:
            return

    def generations(self, original: Sequence[list[int]] | None, quantized: Sequence[list[int]]) -> list[Generation]:
        return [
            Generation(
                prompt=PROMPTS[index],
                original=self._text(index, original[index]) if original else None,
                quantized=self._text(index, tokens),
            )
            for index, tokens in enumerate(quantized)
        ]

    def _text(self, index: int, tokens: list[int]) -> str:
        # Decoded alone, a continuation would lose its leading space with some tokenizers.
        prompt, decode = self.rows[index].tolist(), self._tokenization.tokenizer.decode
        return decode([*prompt, *takewhile(lambda token: token != self._end, tokens)]).removeprefix(decode(prompt))
