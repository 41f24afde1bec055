"""Whatever is done to a traced tensor, any bytes of its recipe are those that torch would have made."""

import numpy as np
import pytest

from shards.recipes import Recipe, Replayer, recipe_at

FLOAT = np.dtype(np.float32)


def random_step(random, shape):
    import torch

    axis, other = (int(each) for each in random.integers(len(shape), size=2))
    start, stride = int(random.integers(shape[axis])), int(random.integers(1, 3))
    steps = [
        lambda x: x.transpose(axis, other),
        lambda x: x[(slice(None),) * axis + (slice(start, None, stride),)],
        lambda x: x.split(start + 1, axis)[-1],
        lambda x: x.unsqueeze(0).transpose(0, axis + 1)[start],
        lambda x: x.reshape(-1, shape[axis]),
        lambda x: torch.cat([x, -x], axis),
        lambda x: torch.stack([x, x + 1], axis),
        lambda x: x * x,
    ]
    return steps[random.integers(len(steps))]


@pytest.mark.parametrize("seed", range(10))
def test_any_bytes_of_any_recipe(seed):
    import torch

    from pipeline.checkpoints.tracing import Traced

    random = np.random.default_rng(seed)
    for _ in range(30):
        values = random.standard_normal(random.integers(1, 7, random.integers(1, 4)), np.float32)
        content = np.frombuffer(bytes(8) + values.tobytes(), np.uint8)
        real, traced = torch.tensor(values), Traced(Recipe.stored("file", 8, "float32", values.shape))
        for _ in range(random.integers(1, 6)):
            step = random_step(random, real.shape)
            real, traced = step(real), step(traced)
        recipe, expected = recipe_at(traced.recipe.location), real.numpy().tobytes()
        assert recipe.shape == real.shape
        replayer = Replayer(lambda name, offset, length, content=content: content[offset : offset + length])
        start, stop = sorted(random.choice(len(expected) + 1, 2, replace=False).tolist())
        assert replayer.raw(recipe, FLOAT, start, stop - start).tobytes() == expected[start:stop]
        assert replayer.raw(recipe, FLOAT, 0, len(expected)).tobytes() == expected


def test_one_expert_of_a_layer_reads_only_its_own_bytes():
    experts = [Recipe.stored(f"expert {number}", 0, "float32", (4, 6)).permuted((1, 0)) for number in range(8)]
    read = []
    replayer = Replayer(lambda name, offset, length: read.append((name, length)) or np.zeros(length, np.uint8))
    replayer.raw(Recipe.stacked(experts, 0), FLOAT, 3 * 96, 96)
    assert read == [("expert 3", 96)]
