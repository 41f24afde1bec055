"""What `benchmarks.standard` runs: for each table, its rows."""

from dataclasses import dataclass

SEQUENTIAL, DEFAULTS = "--schedule sequential", "--head-bits 8 --accuracy-level 4"
DEFAULT_JOB = f"{DEFAULTS} --samples 64 --validate"
WIDE = "wide"
NO_DATA, EXAMPLE_DATA = "none", "examples/sample.jsonl"
# A quarter of Small's weights, which makes a mean of 5 bits.
FIXED_RULE = " ".join(f"--override model.layers.{name}*:bits=8" for name in ("[0-3].", "26.mlp.[ud]", "2[7-9]."))


@dataclass(frozen=True)
class Work:
    """Shardquant with `flags` after the like-for-like ones, or else the script `peer` with them."""

    label: str
    model: str = "small"
    flags: str = ""
    peer: str | None = None
    data: str = ""  # the calibration file's name, if it is not the model's own
    samples: int | None = 16
    sums: str = ""  # int8 or fp32, if it is not left to the processor


def _methods(model: str) -> list[Work]:
    return [
        Work("gptq, sequential", model, SEQUENTIAL),
        *(Work(method, model, f"--method {method}") for method in ("gptq", "awq", "kquant", "hqq", "rtn")),
    ]


def _onnxruntime(model: str) -> list[Work]:
    labels = {"kquant": "k_quant", "hqq": "HQQ, float zero points", "rtn": "default"}
    return [
        Work("hqq, float zero points", model, "--method hqq --zero-points float"),
        *(Work(f"onnxruntime {label}", model, method, "onnxruntime_default") for method, label in labels.items()),
    ]


def _unseen(label: str, model: str) -> list[Work]:
    return [
        Work(f"{label}: gptq", model, data="small-calibration"),
        Work(f"{label}: rtn", model, "--method rtn", data="small-calibration"),
        Work(f"{label}: onnxruntime default", model, "rtn", "onnxruntime_default"),
    ]


TABLES = {
    "small": [
        *_methods("small"),
        *_onnxruntime("small"),
        Work("llm-compressor GPTQ", peer="llm_compressor"),
        Work("ModelOpt AWQ", peer="modelopt_awq"),
    ],
    "large": [*_methods("large"), *_onnxruntime("large")],
    "gpt2": _methods("gpt2"),
    "unseen": [
        *_unseen("Optimum's export", "optimum"),
        *_unseen("dynamo's export", "dynamo"),
        *_unseen("fp16", "fp16"),
        *_unseen("151,936 words", "vocabulary"),
        *_unseen("256 experts", "experts"),
        Work("4 rows of 2,048 from text: gptq", flags="--samples 4 --seq-len 2048", data="text"),
        Work("160 rows: gptq", flags="--samples 160"),
        Work("a 70B layer: gptq", WIDE, data=WIDE),
    ],
    "built-in": [
        Work("Small, no data", data=NO_DATA, sums="int8"),
        Work("Medium, no data", "medium", data=NO_DATA, sums="int8"),
        Work("Granite, rtn", "granite", "--method rtn", data=NO_DATA),
        Work("Granite, no data", "granite", data=NO_DATA, sums="int8"),
        Work("Granite, the example file, topped up", "granite", DEFAULTS, data=EXAMPLE_DATA, samples=None, sums="int8"),
        Work("Granite, the example file alone", "granite", data=EXAMPLE_DATA, sums="int8"),
    ],
    "sums": [
        Work(f"{model.title()}, {sums}", model, sums=sums)
        for model in ("small", "large", "granite")
        for sums in ("int8", "fp32")
    ],
    "defaults": [Work("Small", flags=DEFAULT_JOB)],
    "variants": [
        Work("gptq, 8-bit head, accuracy level 4", flags=DEFAULTS),
        Work("gptq, 4-bit head", flags="--head-bits 4"),
        Work("gptq, block 128", flags="--block-size 128"),
        Work("gptq, symmetric", flags="--symmetric"),
        Work("gptq, 8 bits", flags="--bits 8"),
        Work("gptq, budget of 5 bits", flags="--budget-bits 5"),
        Work("gptq, the same 5 bits with the first and last layers at 8", flags=FIXED_RULE),
        Work("gptq, 2 bits", flags="--bits 2"),
        Work("rtn, block 128", flags="--method rtn --block-size 128"),
        Work("rtn, symmetric", flags="--method rtn --symmetric"),
        Work("rtn, 2 bits", flags="--method rtn --bits 2"),
    ],
    "samples": [
        Work(f"{rows} rows of {length}", flags=f"--samples {rows} --seq-len {length}")
        for rows, length in [(4, 512), (8, 512), (32, 512), (64, 512), (128, 512), (128, 128)]
    ],
}
UNTIMED = ("gpt2", "samples", "built-in", "sums")  # they show quality alone
UNJUDGED = ("unseen",)  # some have random weights
PLANNED = ("large", "unseen", "defaults")  # they show what `plan` expected too
