"""8-bit activations, beside onnxruntime's and onnx-neural-compressor's quantizers, on the same data.

Missing exports and data are built under --models. The peers' outputs and timings are kept there between runs.
"""

import argparse
import json
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks import inspection
from benchmarks.measure import GIB, SHARDQUANT, FailedError, fresh, measure
from benchmarks.peers.int8 import feeds_of
from pipeline.workers import machine

HERE = Path(__file__).parent
CHECKPOINTS = {
    "bert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification"),
    "resnet": ("microsoft/resnet-50", "image-classification"),
    "vit": ("google/vit-base-patch16-224", "image-classification"),
    "whisper": ("openai/whisper-tiny", "automatic-speech-recognition"),
}
STATIC = ("onnxruntime:minmax:strided", "onnxruntime:percentile:strided", "neural-compressor:minmax")
TRANSFORMER = (
    "onnxruntime:percentile:strided:products:weighted:no-attention",
    "onnxruntime:minmax:strided:products",
    "onnxruntime:percentile:strided:products:weighted",
    "neural-compressor:smooth=0.5:products",
    "onnxruntime:dynamic",
)
HISTOGRAMS = ("onnxruntime:percentile", "onnxruntime:percentile:strided", "neural-compressor:percentile")
SMOOTHED = (
    "onnxruntime:percentile:strided:products:weighted",
    "neural-compressor:smooth=0.5:products",
    "neural-compressor:smooth=0.8:products",
    "onnxruntime:dynamic",
)


@dataclass(frozen=True)
class Work:
    graph: str  # under --models
    samples: int
    peers: Sequence[str]
    ours: Sequence[str] = ("--method static", "--method smoothquant", "--method dynamic")
    judged: int = 0  # evaluation rows; with none, only time and memory are shown


WORKS = {
    "bert": Work("bert/model.onnx", 64, TRANSFORMER, judged=256),
    "resnet": Work("resnet/model.onnx", 64, STATIC, ["--method static"], judged=256),
    "vit": Work("vit/model.onnx", 32, TRANSFORMER, judged=64),
    "whisper-encoder": Work("whisper/encoder_model.onnx", 8, TRANSFORMER, judged=8),
    "whisper-decoder": Work(
        "whisper/decoder_model.onnx", 16, (*TRANSFORMER, "neural-compressor:minmax:products"), judged=16
    ),
    "bert-calibration": Work("bert/model.onnx", 512, HISTOGRAMS, ["--method static --ranges percentile"]),
    "resnet-calibration": Work("resnet/model.onnx", 512, HISTOGRAMS, ["--method static --ranges percentile"]),
    "small": Work("model.onnx", 16, SMOOTHED, ["--method smoothquant --head-bits float"], judged=8),
}


