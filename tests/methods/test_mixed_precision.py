import shutil

import numpy as np
import onnx
import pytest

from algorithms.solver import bit_allocation
from pipeline import GateError, InputError, building
from pipeline.choices import weight_sensitivity
from shards import solving
from tests.support import graphs
from tests.support.helpers import RTN, SHORT, cli, digests, initializer, mean_kl, nodes, report_of, run

pytestmark = pytest.mark.usefixtures("short_gate")
UNSEEN = graphs.token_rows(8, 128, seed=9)
EXACT = {"head_bits": "float", "accuracy_level": 0, **SHORT}


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Four branches of one size, of which the third is much the loudest."""

    def body(b, x):
        for index, loudness in enumerate([0.05, 0.2, 2.0, 0.05]):
            x = b.op("Add", x, b.op("Mul", b.linear(b.op("Tanh", x), 64, 64, f"layers.{index}.weight"), loudness))
        return x

    return graphs.token_model(tmp_path_factory.mktemp("uneven"), body)


def grids(folder):
    return [
        tuple(onnx.helper.get_node_attr_value(node, name) for name in ("bits", "block_size"))
        for node in nodes(folder, "MatMulNBits")
    ]


def widths(folder):
    return [bits for bits, _ in grids(folder)]


@pytest.mark.parametrize("method", ["gptq", "awq", "rtn"])
def test_overrides_set_bits_and_blocks_or_keep_float_within_one_site(tmp_path, data, out, method):
    model = graphs.decoder(tmp_path / "m", layers=1, fused=False)
    q, k, v, *_ = (node.input[1] for node in nodes(model, "MatMul"))
    overrides = ["c*:block-size=64", f"{q}:bits=8, Block_Size=16", f"{k}:float", f"{v}:bits=2", "head:bits=4"]
    report = run(model, out, data, method=method, override=overrides, max_kl=0.8, **EXACT)
    assert grids(out) == [(8, 16), (2, 64), *[(4, 64)] * 4, (4, 32)]
    assert {weight.name: weight.reason for weight in report.float_weights}[k] == "--override keeps it in float"
    assert report.validation.passed


def test_overrides_come_from_flags_or_a_job_file_and_may_name_a_node(uneven, tmp_path):
    proto = onnx.load(uneven / "model.onnx")
    next(node for node in proto.graph.node if node.op_type == "MatMul").name = "/first/onnx::MatMul"
    onnx.save(proto, tmp_path / "m.onnx")
    (tmp_path / "list.yaml").write_text("override: ['/first/onnx::*:bits=8', '*.3.*:float']")
    (tmp_path / "map.yaml").write_text("override:\n  '/first/onnx::*': bits=8\n  '*.3.*': float")
    ways = {name: ["--config", tmp_path / f"{name}.yaml"] for name in ("list", "map")}
    for name, flags in (ways | {"flags": ["--override", "/first/onnx::*:bits=8", "--override", "*.3.*:float"]}).items():
        assert not cli(
            "quantize", tmp_path / "m.onnx", tmp_path / name, "--method=rtn", "--no-validate", *flags
        ).returncode
        assert widths(tmp_path / name) == [8, 4, 4, 8]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"override": "weight:bits=8"}, "'weight' matches no weight.*layers.0.weight"),
        ({"override": "*:bits=3"}, "use 2 or 4 or 8"),
        ({"override": "*:block-size=256", "target": "cuda"}, "cannot have block-size=256"),
        ({"override": "*=8"}, "Write it as"),
        ({"override": "*:bits=8,bits=4"}, "Write it as"),
        ({"override": "*:float"}, "nothing to quantize"),
        ({"budget_bits": 3, "target": "dml"}, "at least 4.000"),
    ],
)
def test_a_bad_override_or_budget_is_refused(uneven, data, out, settings, message):
    with pytest.raises(InputError, match=message):
        run(uneven, out, **{"calibration": data} | RTN | settings)
    assert not out.exists()


def test_two_nearly_equal_head_columns_fail_the_gate_until_the_head_is_widened(tmp_path, data, out):
    b = graphs.Builder()
    head, table = b.matrix(64, graphs.VOCABULARY) * 0.1, b.table(64) + 3
    head[:, 0] = b.random.normal(1, 2, 64)
    gap = b.random.normal(0, 0.3, 64)
    head[:, 1] = head[:, 0] + gap - gap.mean()
    x = b.op("Gather", b.constant(table), b.input("input_ids", ["batch", "length"], np.int64))
    x = b.op("Add", x, b.op("Mul", b.linear(b.linear(x, 64, 64), 64, 64), 0.1))
    b.output(b.op("MatMul", x, b.constant(head, "head")), "logits", ["batch", "length", graphs.VOCABULARY])
    model, settings = b.save(tmp_path / "m"), {"method": "rtn", "head_bits": 4, "max_kl": 0.05}
    with pytest.raises(GateError) as caught:
        run(model, out, data, **settings)
    assert caught.value.report.validation.top1_agreement < 0.9
    assert run(model, out, data, override={"head": "float"}, **settings).validation.top1_agreement > 0.95


@pytest.mark.parametrize("seed", range(8))
def test_a_budget_is_kept_and_nearly_spent(seed):
    random = np.random.default_rng(seed)
    sizes = {str(name): int(size) for name, size in enumerate(random.integers(1, 20, 200))}
    losses = {
        name: {bits: scale * 4.0**-bits for bits in (2, 4, 8)}
        for name, scale in zip(sizes, random.lognormal(size=200), strict=True)
    }
    budget = random.uniform(2, 8)
    assert (
        budget - 0.05 < bit_allocation.mean_width(bit_allocation.within_budget(losses, sizes, budget), sizes) <= budget
    )


@pytest.mark.parametrize(
    "settings", [{}, {"method": "awq"}, {"method": "rtn"}, {"format": "qdq"}, {"schedule": "sequential"}], ids=str
)
def test_a_budget_goes_where_it_buys_the_most(uneven, data, out, settings):
    report = run(uneven, out, data, budget_bits=5, **settings, **EXACT)
    assert [found.bits for shard in report.shards for found in shard.results.values()] == [4, 4, 8, 4]
    assert report.mix.mean_bits == 5
    assert report.validation.passed


def test_another_budget_or_target_solves_and_weighs_nothing_again(uneven, data, out, monkeypatch):
    run(uneven, out, data, budget_bits=5, **EXACT)
    monkeypatch.delattr(solving, "solve")
    monkeypatch.delattr(weight_sensitivity, "SensitivityTask")
    run(uneven, out, data, budget_bits=6, **EXACT)
    assert widths(out) == [4, 8, 8, 4]
    run(uneven, out, data, budget_bits=3, **EXACT)
    assert widths(out) == [2, 4, 4, 2]


def test_an_override_is_kept_and_counts_in_the_budget(uneven, data, out):
    run(uneven, out, data, budget_bits=6, override="*.0.*:bits=8", **EXACT)
    assert widths(out) == [8, 4, 8, 4]


def test_a_target_gives_a_smaller_model_the_looser_it_is(uneven, data, out, tmp_path):
    run(uneven, tmp_path / "four", data, **EXACT)
    four, means = mean_kl(uneven, tmp_path / "four", UNSEEN), []
    for target in (four / 8, 2 * four):
        report = run(uneven, out, data, target_kl=target, **EXACT)
        assert report.mix.tuning_kl <= target
        assert mean_kl(uneven, out, UNSEEN) < 1.3 * target
        means.append(report.mix.mean_bits)
    assert 8 > means[0] > means[1]


@pytest.mark.parametrize("layout", ["plain", "transformers.js"])
def test_no_mix_is_tried_twice_and_the_store_holds_one_at_a_time(uneven, data, out, tmp_path, monkeypatch, layout):
    model, compare_with, tried = shutil.copytree(uneven, tmp_path / "m"), building.compare_with, []
    (model / "config.json").write_text("{}")

    def watched(lane_input, stitched, *others):
        assert {name for name in stitched.saved.folder.listing(deep=True) if ".onnx" in name} == stitched.files.keys()
        tried.append(stitched.files)
        return compare_with(lane_input, stitched, *others)

    monkeypatch.setattr(building, "compare_with", watched)
    report = run(model, out, data, target_kl=0.01, layout=layout, **EXACT)
    assert all(tried.count(files) == 1 for files in tried)
    assert any(files.items() <= report.files.items() for files in tried)


def test_a_target_that_nothing_meets_exits_3_and_says_so(uneven, data, out):
    result = cli("quantize", uneven, out, "--calibration", data, "--target-kl", "1e-9", "--no-validate")
    assert result.returncode == 3
    assert "no mix of widths meets" in result.stderr
    assert report_of(out)["validation"]["data"] == "tuning rows"
    assert not list(out.glob("*.onnx"))


def test_workers_do_not_change_the_mix(model, data, tmp_path):
    for workers in (1, 2):
        run(model, tmp_path / str(workers), data, budget_bits=5, workers=workers, validate=False, **SHORT)
    assert digests(tmp_path / "1") == digests(tmp_path / "2")


def test_a_fused_projection_is_split_so_that_its_parts_can_differ(model, data, out):
    fused = nodes(model, "MatMul")[0].input[1]
    overrides = [f"{fused}:block-size=16", f"{fused}.k:float", f"{fused}.v:bits=8"]
    report = run(model, out, data, budget_bits=8, override=overrides, max_kl=0.8, **EXACT)
    assert grids(out)[:3] == [(8, 16), (8, 16), (8, 32)]
    assert np.array_equal(initializer(out, f"{fused}.k"), initializer(model, fused)[:, 64:96])
    assert mean_kl(model, out, UNSEEN) < 1e-3
    assert report.validation.passed


def test_a_mix_does_not_depend_on_an_earlier_budget(model, data, tmp_path):
    for name, budget in [("reused", 2.5), ("reused", 6), ("fresh", 6)]:
        run(model, tmp_path / name, data, method="awq", budget_bits=budget, validate=False, **SHORT)
    assert digests(tmp_path / "reused") == digests(tmp_path / "fresh")


def test_a_sequential_solve_that_misses_the_target_gives_way_to_the_parallel_one(uneven, data, tmp_path, monkeypatch):
    monkeypatch.setattr("shards.weights.sequential_stats.CORRECTED_SHARE", np.float32(-300))
    monkeypatch.setattr(solving, "guarded", lambda site, solved, *observers: solved)
    for schedule in ("parallel", "sequential"):
        assert run(uneven, tmp_path / schedule, data, target_kl=0.01, schedule=schedule, **EXACT).mix.tuning_kl <= 0.01
    assert digests(tmp_path / "parallel") == digests(tmp_path / "sequential")
