"""Nothing private is published, wherever it is nested, and nothing that a loader needs is lost in the attempt."""

import json
import random
import zipfile

import numpy as np
import onnx
import pytest
import yaml

from pipeline import InputError, Job, package
from pipeline.publishing.scrubbing import Scrubber
from pipeline.redaction import redacted
from tests.support import graphs
from tests.support.helpers import RTN, run, write_files

PRIVATE = [
    "s3://LEAK/train.parquet", "/home/LEAK/x.json", "/Users/LEAK/My Models/llama", "C:/Users/LEAK/ckpt", "~/LEAK",
    "D:\\LEAK\\run", "\\\\LEAK\\share\\run", "../LEAK/run", "https://LEAK.s3.amazonaws.com/m", "file:///LEAK/m",
    "https://files.example/m?se=1&sig=LEAK", "https://me:LEAK@git.example/m", "https://LEAK@git.example/m",
    "python train.py --out=/mnt/LEAK/run --fast", '{"inner": ["gs://LEAK/a"]}', "hf_" + "LEAK" * 9,
]  # fmt: skip
NEEDED = {
    "id2label": {"0": "/people/person/nationality", "1": "/m/09x0r", "2": "/home/kitchen"},
    "label2id": {"/m/09x0r": 1, "password": 2, "C:\\file": 3},
    "classes": ["/r/python", "~/tilde"],
    "chat_template": "{{ 'Read /etc/hosts or ./run.sh' }}",
    "added_tokens_decoder": {"5": {"content": "/home/"}},
    "eos_token": "</s>",
    "modules": [{"path": "./1_Pooling"}, {"path": ""}, {"path": "2_Normalize"}],
    "outputs": {"logits": "/lm_head/MatMul_output_0"},
    "homepage": "https://example.org/model?tab=readme",
    "replacements": {"PASSWORD": "[PASSWORD]"},
    "default_prompt": "List s3://bucket/key",
    "ratio": "a/b",
    "separator": "/",
    "relative_attention_num_buckets": 32,
}
SCRUBBER = Scrubber({"1_Pooling", "/lm_head/MatMul_output_0"})


def nested(value, draw):
    for _ in range(draw.randrange(4)):
        value = draw.choice(
            [[1, value], {"entry": value}, {"train_labels": value} if isinstance(value, str) else [value]]
        )
    return value


@pytest.mark.parametrize("private", PRIVATE)
@pytest.mark.parametrize(("name", "dump"), [("classifier_config.json", json.dumps), ("predict.yml", yaml.safe_dump)])
def test_a_location_goes_from_any_depth_and_the_rest_stays(private, name, dump):
    draw = random.Random(private)
    for notes in [*(nested(private, draw) for _ in range(10)), {private: 0.5}, {"classifier": {"a": private}}]:
        kept = SCRUBBER.scrubbed(name, dump(NEEDED | {"notes": notes}).encode())
        assert b"LEAK" not in kept
        assert NEEDED.items() <= yaml.safe_load(kept).items()


def test_a_secret_goes_even_from_a_models_own_words():
    config = {
        "hub_token": "LEAK",
        "db_password": "LEAK",
        "token": "LEAK0" * 4,
        "Authorization": "LEAK",
        "password": 1234,
        "chat_template": "Ask https://me:LEAK@a.example/ {{ x }}",
    }
    kept = json.loads(SCRUBBER.scrubbed("tokenizer_config.json", json.dumps(config).encode()))
    assert kept == {"chat_template": "Ask [removed] {{ x }}"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", json.dumps(NEEDED | {"loss": float("nan")}, indent=7).encode()),
        ("vocab.json", b'{"/usr/bin/": 0, "s3://": 1}'),
        ("merges.txt", b"/usr/ bin/\n../ ../\n"),
        ("encoder.json", json.dumps({f"../{number}": number for number in range(100)}).encode()),
        ("bpe.codes", b"../../ ../../\n"),
        ("labels.txt", b"/m/09x0r\n"),
        ("LICENSE", b"See /usr/share/common-licenses/GPL"),
        ("voices.bin", b"\xff/home/a/b"),
        ("tokenizer.model", b"not a protobuf"),
    ],
)
def test_a_file_with_nothing_private_keeps_its_bytes(name, content):
    assert SCRUBBER.scrubbed(name, content) == content


@pytest.mark.parametrize(
    ("name", "text"),
    [("settings.toml", 'rate = 16\npassword = "LEAK"'), ("a.yaml", "rate: &r 16\nb: *r\nsecret_access_key: LEAK")],
)
def test_a_secret_goes_from_any_text(name, text):
    kept = SCRUBBER.scrubbed(name, text.encode())
    assert b"LEAK" not in kept and b"16" in kept


def test_a_sentencepiece_model_loses_only_its_training_files():
    def field(number, content):
        return bytes([8 * number + 2, len(content)]) + content

    piece, size, normalizer = field(1, field(1, b"/usr/bin/")), b"\x20\x10", field(3, field(1, b"nfkc"))
    trainer = field(1, b"/home/LEAK/corpus.txt") + field(2, b"/home/LEAK/spm") + size
    kept = SCRUBBER.scrubbed("spiece.model", piece + field(2, trainer) + normalizer)
    assert kept == piece + field(2, size) + normalizer


def test_a_package_of_a_graph_and_its_notes(tmp_path, out):
    source = graphs.products(tmp_path / "m", [np.ones((64, 64))])
    model = onnx.load(source / "model.onnx", load_external_data=False)
    needed = {"names": "{0: '/m/09x0r'}", "sample_rate": "16000"}
    notes = {f"note {number}": private for number, private in enumerate(PRIVATE)}
    onnx.helper.set_model_props(model, needed | notes | {"args": '{"stride": 32, "data": "/home/LEAK/a.yaml"}'})
    model.graph.node[-1].doc_string = model.producer_name = PRIVATE[3]
    onnx.save(model, source / "model.onnx")
    run(write_files(source, {"sub/settings.json": json.dumps(PRIVATE), "NOTES.txt": "\n".join(PRIVATE)}), out, **RTN)
    package([out], tmp_path / "p.zip", allow_unvalidated=True)
    archive = zipfile.ZipFile(tmp_path / "p.zip")
    assert [name for name in archive.namelist() if b"LEAK" in archive.read(name)] == []
    kept = {note.key: note.value for note in onnx.load_from_string(archive.read("out/model.onnx")).metadata_props}
    assert needed.items() <= kept.items() and json.loads(kept["args"]) == {"stride": 32}


def test_a_query_goes_whole_from_a_message():
    message = "url='https://a.example/d.jsonl?name=UTF-8''a(1).jsonl&Signature=LEAK') failed"
    assert redacted(message) == "url='https://a.example/d.jsonl') failed"


def test_a_refused_setting_shows_no_secret():
    with pytest.raises(InputError) as caught:
        Job("model", "out", bits=f"https://me:{'LEAK' * 20}@files.example/a")
    assert "LEAK" not in str(caught.value)
