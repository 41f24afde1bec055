"""No small input takes gigabytes, or never ends."""

import gzip
import itertools
import json

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from pipeline import InputError
from pipeline.data import arrow_limits, records, text_records, tokens
from pipeline.planning.simulation import SimulatedWaveTask, simulate
from pipeline.workers.resources import Cost, Worker
from shards.graph import onnx_graph
from tests.support import graphs, other_graphs, speakers
from tests.support.helpers import chosen, run

MI = 2**20


@pytest.fixture
def reader(tmp_path):
    folder = graphs.token_model(tmp_path / "m", lambda b, x: x, graphs.Builder().table(64, speakers.VOCABULARY))
    speakers.byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def test_only_the_start_of_a_huge_text_is_tokenized(reader, monkeypatch):
    lengths, encoding = [], tokens.Tokenization._encoding
    monkeypatch.setattr(
        tokens.Tokenization,
        "_encoding",
        lambda self, text, where: lengths.append(len(text)) or encoding(self, text, where),
    )
    assert len(chosen(reader, ["many words " * MI], samples=4)[0]) == 4
    assert sum(lengths) < MI


def test_a_text_in_pieces_loses_nothing(reader, monkeypatch):
    text = "".join(np.random.default_rng(0).choice(list("abcdefgh "), 1000))
    ((_, *whole),), _ = chosen(reader, [text], samples=1, seq_len=1001)
    monkeypatch.setattr(tokens, "PIECE_CHARACTERS", 64)
    assert [token for row in chosen(reader, [text], samples=100)[0] for token in row[1:]] == whole


@pytest.mark.parametrize("name", ["d.parquet", "d.feather"])
def test_a_file_that_would_grow_without_measure_is_not_decoded(model, tmp_path, monkeypatch, name):
    monkeypatch.setattr(arrow_limits, "HARMLESS_BYTES", MI)
    table = pa.table({"input_ids": pa.ListArray.from_arrays([0, 4 * MI], np.full(4 * MI, 7, np.int8))})
    (pq.write_table if name == "d.parquet" else pa.feather.write_feather)(table, tmp_path / name, compression="zstd")
    with pytest.raises(InputError, match="would be decoded into"):
        chosen(model, tmp_path / name)


def test_a_text_that_is_stored_once_is_counted_each_time(reader, tmp_path):
    text = pa.DictionaryArray.from_arrays(np.zeros(5000, np.int32), ["a" * (MI // 2)])
    turns = pa.StructArray.from_arrays([pa.repeat("user", 5000), text], ["role", "content"])
    table = pa.table({"messages": pa.ListArray.from_arrays([0, 5000], turns)})
    pq.write_table(table, tmp_path / "d.parquet", store_schema=False)
    before = pa.default_memory_pool().max_memory()
    with pytest.raises(InputError, match="row 1, is over"):
        chosen(reader, tmp_path / "d.parquet")
    assert pa.default_memory_pool().max_memory() < before + 64 * MI


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.csv.gz", "text,b\n" + '"a\nb",' * 9000, "a row of over"),
        ("d.json.gz", json.dumps([{}] * 9000), "values"),
        ("d.json.gz", "{}\n{}\n".replace("{}", '{"input_ids": [5, 6]}') + " 1" * 9000, "a line of over"),
        ("d.csv.gz", "text,b\n" + ",\n" * 9000, "empty lines"),
        ("d.jsonl.gz", "[5]\n" * 9000, "under two tokens"),
    ],
    ids=["csv", "json", "json lines", "empty lines", "empty rows"],
)
def test_countless_small_things(model, tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(text_records, "ROW_LIMIT", 8000)
    monkeypatch.setattr(text_records, "MOST_VALUES", 8000)
    for module in (text_records, tokens):
        monkeypatch.setattr(module, "MOST_EMPTY", 8000)
    (tmp_path / name).write_bytes(gzip.compress(content.encode()))
    with pytest.raises(InputError, match=message):
        chosen(model, tmp_path / name)


def test_a_loader_that_cycles_gives_a_model(model, out):
    feeds = itertools.cycle([{"input_ids": row} for row in graphs.token_rows(5, 128)])
    assert run(model, out, feeds).status == "passed"


@pytest.mark.parametrize(
    ("item", "settings"), [({"input_ids": [5]}, {}), ({"input_ids": []}, {}), ({"input_ids": [5, 6]}, {"shuffle": 0})]
)
def test_an_endless_feed_is_refused(model, monkeypatch, item, settings):
    monkeypatch.setattr(records, "MOST_STREAMED", 100)
    with pytest.raises(InputError, match="may never end"):
        chosen(model, itertools.repeat(item), **settings)
    assert chosen(model, [item] * 200 + [{"input_ids": [7, 8]}], **settings)[0]


def test_onnxruntimes_own_kind_of_reader_has_no_length(model, monkeypatch):
    from onnxruntime.quantization import CalibrationDataReader

    class Reader(CalibrationDataReader):
        def get_next(self):
            return {"input_ids": np.array([[5, 6]])}

    monkeypatch.setattr(records, "MOST_STREAMED", 100)
    assert chosen(model, Reader(), samples=2)[0] == [[5, 6]] * 2
    with pytest.raises(InputError, match="may never end"):
        chosen(model, Reader(), shuffle=0)


def test_an_endless_feed_of_tensors_is_refused(tmp_path, out, monkeypatch):
    monkeypatch.setattr(records, "MOST_STREAMED", 1000)
    feeds = itertools.repeat({"pixels": other_graphs.pictures(1)})
    with pytest.raises(InputError, match="may never end"):
        run(other_graphs.picture_classifier(tmp_path / "m"), out, feeds, shuffle=0)


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'a' * 10000000000 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}",
    ],
)
def test_a_greedy_chat_template_is_stopped(reader, template):
    (reader / "chat_template.jinja").write_text(template)
    with pytest.raises(InputError, match="refused by the chat template"):
        chosen(reader, [{"messages": [{"role": "user", "content": "Hello"}]}])


def test_functions_that_double_at_each_level_are_not_inlined():
    header = '<domain: "own", opset_import: ["" : 17, "own" : 1]>'
    functions = [f"{header} f{n} (x) => (y) {{ h = own.f{n + 1}(x) y = own.f{n + 1}(h) }}" for n in range(40)]
    main = '<ir_version: 10, opset_import: ["" : 17, "own" : 1]> g (float x) => (float y) { y = own.f0(x) }'
    with pytest.raises(InputError, match="functions that make over"):
        onnx_graph.load(onnx.parser.parse_model(" ".join([main, *functions])).SerializeToString(), "It")


def test_planning_grows_with_the_fleet_and_not_with_its_square(monkeypatch):
    calls, seconds = itertools.count(), Worker.seconds
    monkeypatch.setattr(Worker, "seconds", lambda self, cost: (next(calls), seconds(self, cost))[1])
    counts = []
    for size in (30, 300):
        before = next(calls)
        simulate([SimulatedWaveTask(Cost(1, 1e9), 8)] * 20, [Worker(str(n), 1, 9, 50 + n % 3) for n in range(size)])
        counts.append(next(calls) - before)
    assert counts[1] < 15 * counts[0]
