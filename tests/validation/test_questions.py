import csv
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import InputError
from pipeline.evaluation.questions import read_questions
from tests.support.helpers import ROOT

ROWS = [
    ['Which is "true";\nonly one, of course?', "None", "N/A", "it's 1,5", "0.50", "C"],
    ["What ends a quiz?", "Question", "Answer", "A", "é", "B"],
]
EXPECTED = [(row[0], tuple(row[1:5]), "ABCD".index(row[5])) for row in ROWS]
HUB_ROWS = [
    {"question": text, "subject": "world_religions", "choices": list(choices), "answer": answer}
    for text, choices, answer in EXPECTED
]


def table(rows, **dialect):
    content = io.StringIO()
    csv.writer(content, **dialect).writerows(rows)
    return content.getvalue()


def hub_table(spelt):
    return table([list(HUB_ROWS[0]), *((row | {"choices": spelt(row["choices"])}).values() for row in HUB_ROWS)])


def plain(subjects):
    return {name: [(q.text, q.choices, q.answer) for q in questions] for name, questions in subjects.items()}


FILES = {
    "world_religions_test.csv": table(ROWS),
    "World Religions.csv": "\ufeffA title;;\n\n" + table([[*row, ""] for row in ROWS] + [[""] * 7], delimiter=";"),
    "world_religions.tsv": table(([*row[:5], f" {row[5].lower()}"] for row in ROWS), delimiter="\t"),
    "world_religions_dev.csv.gz": table(ROWS),
    "letters.csv": table(
        [["", "Question", *"ABCD", "Answer", "Subject"], *([0, *row, "World religions"] for row in ROWS)]
    ),
    "json.csv": hub_table(json.dumps),
    "pandas.csv": hub_table(repr),
    "numpy.csv": hub_table(lambda choices: str(np.array(choices, object))),
    "rows.jsonl": "\n".join(map(json.dumps, HUB_ROWS)),
    "rows.json": json.dumps({"data": HUB_ROWS}, indent=1),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it(tmp_path, name):
    (tmp_path / name).write_bytes((gzip.compress if name.endswith(".gz") else bytes)(FILES[name].encode()))
    asked, examples = read_questions(str(tmp_path / name))
    assert (plain(asked), examples) == ({"world_religions": EXPECTED}, {})


def test_the_original_layout_by_folder_and_by_glob():
    asked, examples = read_questions(str(ROOT / "examples/questions"))
    assert {name: (len(asked[name]), len(examples[name])) for name in asked} == dict.fromkeys(
        ["astronomy", "elementary_mathematics", "world_geography"], (8, 5)
    )
    assert list(map(list, read_questions(str(ROOT / "examples/questions/*/astronomy_*.csv")))) == [["astronomy"]] * 2


def test_the_hubs_layout_counts_each_question_once(tmp_path):
    for folder in ("all", "world_religions"):
        (tmp_path / folder).mkdir()
        for split, rows in {
            "test": HUB_ROWS,
            "dev": HUB_ROWS[:1],
            "validation": HUB_ROWS,
            "auxiliary_train": [],
        }.items():
            pq.write_table(pa.Table.from_pylist(rows), tmp_path / folder / f"{split}-00000-of-00001.parquet")
    (tmp_path / "dataset_infos.json").write_text("{}")
    for url in (tmp_path, tmp_path / "world_religions"):
        asked, examples = map(plain, read_questions(str(url)))
        assert (asked, examples) == ({"world_religions": EXPECTED}, {"world_religions": EXPECTED[:1]})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("q,a,b,c,d,A\nOne, or two?,a,b,c,d,B", "line 2, has 7 fields.*quotes"),
        ("q,a,b,c,d,1", "the last of them '1'.*a letter from A to D"),
        ("question,A,B,C,D,answer\nq,a,b,c,d,4", "line 2, has the answer '4'.*from 0 to 3"),
        ("question,A,B,C,D,answer\nq,a,,c,d,A", "no choice B"),
        ("question,options,answer\nq,a,A", r"needs the columns.*but has \['question', 'options'"),
        ("question,choices,answer\nq,a or b,A", "as a list such as"),
        ("question,choices,answer\n", "holds no questions"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_place(tmp_path, content, message):
    (tmp_path / "q.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_questions(str(tmp_path / "q.csv"))
