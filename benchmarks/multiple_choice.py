"""Multiple-choice scoring beside lm-evaluation-harness's: the prompts, each choice's log-likelihood, the accuracy."""

import argparse
import json
import subprocess
from pathlib import Path

import numpy as np

from algorithms.compute.device import Device
from benchmarks.standard import PEERS, SMALL_CHECKPOINT
from pipeline.data.tokens import Tokenization
from pipeline.evaluation.exam import set_exam
from pipeline.models.feeders import token_feeder_of
from pipeline.models.finding import find_model
from pipeline.models.source import open_source
from pipeline.workers import machine
from shards import views
from shards.inference.multiple_choice import log_likelihoods
from shards.inference.whole_model import WholeModel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the checkpoint's fp32 ONNX export")
    parser.add_argument("--lm-eval-python", required=True, help="the Python of an environment with lm-eval[hf]")
    parser.add_argument("--checkpoint", default=SMALL_CHECKPOINT)
    parser.add_argument("--questions", default=str(Path(__file__).parent.parent / "examples" / "questions"))
    parser.add_argument("--shots", type=int, default=5)
    options = parser.parse_args()

    peer = [
        options.lm_eval_python,
        PEERS / "lm_eval_mmlu.py",
        options.checkpoint,
        options.questions,
        str(options.shots),
    ]
    harness = json.loads(subprocess.run(peer, stdout=subprocess.PIPE, check=True, text=True).stdout.splitlines()[-1])
    rows = harness["questions"]
    theirs = np.array([row["scores"] for row in rows])

    source = open_source(*find_model(options.model)[:2])
    decoder = token_feeder_of(views.flat_view(source.load()), source)
    tokenization = Tokenization(source, decoder, None, None)
    exam = set_exam(options.questions, options.shots, None, tokenization, decoder)
    with source.folder.on_disk(source.graphs | source.data_sizes) as folder:
        model = WholeModel.load([folder / name for name in source.graphs], decoder, Device(machine.cores()), 1)
        ours = np.array(list(log_likelihoods(model, exam.prompts)))
    marks, _ = exam.mark(ours.argmax(axis=1).tolist(), theirs.argmax(axis=1).tolist())
    prompts = [tokenization.tokenizer.decode(prompt.context.tolist()) for subject in exam.prompts for prompt in subject]

    print(f"lm-eval {harness['version']}, {marks.questions} questions, {options.shots}-shot")
    print(f"same prompt     {np.mean([text == row['prompt'] for text, row in zip(prompts, rows, strict=True)]):.1%}")
    print(f"same answer     {marks.agreement:.1%}")
    print(f"accuracy        {marks.accuracy:.1%}, and {np.mean([row['correct'] for row in rows]):.1%} by lm-eval")
    print(f"log-likelihood  differs by at most {np.abs(ours - theirs).max():.2g}")


if __name__ == "__main__":
    main()
