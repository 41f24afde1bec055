"""What to advise a job that failed the gate: only what it has not already got, and what its target allows."""

from collections.abc import Sequence

from algorithms.methods.registry import METHODS
from pipeline.job import Job

SOURCE = "The source is at fault, not the quantization: check its weights, its tokenizer and how it was exported"
FINE_BLOCK = 32
KEEP_IN_FLOAT = "--override PATTERN:float for the weights with the most error"


def sentence(options: Sequence[str], acceptance: str) -> str:
    return f"Try {' or '.join(options)}; or accept it with {acceptance}"


def for_error(job: Job, is_language_model: bool) -> list[str]:
    """Settings that would leave less error."""
    if METHODS[job.method].activations:
        smoothing = ["--method smoothquant"] if is_language_model and job.method != "smoothquant" else []
        return [*smoothing, "--method gptq, which keeps activations float"]
    options = []
    if not job.calibrated:
        options.append("--method gptq" if is_language_model else "--method gptq with --calibration DATA")
    if job.budget_bits:
        options.append("a higher --budget-bits")
    elif job.target_kl:
        options.append("a lower --target-kl")
    elif wider := [bits for bits in job.legal("bits") if bits > job.bits]:
        options.append(f"--bits {min(wider)}")
    if job.block_size > FINE_BLOCK and FINE_BLOCK in job.legal("block_size"):
        options.append(f"--block-size {FINE_BLOCK}")
    if job.head_bits == 4 and 8 in job.legal("head_bits"):
        options.append("--head-bits 8")
    if not options and job.accuracy_level == 4:
        options.append("--accuracy-level 0")
    return options or [KEEP_IN_FLOAT]


def for_overflow(job: Job) -> str:
    if job.dtype == "fp16":
        return "The float model stays finite, so fp16 overflowed. Calibrate on such data, or leave out --dtype fp16"
    return "The float model stays finite, so a value has overflowed. Start from an fp32 export, or try more bits"


def for_steps(job: Job) -> str:
    if job.method == "dynamic":
        return (
            "--method dynamic takes one range for all the tokens of a run, so one large token spoils the others. "
            "Try --method smoothquant or gptq"
        )
    if METHODS[job.method].activations:
        return "Rounded activations magnify small differences. Try --method gptq, which keeps them float"
    if job.accuracy_level == 4:
        return "The runtime's int8 kernels differ between the two. Try --accuracy-level 0"
    return "The runtime's kernels differ between the two. Try another --format or --block-size"