class Bench:
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self.options, self.work = name, options, WORKS[name]
        if options.ours:
            self.work = replace(self.work, ours=options.ours)
        self.kept = options.models / "outputs" / name
        self.graph = (options.small if name == "small" else options.models) / self.work.graph
        data: list[Path] = options.small_data if name == "small" else self._prepared(self.graph.parent)
        self.calibration, self.evaluation = data
        self._expected: list[Any] = []

    def _prepared(self, folder: Path) -> list[Path]:
        options, data = self.options, [folder / "calibration.parquet", folder / "evaluation.parquet"]
        if not self.graph.exists():
            checkpoint, task = CHECKPOINTS[folder.name]
            subprocess.run([options.optimum, "export", "onnx", "-m", checkpoint, "--task", task, folder], check=True)
        if not all(path.exists() for path in data):
            sources = [f"--{kind}={path}" for kind in ("text", "speech") if (path := getattr(options, kind))]
            subprocess.run([options.peers_python, HERE / "other_data.py", folder.name, folder, *sources], check=True)
        return data

    def show(self) -> None:
        rows = {f"shardquant {flags}": self._ours(flags) for flags in self.work.ours if not self.options.peers_only}
        rows |= {setting: self._peer(setting) for setting in self.work.peers if not self.options.ours_only}
        print(f"\n### {self.name}, {self.work.samples} samples\n")
        heads = ["quantizer", "seconds", "largest process, GiB", "whole job, GiB"]
        figures = self._inference(rows) if self.work.judged else {}
        if figures:
            quality = ["KL", "top-1", "in int8", "tokens/s"] if self.name == "small" else ["top-1", "SNR, dB", "ms"]
            heads += [*quality, "speed against fp32", "integer kernels", "float kernels"]
        print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
        if figures:
            print(f"| fp32 | | | | {figures['fp32']} |")
        for label, row in rows.items():
            cost = f"{row['seconds']:.1f} | {row['largest'] / GIB:.2f} | {row['whole'] / GIB:.2f}"
            failure = f": **{row['failure']}**" if "failure" in row else ""
            print(f"| {label}{failure} | {cost} |{f' {figures[label]} |' if label in figures else ''}", flush=True)

    def _ours(self, flags: str) -> dict[str, Any]:
        output = fresh(self.kept / "".join(filter(str.isalnum, f"shardquant{flags}")))
        data = ["--calibration", self.calibration, "--samples", self.work.samples, "--no-validate"]
        row = self._built([*SHARDQUANT, "quantize", self.graph, output, *data, *shlex.split(flags)], output)
        fresh(output.with_name(output.name + ".work"))
        return row

    def _peer(self, setting: str) -> dict[str, Any]:
        output = self.kept / setting.replace(":", "-")
        if self.options.again or not (output / "result.json").exists():
            fresh(output).mkdir(parents=True)
            words = [setting, self.graph, self.calibration, self.work.samples, output / "model.onnx"]
            row = self._built([self.options.peers_python, HERE / "peers/int8.py", *words], output)
            (output / "result.json").write_text(json.dumps(row))
        return json.loads((output / "result.json").read_text())

    def _built(self, command: Sequence[object], output: Path) -> dict[str, Any]:
        row: dict[str, Any] = {"graph": str(output / "model.onnx")}
        try:
            run = measure(command, 0.2, self.options.memory_cap * GIB, self.options.time_cap)
        except FailedError as error:
            run, row = error.measurement, {"failure": error.cause}
        row |= {"seconds": run.seconds, "largest": run.largest_process, "whole": run.whole_job}
        if self.work.judged and "graph" in row:
            try:
                row |= self._quality(output / "model.onnx")
            except Exception as error:  # the runtime's errors share no base class
                row["failure"] = f"its output does not run: {' '.join(str(error).split())[:160]}"
        return row

    def _quality(self, graph: Path) -> dict[str, float]:
        if self.name == "small":
            command = [sys.executable, self.options.judge, self.graph, graph, self.evaluation, str(self.work.judged)]
            return json.loads(subprocess.run(command, capture_output=True, check=True, text=True).stdout)
        self._expected = self._expected or self._outputs(self.graph)
        return dict(zip(("top1", "snr"), inspection.agreement(self._expected, self._outputs(graph)), strict=True))

    def _outputs(self, graph: Path) -> list[Any]:
        return list(map(inspection.load(graph).output, islice(feeds_of(self.graph, self.evaluation), self.work.judged)))

    def _inference(self, rows: dict[str, dict[str, Any]]) -> dict[str, str]:
        rows = {"fp32": {"graph": self.graph, "kl": 0, "top1": 1, "snr": float("inf")}} | rows
        models = {label: inspection.load(Path(row["graph"])) for label, row in rows.items() if "failure" not in row}
        feed, figures = next(feeds_of(self.graph, self.evaluation)), {}
        seconds = inspection.latencies(models, feed, self.options.timing_seconds)
        for label, model in models.items():
            row, taken = rows[label], seconds[label]
            if self.name == "small":
                share = model.integer_weights / inspection.layer_weights(self.graph)
                quality = f"{row['kl']:.4f} | {row['top1']:.1%} | {share:.0%} | {feed['input_ids'].size / taken:.0f}"
            else:
                quality = f"{row['top1']:.1%} | {row['snr']:.1f} | {1000 * taken:.1f}"
            figures[label] = f"{quality} | {seconds['fp32'] / taken:.2f}x | {model.shown_kernels()}"
        return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("works", nargs="+", choices=WORKS)
    add("--models", type=Path, required=True, help=f"holds or gets the folders {', '.join(CHECKPOINTS)} and outputs")
    add("--peers-python", help="has onnx-neural-compressor, prettytable, pyarrow<18, scikit-image and scikit-learn")
    add("--optimum", default="optimum-cli", help="to export a model that is missing")
    add("--text", help="for data that is missing: see other_data.py")
    add("--speech", help="the same")
    add("--small", type=Path, help="the fp32 export of SmolLM2-135M-Instruct")
    add("--small-data", type=Path, nargs=2, metavar=("CALIBRATION", "EVALUATION"), help="Parquet rows of 512 input_ids")
    add("--judge", help="a script that takes FLOAT QUANTIZED TOKENS ROWS and prints JSON with kl and top1")
    add("--ours", action="append", metavar="FLAGS", help="shardquant's settings, as --ours='--method static'")
    add("--ours-only", action="store_true")
    add("--peers-only", action="store_true")
    add("--again", action="store_true", help="run the peers again, and not take what is kept")
    add("--memory-cap", type=float, default=10, help="GiB, at which a quantizer is ended")
    add("--time-cap", type=float, default=300, help="seconds, the same")
    add("--timing-seconds", type=float, default=4, help="spent on each work's inference speeds")
    options = parser.parse_args()
    if "small" in options.works and not (options.small and options.small_data and options.judge):
        parser.error("small needs --small, --small-data and --judge")
    if not options.peers_python and not options.ours_only:
        parser.error("give --peers-python or --ours-only")
    print(f"{machine.processor()}, {machine.cores()} cores")
    for name in options.works:
        Bench(name, options).show()


if __name__ == "__main__":
    main()
