import bz2
import csv
import gzip
import io
import json
import lzma
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from pipeline import InputError
from pipeline.data import text_records
from pipeline.data.batches import in_batches
from tests.support import graphs
from tests.support.helpers import chosen, decoded, digests, relative_error, run, write_rows

ROWS = [row[: 5 + 3 * index] for index, row in enumerate(graphs.token_rows(12, 64))]
LINES = [json.dumps({"input_ids": row}) for row in ROWS]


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
    "rows.jsonl.bz2": lambda path: path.write_bytes(bz2.compress("\n".join(LINES).encode())),
    "rows.json.xz": lambda path: path.write_bytes(lzma.compress("\n".join(LINES).encode())),
    "rows.jsonl.zst": lambda path: path.write_bytes(pa.compress("\n".join(LINES).encode(), "zstd", asbytes=True)),
    "list.json": lambda path: path.write_text(json.dumps([{"input_ids": [row]} for row in ROWS], indent=1)),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "data": ROWS})),
    "ids.csv": lambda path: path.write_text("\n".join(["input_ids", *map(str, ROWS)])),
    "late mask.jsonl": lambda path: path.write_text(
        "\n".join([LINES[0], *(json.dumps({"input_ids": [*row, 9], "attention_mask": [*row, 0]}) for row in ROWS[1:])])
    ),
    "words.parquet": lambda path: write_rows(
        path, [[*row, 9] for row in ROWS], "Input Ids", **{"Attention-Mask": [[*row, 0] for row in ROWS]}
    ),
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
    assert (calibration, sorted(gate)) == (rows[:30], sorted(rows[30:]))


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
        ('{"input_ids": [5, null]}', "not of whole numbers"),
        ('{"input_ids": 5}', "line 1, holds"),
        ('{"input_ids": [5, 6], "attention_mask": [1]}', "mask of 1"),
        ('{"prompt": "a"}', r"no input_ids or text or messages column, only \['prompt'\]"),
        ('{"text": "a", "Text": "b"}', "differ only in spelling"),
        ('{"text": "a"}', "there is no .*tokenizer.json"),
        ('{"input_ids": [5, 6]}\n\n{"ids": [5, 6]}', "line 3, has no input_ids"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no chat template"),
        ('{"input_ids": [5, 6]}\n{"input_', "line 2, is not valid JSON"),
        ('{"text": "' + "a" * 10_000, "a line of over"),
    ],
    ids=lambda value: value[:30],
)
def test_unusable_data_is_named(model, tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(text_records, "ROW_LIMIT", 8000)
    (tmp_path / "d.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        chosen(model, tmp_path / "d.jsonl")


def test_json_nested_past_the_parsers_limit_is_named(model, tmp_path):
    (tmp_path / "d.jsonl").write_text("[" * 10**6)
    with pytest.raises(InputError, match="nested too deeply"):
        chosen(model, tmp_path / "d.jsonl")


def test_blank_lines_count_in_the_place_of_a_fault(model, tmp_path):
    (tmp_path / "d.json").write_text("\n\n".join(["", *LINES[:2], '{"input_']))
    with pytest.raises(InputError, match="line 7, is not valid JSON"):
        chosen(model, tmp_path / "d.json")


def test_a_batch_whose_columns_differ_in_rows_is_refused(model):
    batch = {"input_ids": np.full((4, 8), 5), "attention_mask": np.ones((1, 8))}
    with pytest.raises(InputError, match="item 1 is a batch of 4 rows, and its 'attention_mask' has 1"):
        chosen(model, [batch])


def test_too_few_tokens_for_the_gate_says_how_many_are_needed(model, data):
    with pytest.raises(InputError, match=r"needs 4,096 tokens .* only 768 are left. Add 3,328"):
        chosen(model, data, samples=90, validate=True)


TEXTS = [" ".join(f"wörd{index}" for index in row) for row in ROWS]


@pytest.mark.parametrize("title", ["", "Exported text, January\r\n\r\n"])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_table_as_people_save_it(model_with_tokenizer, tmp_path, separator, title):
    content = io.StringIO()
    rows = [[f'a;"b",\n{index}', text] for index, text in enumerate(TEXTS)]
    csv.writer(content, delimiter=separator).writerows([["id", " Text"], [], *rows, ["", ""]])
    (tmp_path / "d.csv").write_bytes((title + content.getvalue()).encode("utf-8-sig"))
    assert chosen(model_with_tokenizer, tmp_path / "d.csv")[0] == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"id,text\n1,a, b", "line 2, has 3 fields"), (b"text\ncaf\xe9", "not UTF-8"), (b'text\n"a', "cannot be read")],
)
def test_an_ambiguous_table_is_named(model_with_tokenizer, tmp_path, content, message):
    (tmp_path / "d.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        chosen(model_with_tokenizer, tmp_path / "d.csv")


def test_plain_text_and_a_named_column(model_with_tokenizer, tmp_path):
    (tmp_path / "d.txt").write_bytes("\r\n\r\n".join(TEXTS).encode("utf-8-sig"))
    table = write_rows(tmp_path / "d.parquet", TEXTS, "Body", text=["wörd3 wörd4"] * len(TEXTS))
    assert (
        chosen(model_with_tokenizer, tmp_path / "d.txt")[0]
        == chosen(model_with_tokenizer, table, column="body")[0]
        == ROWS
    )


def test_a_datasets_folder_starts_with_its_training_split(model, tmp_path):
    for name in ("test/data-0.arrow", "train/cache-0.arrow", "train/data-0.arrow"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        table = pa.table({"input_ids": ROWS if name == "train/data-0.arrow" else [[3, 3]]})
        with pa.ipc.new_stream(tmp_path / name, table.schema) as writer:
            writer.write_table(table)
    for name in ("dataset_dict.json", "train/state.json", "README.txt"):
        (tmp_path / name).write_text("{}")
    assert chosen(model, tmp_path)[0] == [*ROWS, [3, 3]]


def conversation(folder, template):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(single="wörd1 $A", special_tokens=[("wörd1", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "wörd1", "chat_template": template}))
    messages = [{"role": "wörd7", "content": "wörd8"}, {"role": "wörd9", "content": "wörd10"}]
    return chosen(folder, write_rows(folder / "d.parquet", [messages], "messages"))[0]


@pytest.mark.parametrize("opening", ["", "{{ bos_token }} "])
def test_messages_go_through_the_template_with_one_start_token(model_with_tokenizer, opening):
    turns = "{% for m in messages %}{{ m.role }} {% generation %}{{ m.content }} wörd2 {% endgeneration %}{% endfor %}"
    assert conversation(model_with_tokenizer, opening + turns) == [[1, 7, 8, 2, 9, 10, 2]]


def test_a_template_file_is_read_as_utf8_or_refused(model_with_tokenizer):
    path, template = model_with_tokenizer / "chat_template.jinja", "wörd5 {{ messages[0].content }}"
    path.write_text(template, "utf-8-sig")
    assert conversation(model_with_tokenizer, "unused") == [[1, 5, 8]]
    path.write_text(template, "cp1252")
    with pytest.raises(InputError, match=r"chat_template\.jinja is not UTF-8"):
        conversation(model_with_tokenizer, "unused")


def test_a_template_cannot_reach_python(model_with_tokenizer):
    with pytest.raises(InputError, match="unsafe"):
        conversation(model_with_tokenizer, "{{ raise_exception.__globals__.keys() }}")


def test_every_row_counts_in_any_order_and_however_rows_are_stacked(model, tmp_path, monkeypatch):
    rows = [*graphs.token_rows(1, 40), *graphs.token_rows(3, 5, seed=2)]
    for name, ordered in {"a": rows, "b": rows[::-1], "fewer": rows[:3]}.items():
        report = run(model, tmp_path / name, write_rows(tmp_path / f"{name}.parquet", ordered), validate=False)
        assert report.calibration.tokens == sum(map(len, ordered))
    assert digests(tmp_path / "a") == digests(tmp_path / "b") != digests(tmp_path / "fewer")
    monkeypatch.setattr(
        "pipeline.schedules.job_store.in_batches",
        lambda rows, stacked=False, only=None: in_batches(rows, False, only),
    )
    run(model, tmp_path / "apart", tmp_path / "a.parquet", validate=False)
    for together, apart in zip(decoded(tmp_path / "a"), decoded(tmp_path / "apart"), strict=True):
        assert relative_error(together, apart) < 0.02


def test_a_column_for_each_graph_input(tmp_path, out):
    def with_more_inputs(b, x):
        kinds = b.op("Gather", b.matrix(2, 64) * 8, b.input("token_type_ids", ["batch", "length"], np.int64))
        return b.linear(b.op("Mul", b.op("Add", x, kinds), b.input("gain", ["batch", "length", 1])), 64, 64, "w")

    model, rows = graphs.token_model(tmp_path / "m", with_more_inputs), graphs.token_rows(40, 128)
    with pytest.raises(InputError, match="needs a column 'gain'"):
        run(model, out, write_rows(tmp_path / "d.parquet", rows))
    reports = []
    for kind, gain in [(0, 1.0), (1, 1.0), (0, 0.0)]:
        columns = {"token_type_ids": [[kind] * 128] * 40, "gain": [[[gain]] * 128] * 40}
        reports.append(run(model, out, write_rows(tmp_path / "d.parquet", rows, **columns), samples=8))
    assert reports[0].validation.float_perplexity != reports[1].validation.float_perplexity
    assert reports[2].validation.float_perplexity == pytest.approx(graphs.VOCABULARY)
    assert reports[2].shards[1].rounded == {"w": "its input was always zero"}
