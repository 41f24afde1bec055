"""Each family, from a tiny checkpoint to a folder that onnxruntime-genai runs as transformers does."""

import json

import numpy as np
import onnx
import pytest

from pipeline import InputError, Job
from pipeline.preview import preview
from tests.support import families, graphs
from tests.support.checkpoints import reference_logits
from tests.support.families import FAMILIES, tiny
from tests.support.helpers import ROOT, RTN, logits, nodes, relative_error, run, session

ROWS = [{"input_ids": row} for row in np.array(graphs.token_rows(8, 64)) % 256]
IDS, PROMPT = np.random.default_rng(0).integers(3, 256, 24).tolist(), 16  # past every sliding window


def generated_logits(folder):
    """Of the prompt in one pass, and of the other tokens in cached steps."""
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=64, do_sample=False)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(IDS[:PROMPT])
    results, ids = [generator.get_output("logits")[0].copy()], IDS[:PROMPT]
    while len(ids) < len(IDS):
        forced = np.full((1, 1, results[0].shape[1]), -1e4, np.float32)
        forced[..., IDS[len(ids)]] = 0
        generator.set_logits(forced)
        generator.generate_next_token()
        ids = list(generator.get_sequence(0))
        results.append(generator.get_logits()[0].copy())
    assert ids == IDS
    return results[0], np.concatenate(results[1:])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_runs_in_onnxruntime_genai_as_in_transformers(family, tmp_path, out):
    expected = reference_logits(tiny(family, tmp_path / "m"), IDS)
    report = run(tmp_path / "m", out, ROWS, bits=8, samples=8, validate=False)
    for actual, wanted in zip(generated_logits(out), np.split(expected, [PROMPT]), strict=True):
        # A random router is near a tie for some token, which any rounding may then send to another expert.
        kept = np.linalg.norm(actual - wanted, axis=1).argsort()[: len(actual) - families.has_experts(family)]
        assert relative_error(actual[kept], wanted[kept]) < 0.05
    built_by = onnx.load(out / "model.onnx", load_external_data=False).producer_name
    assert built_by == ("mobius" if family in families.BY_MOBIUS else "onnxruntime-genai")
    counted = [counts for shard in report.shards for counts in shard.expert_tokens.values()]
    assert bool(counted) == bool(nodes(out, "QMoE")) == families.has_experts(family)
    assert all(sum(counts) == 2 * max(report.shards[1].tokens.values()) for counts in counted)


def test_the_docs_list_the_families_that_are_tested():
    assert families.table() in (ROOT / "docs/models.md").read_text()


@pytest.mark.parametrize("family", ["Gemma 3", "Qwen3-VL"])
def test_a_picture_reaches_the_decoder_as_in_transformers(family, tmp_path, out):
    import torch

    model = tiny(family, tmp_path / "m")
    run(tmp_path / "m", out, **RTN)
    parts = json.loads((out / "genai_config.json").read_text())["model"]
    vision, embedding = (session(out / parts[part]["filename"]) for part in ("vision", "embedding"))
    assert (out / parts["vision"]["config_filename"]).exists()
    random = np.random.default_rng(0)
    if family == "Gemma 3":
        picture = {"pixel_values": random.standard_normal((1, 3, 16, 16), np.float32)}
    else:
        picture = {
            "pixel_values": random.standard_normal((16, 96), np.float32),
            "image_grid_thw": np.array([[1, 4, 4]]),
        }
    features = vision.run(None, picture)[0].reshape(4, -1)
    with torch.no_grad():
        (expected,) = model.model.get_image_features(*map(torch.tensor, picture.values())).pooler_output
        words = model.get_input_embeddings()(torch.tensor([5, 6])).numpy()
    assert relative_error(features, expected.numpy()) < 1e-3
    ids = np.array([[5, 300, 300, 300, 300, 6]])
    (embedded,) = embedding.run(None, {"input_ids": ids, "image_features": features})[0]
    assert relative_error(embedded, np.concatenate([words[:1], features, words[1:]])) < 1e-3


@pytest.mark.parametrize("family", ["Llama", "Qwen3-MoE", "Gemma 3"])
def test_the_web_layout_works_from_a_checkpoint(family, tmp_path, out):
    expected = reference_logits(tiny(family, tmp_path / "m"), IDS)
    run(tmp_path / "m", out, layout="transformers.js", bits=8, **RTN)
    (graph,) = (out / "onnx").glob("*.onnx")
    assert relative_error(logits(graph, IDS), expected) < 0.05


@pytest.mark.parametrize("target", ["cuda", "dml", "tensorrt", "webgpu"])
@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_the_graph_is_built_for_its_target(family, target, tmp_path, out):
    tiny(family, tmp_path / "m")
    run(tmp_path / "m", out, ROWS, target=target, samples=8, validate=False)
    graph = onnx.load(out / "model.onnx", load_external_data=False).graph
    cache = next(value for value in graph.input if value.name.endswith(".key"))
    wanted = onnx.TensorProto.FLOAT if target == "webgpu" else onnx.TensorProto.FLOAT16
    assert cache.type.tensor_type.elem_type == wanted
    if target == "dml":  # its attention takes no packed QKV
        assert all(node.input[1] for node in nodes(out, "GroupQueryAttention"))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("LFM2", {"intermediate_size": 320}),  # a layer as wide as the vocabulary
        ("gpt-oss", {"eos_token_id": None}),
        ("Qwen3.5 text", {"head_dim": 256, "rope_parameters": None}),
    ],
)
def test_settings_that_the_builder_would_trip_on(family, changes, tmp_path, out):
    expected = reference_logits(tiny(family, tmp_path / "m", **changes), IDS)
    run(tmp_path / "m", out, bits=8, **RTN)
    assert relative_error(generated_logits(out)[0], expected[:PROMPT]) < 0.05
    assert onnx.load(out / "model.onnx", load_external_data=False).producer_name == "onnxruntime-genai"


def test_a_family_that_the_builder_gets_wrong_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "Helium", ("helium", {}))
    tiny("Helium", tmp_path)
    with pytest.raises(InputError, match=r"logits are \d+% away from those of transformers.*Export it to ONNX"):
        preview(Job(tmp_path, "unused"))
