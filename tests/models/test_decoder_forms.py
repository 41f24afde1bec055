"""Decoders as exporters write them are calibrated and validated, and keep their interface."""

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, models

from pipeline import GateError, InputError
from pipeline.display import summary_lines
from shards.graph import onnx_graph
from shards.passes import unfuse_weights
from tests.support import decoder_forms as forms
from tests.support import graphs
from tests.support.helpers import RTN, SHORT, logits, relative_error, run, session, write_rows

pytestmark = pytest.mark.usefixtures("short_gate")
IDS = np.arange(3, 43)[None]


def predictions(model, **given):
    """From an empty past, which is made here from the declared shapes alone."""
    runner, steps = session(model), np.arange(IDS.size)
    known = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "cache_position": steps, "num_logits_to_keep": 5}
    feeds = {}
    for spec in runner.get_inputs():
        shape = [{"batch": 1, "past": 0, "length": IDS.size, "size": 16}.get(dim, dim) for dim in spec.shape]
        if spec.name == "position_ids":
            known[spec.name] = np.broadcast_to(steps, shape)
        value = (known | given)[spec.name] if spec.name in known | given else np.zeros(shape)
        feeds[spec.name] = np.array(value, spec.type[7:-1].replace("float", "float32"))
    return runner.run(["logits"], feeds | given)[0]


def interface(model):
    proto = onnx.load(model / "model.onnx", load_external_data=False).graph
    return list(proto.input), list(proto.output)


def assert_drop_in(model, out, **given):
    assert interface(out) == interface(model)
    assert relative_error(predictions(out, **given), predictions(model, **given)) < 0.3


def results_of(report):
    return {name: result for shard in report.shards for name, result in shard.results.items()}


@pytest.mark.parametrize("form", forms.STEPPING)
def test_it_is_calibrated_on_every_token_and_steps(tmp_path, data, out, form):
    model = forms.STEPPING[form](tmp_path / "m")
    report = run(model, out, data, **SHORT)
    assert_drop_in(model, out)
    assert {tokens for shard in report.shards for tokens in shard.tokens.values()} == {7 * 128}
    assert results_of(report)["head"].bits == 8
    assert report.validation.decode_check == "cached steps against a full pass"
    assert report.validation.decode_kl < 1e-3


@pytest.mark.parametrize("form", ["both states", "stacked layers", "as many as asked", "last, before the norm"])
@pytest.mark.parametrize("settings", [{"schedule": "sequential"}, {"budget_bits": 5}, {"method": "static"}])
def test_other_schedules_and_a_model_that_fits_no_worker(tmp_path, data, out, no_room, form, settings):
    model = forms.STEPPING[form](tmp_path / "m")
    assert "shard by shard" in run(model, out, data, **SHORT, **settings).validation.decode_check
    assert_drop_in(model, out)


def test_a_last_token_head_gets_the_kl_of_a_whole_one(tmp_path, data):
    last, whole = (
        run(forms.STEPPING[form](tmp_path / form), tmp_path / f"{form} out", data, method="rtn").validation
        for form in ("last by slice", "recurrent state")
    )
    assert last.kl == pytest.approx(whole.kl, rel=1e-3)


@pytest.mark.parametrize("head", [lambda b, x: x, lambda b, x: b.op("Slice", x, [-1], [2**30], [1])])
def test_a_state_that_is_not_carried_on_fails(tmp_path, out, head):
    def forgetful(b, x):
        b.output(b.input("past.0.conv", ["batch", 64, 2]), "present.0.conv", ["batch", 64, 2])
        return b.op("CumSum", x, np.int64(1))

    with pytest.raises(GateError, match="one-token steps differ"):
        run(forms.model_of(tmp_path / "m", forgetful, head, None), out, method="rtn", bits=8)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "settings", [{}, {"format": "qdq"}, {"schedule": "sequential"}, {"method": "smoothquant"}, {"method": "dynamic"}]
)
def test_weights_behind_a_cast(tmp_path, data, out, tied, settings):
    model = forms.edited(tmp_path / "m", forms.store_in_fp16, tied=tied)
    report = run(model, out, data, **SHORT, **settings)
    assert_drop_in(model, out)
    assert {weight.name for weight in report.float_weights if len(weight.shape) > 1} == {"cos", "sin"}


