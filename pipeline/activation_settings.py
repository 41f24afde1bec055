"""What the settings mean to the methods that quantize activations, and which of them go together."""

from typing import TYPE_CHECKING

from algorithms.methods import METHODS

if TYPE_CHECKING:
    from pipeline.settings import Job
    from shards.scheme import Scheme

ACTIVATION_METHODS = tuple(name for name, method in METHODS.items() if method.activations)
# The methods that each setting is for.
SETTINGS = {
    "activations": ("smoothquant", "static"),
    "weight_type": ACTIVATION_METHODS,
    "per_channel": ACTIVATION_METHODS,
    "ranges": ("static",),
    "percentile": ("static",),
    "strength": ("smoothquant",),
    "operators": ("static", "dynamic"),
}


def conflicts(job: "Job", changed: dict[str, str]) -> dict[str, object]:
    """Each message, with whether it holds. `changed` has the flag of each setting that is not at its default."""
    found: dict[str, object] = {
        f"{flag} needs --method {' or '.join(SETTINGS[name])}.": job.method not in SETTINGS[name]
        for name, flag in changed.items()
    }
    if job.method not in ACTIVATION_METHODS:
        return found
    is_bytes, method = job.activations in ("uint8", "int8"), f"--method {job.method}"
    return found | {
        "--method dynamic needs --target cpu.": job.method == "dynamic" and job.target != "cpu",
        "--method dynamic has no symmetric form. Leave out --symmetric.": job.method == "dynamic" and job.symmetric,
        f"--activations {job.activations} needs --format qdq.": not is_bytes and job.format != "qdq",
        "--ranges entropy needs --activations uint8 or int8.": job.ranges == "entropy" and not is_bytes,
        "--percentile needs --ranges percentile.": "percentile" in changed and job.ranges != "percentile",
        "--weight-type uint8 needs --activations uint8 or uint16.": (
            job.weight_type == "uint8" and not job.activations.startswith("uint")
        ),
        f"{method} has one width. Leave out --budget-bits and --target-kl.": job.mixed,
        f"{method} keeps the model's float type. Leave out --dtype.": job.dtype != "source",
    }


def scheme_of(job: "Job") -> "Scheme | None":
    from shards.scheme import Scheme  # NumPy is too slow to import for --help

    if job.method not in ACTIVATION_METHODS:
        return None
    own = {name: getattr(job, name) for name in SETTINGS}
    return Scheme(method=job.method, is_qdq=job.format == "qdq", symmetric=job.symmetric, **own)
