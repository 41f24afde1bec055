import gzip
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from pipeline import InputError, Job, records
from pipeline.plan import Planner
from pipeline.samples import choose_samples
from pipeline.source import find_graph, open_source
from tests import graphs
from tests.helpers import digests, run, write_rows

ROWS = [row[: 5 + 3 * index] for index, row in enumerate(graphs.token_rows(12, 64))]
LINES = [json.dumps({"input_ids": row}) for row in ROWS]


def chosen(model, data, **settings):
    job = Job(model, "unused", data, **{"validate": False} | settings)
    source = open_source(*find_graph(job.model))
    planner = Planner(job, source)
    samples = choose_samples(job, source, planner.decoder, planner.vocabulary)
    return [row.tolist() for row in samples.calibration], [row.tolist() for row in samples.gate]


@pytest.fixture
def model_with_tokenizer(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "m")
    tokenizer = Tokenizer(models.WordLevel({f"wörd{index}": index for index in range(graphs.VOCABULARY)}, "wörd1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_padding(length=100)
    tokenizer.enable_truncation(8)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def arrow(opener):
    def write(path):
        table = pa.table({"other": range(len(ROWS)), "input_ids": pa.array(ROWS, pa.list_(pa.int32()))})
        with opener(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=5)

    return write


FILES = {
    "rows.parquet": lambda path: write_rows(path, ROWS),
    "NULLS.PARQUET": lambda path: write_rows(path, [None, [], *ROWS], "Input_IDs"),
    "file.arrow": arrow(pa.ipc.new_file),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "rows.jsonl": lambda path: path.write_text("\n".join(LINES)),
    "windows.jsonl": lambda path: path.write_bytes("\r\n\r\n".join(["", *LINES, ""]).encode("utf-8-sig")),
    "rows.jsonl.gz": lambda path: path.write_bytes(gzip.compress("\n".join(LINES).encode())),
    "mixed.jsonl": lambda path: path.write_text(
        "\n".join(json.dumps({"id": index or "first", "input_ids": row}) for index, row in enumerate(ROWS))
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_rows(model, tmp_path, name):
    FILES[name](tmp_path / name)
    assert chosen(model, tmp_path / name)[0] == ROWS


@pytest.mark.parametrize("pattern", ["", "*/part-*.parquet", "**/*.parquet"])
def test_a_folder_or_glob_is_read_in_order(model, tmp_path, pattern):
    (tmp_path / "train").mkdir()
    write_rows(tmp_path / "train/part-1.parquet", ROWS[7:])
    write_rows(tmp_path / "train/part-0.parquet", ROWS[:7])
    for litter in ("_SUCCESS", "dataset_info.json", "train/._part-0.parquet"):
        (tmp_path / litter).write_text("{}")
    assert chosen(model, tmp_path / pattern)[0] == ROWS


def test_text_is_tokenized_whole_and_unpadded(model_with_tokenizer, tmp_path):
    texts = [" ".join(f"wörd{index}" for index in row) for row in ROWS]
    assert chosen(model_with_tokenizer, write_rows(tmp_path / "d.parquet", ["", " ", None, *texts], "text"))[0] == ROWS


@pytest.mark.parametrize("padding", ["right", "left", "masked"])
def test_padding_never_counts(model, tmp_path, padding):
    filler = [[99 if padding == "masked" else 0] * (64 - len(row)) for row in ROWS]
    rows = [pad + row if padding == "left" else row + pad for row, pad in zip(ROWS, filler, strict=True)]
    masks = {"attention_mask": [[1] * len(row) + [0] * (64 - len(row)) for row in ROWS]} if padding == "masked" else {}
    report = run(model, tmp_path / "a", write_rows(tmp_path / "a.parquet", rows, **masks), validate=False)
    run(model, tmp_path / "b", write_rows(tmp_path / "b.parquet", ROWS), validate=False)
    assert digests(tmp_path / "a") == digests(tmp_path / "b")
    assert report.calibration.tokens == sum(map(len, ROWS))


def test_long_rows_are_cut_into_several(model, tmp_path):
    (row,) = graphs.token_rows(1, 25)
    assert chosen(model, write_rows(tmp_path / "d.parquet", [row]), seq_len=10)[0] == [row[:10], row[10:20], row[20:]]


def test_the_gate_takes_the_rows_after_calibration(model, data):
    rows = graphs.token_rows(96, 128)
    assert chosen(model, data, samples=8, validate=True) == (rows[:8], rows[8:40])


def test_the_gate_skips_rows_that_calibration_saw(model, data):
    assert chosen(model, data, samples=8, validation=data, validate=True)[1] == graphs.token_rows(96, 128)[8:40]


def test_without_samples_calibration_leaves_the_gate_its_share(model, tmp_path):
    rows = graphs.token_rows(40, 128)
    calibration, gate = chosen(model, write_rows(tmp_path / "d.parquet", rows), validate=True)
    assert (calibration, sorted(gate)) == (rows[:8], sorted(rows[8:]))


def test_shuffling_is_seeded_and_draws_from_all_rows(model, data):
    first, again, other = (chosen(model, data, samples=8, shuffle=seed)[0] for seed in (0, 0, 1))
    assert first == again != other
    assert max(map(graphs.token_rows(96, 128).index, first)) > 48


def test_rows_past_those_needed_are_not_read(model, tmp_path):
    pq.write_table(pa.table({"input_ids": [*ROWS, [10**6] * 2]}), tmp_path / "d.parquet", row_group_size=4)
    assert chosen(model, tmp_path / "d.parquet", samples=12)[0] == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no usable rows"),
        ('{"input_ids": [5]}', "no usable rows"),
        ('{"input_ids": [5, 128]}', "token id 128, outside the model's vocabulary of 128"),
        ('{"input_ids": [5, -100]}', "token id -100"),
        ('{"input_ids": [5, null]}', "has gaps"),
        ('{"input_ids": "5 6"}', "cannot be read as JSON Lines"),
        ('{"input_ids": [5, 6], "attention_mask": [1]}', "mask of 1"),
        ('{"prompt": "a"}', r"no input_ids or text column, only \['prompt'\]"),
        ('{"text": "a", "Text": "b"}', "differ only in spelling"),
        ('{"text": "a"}', "there is no .*tokenizer.json"),
        ('[{"text": "a"}]', "one object a line"),
        ('{"input_ids": [5, 6]}\n{"input_', "cannot be read"),
        ("[" * 5000, "cannot be read"),
        ('{"text": "' + "a" * 10_000, "a line of over"),
    ],
    ids=lambda value: value[:30],
)
def test_unusable_data_is_named(model, tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(records, "ROW_LIMIT", 8000)
    (tmp_path / "d.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        chosen(model, tmp_path / "d.jsonl")


def test_too_few_tokens_for_the_gate_says_how_many_are_needed(model, data):
    with pytest.raises(InputError, match=r"needs 4,096 tokens .* only 768 are left. Add 3,328"):
        chosen(model, data, samples=90, validate=True)