def add_adapter(rank):
    def edit(proto):
        at, base = next((at, node) for at, node in enumerate(proto.node) if node.op_type == "MatMul")
        result, base.output[0] = base.output[0], "base"
        steps = [("MatMul", [base.input[0], "A"], "low"), ("MatMul", ["low", "B"], "delta")]
        steps += [("Mul", ["delta", "scale"], "scaled"), ("Add", ["base", "scaled"], result)]
        for offset, (kind, inputs, output) in enumerate(steps, 1):
            proto.node.insert(at + offset, onnx.helper.make_node(kind, inputs, [output]))
        for name, shape in {"A": [64, "rank"], "B": ["rank", 128], "scale": [128]}.items():
            proto.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
            default = np.full([rank if dim == "rank" else dim for dim in shape], 0.01, np.float32)
            proto.initializer.append(onnx.numpy_helper.from_array(default, name))

    return edit


@pytest.mark.parametrize("rank", [0, 32])
@pytest.mark.parametrize("settings", [{}, {"method": "static", "operators": "all"}, {"format": "qdq"}])
def test_an_adapter_can_still_be_fed(tmp_path, data, out, rank, settings):
    model, random = forms.edited(tmp_path / "m", add_adapter(rank)), np.random.default_rng(0)
    run(model, out, data, **SHORT, **settings)
    shapes = {"A": (64, 8), "B": (8, 128), "scale": 128}
    adapter = {name: random.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}
    assert relative_error(predictions(model, **adapter), predictions(model)) > 0.4
    assert_drop_in(model, out, **adapter)


def test_an_exporter_that_makes_every_weight_an_input(tmp_path, out):
    def list_all(proto):
        proto.input.extend(onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in proto.initializer)

    model = forms.edited(tmp_path / "m", list_all)
    assert len(results_of(run(model, out, bits=8, **RTN))) == 11
    assert relative_error(logits(out, IDS[0]), logits(model, IDS[0])) < 0.05


@pytest.mark.parametrize("head_bits", [4, 8, "float"])
@pytest.mark.parametrize("given", ["embeddings", "ids", "nothing"])
def test_embeddings_as_the_input(tmp_path, data, out, given, head_bits):
    table = forms.embeddings_decoder(tmp_path / "m", with_graph=given != "embeddings" or head_bits == 8)
    if given == "embeddings":
        data = write_rows(tmp_path / "d.parquet", table[graphs.token_rows(16, 32)].tolist(), "inputs_embeds")
    report = run(tmp_path / "m", out, None if given == "nothing" else data, head_bits=head_bits, **SHORT)
    assert_drop_in(tmp_path / "m", out, inputs_embeds=table[IDS])
    assert getattr(results_of(report).get("head"), "bits", "float") == head_bits
    assert (report.validation.kl is None) == (given == "embeddings")
    assert report.validation.decode_kl < 1e-3


@pytest.mark.parametrize("opset", [12, 17])
def test_a_fused_graph_computes_the_same_taken_apart_and_is_quantized_whole(tmp_path, data, out, opset):
    model = forms.fused_gpt(tmp_path / "m", opset)
    apart = onnx_graph.load(onnx.load(model / "model.onnx").SerializeToString(), "it")
    unfuse_weights.take_weights_out(apart, with_attention=True)
    past = np.random.default_rng(0).normal(size=(2, 1, 4, 3, 16)).astype(np.float32)
    padded = {"past_0": past, "attention_mask": np.int32([[0, 0] + [1] * (1 + IDS.size)])}
    for given in ({}, padded):
        assert relative_error(predictions(onnx_graph.ir.to_proto(apart), **given), predictions(model, **given)) < 1e-5
    report = run(model, out, data, **SHORT)
    assert results_of(report).keys() == {"table", "qkv", "out", "mlp", "head"}
    assert report.validation.decode_kl < 1e-3
    assert_drop_in(model, out)


def test_robertas_positions_are_not_its_vocabulary(tmp_path, out):
    model = forms.roberta(tmp_path / "m")
    letters = Tokenizer(models.BPE({chr(code): code for code in range(graphs.VOCABULARY)}, []))
    letters.save(str(model / "tokenizer.json"))
    with pytest.raises(InputError, match="vocabulary of 128"):
        run(model, out, [{"input_ids": [5, 128]}])
    report = run(model, out, [f"{number} is a long text, " * 9 for number in range(20)])
    assert {name: results_of(report)[name].bits for name in ("table", "last")} == {"table": 8, "last": 4}
    assert report.validation.outputs.name == "last_hidden_state"


def test_the_summary_says_when_much_stayed_float(tmp_path, out):
    def said(**settings):
        return "\n".join(summary_lines(run(model, out, **RTN, **settings), "here"))

    model = graphs.products(tmp_path / "m", [np.ones((64, 192)), np.ones((192, 64))])
    assert "stayed in float" not in said()
    assert "50% of the source stayed in float" in (text := said(override="c0:float")) and "--override keeps" in text
