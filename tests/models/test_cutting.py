import numpy as np
import pytest

from algorithms.compute.device import CPU
from pipeline import Job
from pipeline.models.finding import find_model
from pipeline.models.source import open_source
from pipeline.planning.analysis import analyse
from pipeline.planning.costs import Workload
from pipeline.planning.plan import make_plan
from shards.inputs.feeder import Microbatch
from shards.runtime import Runner
from shards.tensors import Reader
from tests.support import graphs
from tests.support.helpers import SHORT, logits, mean_kl, run

pytestmark = pytest.mark.usefixtures("short_gate")
AMPLE, NONE = 2**50, 0
LOAD = Workload(512, 512, 64)


def planned(folder, memory, load=LOAD, **settings):
    source = open_source(*find_model(str(folder))[:2])
    return source, make_plan(analyse(Job(folder, "unused", **settings), source), load, memory)


def run_in_turn(source, plan, ids, values):
    microbatch = Microbatch(values, ids)
    for part in plan.parts:
        runner = Runner(part.shard.program, plan.feeder, Reader(source.folder), CPU)
        microbatch = runner.run(microbatch, part.shard.gives)
    (output,) = microbatch.values.values()
    return output


@pytest.mark.parametrize("memory", [AMPLE, NONE], ids=["by layer", "by site"])
@pytest.mark.parametrize(
    "build",
    [graphs.decoder, lambda folder: graphs.decoder(folder, fused=False, tied=False), graphs.plain_attention],
    ids=["fused and tied", "unfused and untied", "standard operators"],
)
def test_shards_run_in_turn_equal_the_whole_model(tmp_path, build, memory):
    source, plan = planned(build(tmp_path), memory)
    ids = np.array(graphs.token_rows(1, 40)[0])
    assert len(plan.parts) >= 3
    np.testing.assert_allclose(run_in_turn(source, plan, ids, {})[0], logits(tmp_path, ids), atol=1e-4)


def test_a_shard_is_a_layer_unless_memory_is_short(model):
    assert [len(part.shard.sites) for part in planned(model, AMPLE)[1].parts] == [0, 4, 4, 4, 1]
    assert [len(part.shard.sites) for part in planned(model, NONE)[1].parts] == [0, *[1] * 13]


def test_projections_of_one_activation_share_a_site(tmp_path):
    layer = planned(graphs.decoder(tmp_path, fused=False), AMPLE)[1].parts[1].shard
    assert [len(site.weights) for site in layer.sites] == [3, 1, 2, 1]


def test_shards_of_a_model_over_2_gib_hold_references_only(tmp_path):
    source, plan = planned(graphs.sparse_chain(tmp_path / "m", 9, 8192), AMPLE, method="rtn", validate=False)
    assert len(plan.parts) == 9
    assert all(len(part.shard.program.proto) < 1000 for part in plan.parts)
    x = np.random.default_rng(0).normal(size=(2, 8192)).astype(np.float32)
    # Each weight is a row of ones above zeros, so it copies the first channel to all.
    assert np.array_equal(run_in_turn(source, plan, np.zeros(0), {"x": x}), x[:, :1].repeat(8192, axis=1))


def test_layers_cut_to_fit_memory_give_the_same_quality(tmp_path, data):
    model = graphs.decoder(tmp_path / "m", layers=2, inner=1024)
    whole = run(model, tmp_path / "whole", data, **SHORT)
    _, limit = planned(model, AMPLE, Workload(1024, 4096, 128))
    cut = run(model, tmp_path / "cut", data, worker_memory=limit.worker_bytes - 1, **SHORT)
    assert len(cut.shards) > len(whole.shards)
    rows = graphs.token_rows(8, 128, seed=5)
    assert mean_kl(model, tmp_path / "cut", rows) == pytest.approx(mean_kl(model, tmp_path / "whole", rows), rel=0.25)


@pytest.mark.parametrize("seed", range(20))
def test_shards_of_a_random_graph_run_in_turn_equal_the_whole(tmp_path, seed):
    draw = np.random.default_rng(seed)

    def tangle(b, x):
        values, weights = [x], [b.constant(b.matrix(64, 64))]
        for _ in range(draw.integers(3, 25)):
            first, second = map(str, draw.choice(values[-6:], 2))
            if draw.random() < 0.5:
                weights += [b.constant(b.matrix(64, 64))] * int(draw.random() < 0.8)
                values.append(b.op("MatMul", first, weights[-1]))
            else:
                values.append(b.op("Tanh", b.op(str(draw.choice(["Add", "Mul"])), first, second)))
        return b.op("Sum", *values[-3:], values[0])

    source, plan = planned(graphs.token_model(tmp_path, tangle), [AMPLE, NONE][seed % 2])
    ids = np.array(graphs.token_rows(1, 9)[0])
    np.testing.assert_allclose(run_in_turn(source, plan, ids, {})[0], logits(tmp_path, ids), atol=1e-4)
