"""usage: lm_eval_mmlu.py CHECKPOINT QUESTIONS SHOTS. Prints lm-evaluation-harness's prompts and scores as JSON.

The task is the harness's own `mmlu` template, pointed at a folder in MMLU's original layout.
"""

import csv
import json
import os
import sys
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import lm_eval
import yaml

TASKS = Path(lm_eval.__file__).parent / "tasks" / "mmlu" / "default"


def split(path: Path) -> Any:
    with path.open(encoding="utf-8", newline="") as file:
        rows = [{"question": row[0], "choices": row[1:5], "answer": "ABCD".index(row[5])} for row in csv.reader(file)]
    return datasets.Dataset.from_list(rows)


def task(folder: Path, subject: str) -> dict[str, Any]:
    splits = datasets.DatasetDict({name: split(folder / name / f"{subject}_{name}.csv") for name in ("dev", "test")})
    description = yaml.safe_load((TASKS / "mmlu_astronomy.yaml").read_text())["description"]
    return yaml.safe_load((TASKS / "_default_template_yaml").read_text()) | {
        "task": subject,
        "description": description.replace("astronomy", subject.replace("_", " ")),
        "custom_dataset": lambda **_: splits,
    }


def main(checkpoint: str, questions: str, shots: str) -> None:
    subjects = sorted(path.name.removesuffix("_test.csv") for path in Path(questions, "test").glob("*_test.csv"))
    results = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": checkpoint, "dtype": "float32"},
        tasks=[task(Path(questions), subject) for subject in subjects],
        num_fewshot=int(shots),
        device="cpu",
    )
    rows = [
        {
            "prompt": sample["arguments"][0][0],
            "scores": [float(score) for score, _ in sample["filtered_resps"]],
            "correct": sample["acc"],
        }
        for subject in subjects
        for sample in sorted(results["samples"][subject], key=lambda sample: sample["doc_id"])
    ]
    print(json.dumps({"version": lm_eval.__version__, "questions": rows}))


if __name__ == "__main__":
    main(*sys.argv[1:])
