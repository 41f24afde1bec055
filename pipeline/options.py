"""Command-line options made from the fields of `Job`."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args, get_origin

import click

from pipeline.job import FIELDS, GATE_SETTINGS, OPPOSITES, Job, flag

METAVARS = {
    "column": "NAME",
    "dim": "NAME=SIZE",
    "max_loss": "SHARE",
    "labels": "COLUMN",
    "min_snr": "DB",
    "min_agreement": "SHARE",
    "calibration": "DATA",
    "validation": "DATA",
    "work": "URL",
    "publish": "REPO_ID",
    "worker_memory": "SIZE",
    "max_file_size": "SIZE",
    "shuffle": "SEED",
    "override": "PATTERN:SETTINGS",
    "budget_bits": "B",
    "target_kl": "K",
    "percentile": "P",
    "strength": "ALPHA",
    "operators": "TYPES",
}


def job_options(command: Callable[..., None]) -> Callable[..., None]:
    """Values reach `Job` as text, so that flags and job files are checked by the same code."""
    for name, field in reversed(list(FIELDS.items())):
        if field.is_required() or name == "metric":
            continue
        declaration, shown = flag(name), field.default
        if name in OPPOSITES:
            declaration, shown = f"{flag(name)}/{flag(OPPOSITES[name])}", flag(name if shown else OPPOSITES[name])
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        metavar = "|".join(map(str, choices)) or METAVARS.get(name, "N")
        text = field.description if shown in (None, ()) else f"{field.description}  [default: {shown}]"
        repeats = field.default == ()
        command = click.option(declaration, name, default=None, multiple=repeats, metavar=metavar, help=text)(command)
    return click.option("--config", metavar="FILE", help="A YAML file of these settings. Flags override it.")(command)


def job_from(config: str | None, given: dict[str, Any], defaults: Mapping[str, Any] = {}) -> Job:
    from pipeline.jobfile import read_settings  # YAML and storage are too slow to import for --help

    flags = {name: value for name, value in given.items() if value not in (None, ())}
    settings = dict(defaults) | (read_settings(config) if config else {})
    # A job file's limits lie unused while the gate is off.
    if str(flags.get("validate", settings.get("validate"))).lower() in ("false", "no", "off"):
        settings = {name: value for name, value in settings.items() if name not in GATE_SETTINGS}
    return Job(**settings | flags)
