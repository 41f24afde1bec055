"""Compare predictions: a quantized model with its original, and a cached step with a full pass."""

from collections.abc import Sequence

import numpy as np

from algorithms.compute.tiles import tiles
from algorithms.metrics.divergence import Divergence, compare
from algorithms.metrics.fidelity import Fidelity, class_axis, compare_outputs, top1
from shards.errors import InputError
from shards.inference.whole_model import Cache, Stretch, WholeModel, by_token
from shards.inputs.feeder import Microbatch
from shards.inputs.tensor_feeder import LABEL
from shards.inputs.token_feeder import SCORED, is_marked, token_ids
from shards.runtime import Runner

TOKENS_AT_ONCE = 128
DECODE_PROMPT = 24
DECODE_STEPS, STEPS_IN_A_ROW = 4, 2


def compare_heads(runners: Sequence[Runner], inputs: Sequence[Microbatch], output: str, threads: int) -> Divergence:
    """Run the float and the quantized last shard on one row, each from its own activations."""
    (ids,) = inputs[0].samples
    # Logits dwarf everything else, so a head that needs only its hidden states takes a few tokens at a time.
    hidden = inputs[0].values.values()
    divisible = [value.shape[:-1] for value in hidden] == [(1, len(ids))] and len(runners[0].inputs) == 1
    total = Divergence()
    for part in tiles(len(ids), TOKENS_AT_ONCE if divisible else len(ids)):
        following = token_ids(ids)[1:][part]
        logits = []
        for runner, microbatch in zip(runners, inputs, strict=True):
            if divisible:
                microbatch = Microbatch({name: value[:, part] for name, value in microbatch.values.items()}, ids[part])
            logits.append(by_token(runner.run(microbatch, [output]).values[output], len(ids[part])))
        if is_marked(ids) and not (scored := ids[SCORED][1:][part]).all():
            logits, following = [each[: len(scored)][scored] for each in logits], following[scored]
        total += compare(logits[0], logits[1], following, threads)
    return total.as_one_row()


def compare_last_shards(runners: Sequence[Runner], inputs: Sequence[Microbatch], output: str) -> Fidelity:
    """As `compare_heads`, for a sample of tensors."""
    sample = inputs[0].samples
    expected, actual = (runner.run(own, [output]).values[output] for runner, own in zip(runners, inputs, strict=True))
    labels = sample[LABEL].reshape(-1) if LABEL in (sample.dtype.names or ()) else None
    if labels is not None and len(labels) != len(top1(expected)):
        raise InputError(
            f"A sample has {len(labels)} labels, and the output {output!r} of shape {list(expected.shape)} calls for "
            f"{len(top1(expected))}. Check --labels."
        )
    classes = np.atleast_1d(expected).shape[class_axis(expected)]
    if labels is not None and expected.dtype.kind == "f" and labels.max() >= classes:
        raise InputError(f"A sample has the label {labels.max()}, and {output!r} has {classes} classes. Count from 0.")
    return compare_outputs(output, expected, actual, labels)


def decode_divergence(model: WholeModel, ids: np.ndarray) -> Divergence:
    """Compare one-token steps on a cache with a pass over the row. There are no tokens if there is no cache."""
    ids = ids[: model.feeder.fixed_length or DECODE_PROMPT + DECODE_STEPS + 1]
    # The steps are in two series, so that a model that runs shard by shard is read three times and not six.
    first = max(1, len(ids) - 1 - DECODE_STEPS)
    series = {start: Cache() for start in range(first, len(ids) - 1, STEPS_IN_A_ROW) if model.steps}
    # A head that gives only the last token needs a pass for each step.
    ends = range(first + 1, len(ids)) if model.feeder.selections and series else [len(ids)]
    stretches = [*(Stretch(0, end) for end in ends), *(Stretch(0, start, past) for start, past in series.items())]
    passes = model.logits_of(ids, stretches)[: len(ends)]
    expected = {
        end - len(logits) + at: row for end, logits in zip(ends, passes, strict=True) for at, row in enumerate(logits)
    }
    total = Divergence()
    for turn in range(STEPS_IN_A_ROW):
        steps = [Stretch(at, at + 1, past) for start, past in series.items() if (at := start + turn) < len(ids) - 1]
        for step, logits in zip(steps, model.logits_of(ids, steps) if steps else [], strict=True):
            total += compare(expected[step.start][None], logits, token_ids(ids)[1:][step.start : step.stop])
    return total.as_one_row()
