"""Fine-tuning data gives the tokens that transformers would, and lists that were saved as text are lists."""

import csv
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from pipeline import InputError
from tests.support import graphs
from tests.support.helpers import chosen

TEMPLATE = (
    "{{ bos_token }}{% if tools is not none %}{% for tool in tools %}{{ tool | tojson(sort_keys=True) }}{% endfor %}"
    "{% endif %}{% for m in messages %}[{{ m.role }}]{% if 'tool_calls' in m %}{% for call in m.tool_calls %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}{% elif m.content is string %}"
    "{{ m.content }}{% else %}{% for part in m.content %}{{ part.text if 'text' in part else '<image>' }}{% endfor %}"
    "{% endif %}{% endfor %}"
)
TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": {"a": {"type": "integer"}}}},
    {"type": "function", "function": {"name": "say", "parameters": {"text": {"type": "string"}}}},
]
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]}
PARTS = [{"type": "text", "text": "What is it?"}, {"type": "image"}]


def turns(**contents):
    return [{"role": role, "content": content} for role, content in contents.items()]


PAIR = turns(user="Why?", assistant="Because.")
# A row as it is saved, and the messages that it stands for.
ROWS = {
    "a call": ({"messages": (chat := [PAIR[0], CALL, *turns(tool="2")]), "tools": TOOLS}, chat),
    "a call with null content": ({"messages": (chat := [PAIR[0], CALL | {"content": None}]), "tools": TOOLS}, chat),
    "parts": ({"messages": (chat := turns(user=PARTS, assistant=PARTS[:1]))}, chat),
    "ShareGPT": (
        {
            "system": "Be brief.",
            "conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}],
        },
        turns(system="Be brief.") + PAIR,
    ),
    "Alpaca": (
        {"Instruction": "Add.", "Input": "1 2 3 4 5 6 7 8", "Output": "[36, 0]"},
        turns(user="Add.\n\n1 2 3 4 5 6 7 8", assistant="[36, 0]"),
    ),
    "Alpaca, with no input": ({"instruction": "Why?", "input": "", "output": "Because."}, PAIR),
    "prompt and completion": ({"prompt": "Why?", "completion": "Because."}, PAIR),
    "a whole conversation as the answer": (
        {"system": "Be brief.", "prompt": "Why?", "chosen": turns(system="Be brief.") + PAIR},
        turns(system="Be brief.") + PAIR,
    ),
    "messages and a response": ({"messages": PAIR[:1], "response": "Because."}, PAIR),
    "a history": ({"instruction": "Why?", "output": "Because.", "history": [["Why?", "Because."]]}, PAIR * 2),
    "an answer in JSON": (
        {"prompt": "Who?", "completion": '[{"role": "CEO"}]'},
        turns(user="Who?", assistant='[{"role": "CEO"}]'),
    ),
    "the same, as messages": ({"prompt": PAIR[:1], "completion": PAIR[1:]}, PAIR),
}


@pytest.fixture
def speaker(model, tmp_path):
    """Each character is a token, between a start and an end token."""
    folder = shutil.copytree(model, tmp_path / "m")
    tokenizer = Tokenizer(models.WordLevel({chr(code): code for code in range(graphs.VOCABULARY)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.FixedLength(1)
    tokenizer.add_special_tokens(["\1", "\2"])
    tokenizer.post_processor = processors.TemplateProcessing("\1 $A \2", special_tokens=[("\1", 1), ("\2", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return with_template(folder, TEMPLATE)


def with_template(folder, template):
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "\1", "chat_template": template}))
    return folder


def saved(path, row):
    if path.suffix == ".jsonl":
        path.write_text(json.dumps(row))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist([row]), path)
    else:
        with path.open("w", newline="") as file:
            cells = (cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values())
            csv.writer(file, delimiter=";").writerows([["A title"], row, cells])
    return path


def text_from(model, data, **settings):
    (row,), _ = chosen(model, data, samples=1, **settings)
    return "".join(map(chr, row))


@pytest.mark.parametrize("name", ["d.jsonl", "d.parquet", "d.csv"])
@pytest.mark.parametrize("kind", ROWS)
def test_the_tokens_are_those_of_transformers(speaker, tmp_path, kind, name):
    from transformers import PreTrainedTokenizerFast

    row, messages = ROWS[kind]
    theirs = PreTrainedTokenizerFast.from_pretrained(speaker).apply_chat_template(messages, tools=row.get("tools"))
    assert chosen(speaker, saved(tmp_path / name, row), samples=1)[0] == [theirs["input_ids"]]


@pytest.mark.parametrize(
    ("content", "words"),
    [("m.content", PARTS), ("'' + m.content", PARTS), ("m.content[0].text", "What is it?")],
    ids=["would print the list", "would fail", "would lose the text"],
)
def test_content_takes_the_form_that_the_template_knows(speaker, content, words):
    with_template(speaker, "{% for m in messages %}{{ " + content + " }}{% endfor %}")
    assert text_from(speaker, [{"messages": turns(user=words)}]) == "\1What is it?"


def test_arguments_as_text_and_a_template_for_tools(speaker):
    for_tools = (
        "{% for key, value in messages[0].tool_calls[0].function.arguments | items %}{{ key }}={{ value }}{% endfor %}"
    )
    with_template(speaker, [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": for_tools}])
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}
    assert text_from(speaker, [{"messages": [call], "tools": TOOLS}]) == "\1a=1"
    assert text_from(speaker, [{"messages": [call]}]) == "\1plain"


def test_a_prompt_needs_no_template_and_never_gets_two(speaker):
    assert text_from(speaker, [{"prompt": "\1[user]Why?", "completion": " So."}]) == "\1[user]Why? So."
    with_template(speaker, None)
    assert text_from(speaker, [{"prompt": "Why?", "completion": "So."}]) == "\1Why?\nSo."


@pytest.mark.parametrize("seed", range(10))
def test_every_row_of_a_long_document_starts_as_it_does(speaker, seed):
    random = np.random.default_rng(seed)
    length, ids = int(random.integers(2, 40)), random.integers(97, 123, random.integers(50, 200)).tolist()
    data = [{"input_ids": [1, *ids, 2]}] if seed % 2 else ["".join(map(chr, ids))]
    rows, _ = chosen(speaker, data, seq_len=length, samples=1000)
    assert {row[0] for row in rows} == {1} and {len(row) for row in rows[:-1]} == {length}
    assert [token for row in rows for token in row[1:]] == [*ids, 2]


IDS = list(range(5, 25))


@pytest.mark.parametrize("name", ["d.jsonl", "d.parquet", "d.csv"])
@pytest.mark.parametrize("column", ["input_ids", "tokens", "x"])
@pytest.mark.parametrize(
    "cell",
    [
        str(IDS),
        str(np.array(IDS)),
        " ".join(map(str, IDS)),
        ",".join(map(str, IDS)),
        str(list(np.array(IDS))),
        f"tensor({IDS})",
    ],
)
def test_ids_that_were_saved_as_text_are_ids(speaker, tmp_path, name, column, cell):
    assert chosen(speaker, saved(tmp_path / name, {column: cell}), column=column, samples=1)[0] == [IDS]


def test_a_column_of_texts_stays_text(speaker):
    texts = ["[Alice] hi", "[12, 13]", "1 2 3 4 5 6 7 8 9"]
    rows, _ = chosen(speaker, [{"conversation": text, "tools": "hammer, saw"} for text in texts], samples=3)
    assert ["".join(map(chr, row[1:-1])) for row in rows] == texts


def test_text_that_looks_like_ids_and_lists_that_were_cut_short(speaker, tmp_path):
    assert text_from(speaker, saved(tmp_path / "d.csv", {"text": "[5, 6, 7]"})) == "\1[5, 6, 7]\2"
    assert text_from(speaker, saved(tmp_path / "d.csv", {"body": "10 20"}), column="body") == "\00110 20\2"
    assert text_from(speaker, saved(tmp_path / "d.csv", {"messages": str(PAIR)})) == "\1[user]Why?[assistant]Because."
    with pytest.raises(InputError, match="shortened"):
        chosen(speaker, saved(tmp_path / "d.csv", {"x": str(np.arange(2000))}), column="x")
