"""The command line. Its options are made from the fields of `Job`."""

import json
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any, Literal, NoReturn, get_args, get_origin

import click

import pipeline
from pipeline.settings import OPPOSITES, Job, flag

METAVARS = {
    "column": "NAME",
    "calibration": "DATA",
    "validation": "DATA",
    "work": "URL",
    "worker_memory": "SIZE",
    "max_file_size": "SIZE",
    "shuffle": "SEED",
}


def job_options(command: Callable[..., None]) -> Callable[..., None]:
    """Values reach `Job` as text, so that flags and job files are checked by the same code."""
    for name, field in reversed(Job.__pydantic_fields__.items()):  # type: ignore[attr-defined]
        if field.is_required():
            continue
        declaration, shown = flag(name), field.default
        if name in OPPOSITES:
            declaration, shown = f"{flag(name)}/{flag(OPPOSITES[name])}", flag(name if shown else OPPOSITES[name])
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        metavar = "|".join(map(str, choices)) or METAVARS.get(name, "N")
        text = field.description + (f"  [default: {shown}]" if shown is not None else "")
        command = click.option(declaration, name, default=None, metavar=metavar, help=text)(command)
    return click.option("--config", metavar="FILE", help="A YAML file of these settings. Flags override it.")(command)


def _job(config: str | None, given: dict[str, Any]) -> Job:
    from pipeline.jobfile import read_settings

    flags = {name: value for name, value in given.items() if value is not None}
    return Job(**(read_settings(config) if config else {}) | flags)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(pipeline.__version__, prog_name="shardquant")
def commands() -> None:
    """Quantize ONNX language models shard by shard.

    Exit status: 0 done, 2 bad input or settings, 3 validation failed, 1 anything else.
    """


@commands.command()
@click.argument("model", required=False)
@click.argument("output", required=False)
@job_options
def quantize(config: str | None, **given: Any) -> None:
    """Quantize MODEL into the folder OUTPUT, or resume doing so.

    MODEL is an .onnx file, a folder that holds one, or a safetensors checkpoint. Every location may be a path or an
    fsspec URL, such as s3://bucket/folder or hf://owner/name.
    """
    from pipeline.display import summary_lines
    from pipeline.storage import open_folder

    job = _job(config, given)
    click.echo("\n".join(summary_lines(pipeline.quantize(job), open_folder(job.output).label())))


@commands.command()
@click.argument("model", required=False)
@click.argument("output", required=False, metavar="")
@job_options
@click.option(
    "--fleet", multiple=True, metavar="NODES", help="Such as nodes=4,cores=32,memory=128GiB. May be repeated."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def plan(config: str | None, fleet: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Show the shards, what stays in float, and the size, memory and time to expect. Reads no weights."""
    from pipeline.display import plan_lines
    from pipeline.preview import preview

    result = preview(_job(config, given | {"output": "unused"}), fleet)
    click.echo(json.dumps(result, indent=1) if as_json else "\n".join(plan_lines(result)))


@commands.command()
@click.argument("output")
@click.option("--work", metavar="URL", help="The checkpoint store.  [default: OUTPUT.work]")
def clean(output: str, work: str | None) -> None:
    """Remove the checkpoints of every job in OUTPUT's work store. OUTPUT itself is not touched."""
    from pipeline import units
    from pipeline.store import WorkStore

    store = WorkStore.of(output, work)
    size, where = store.clear(), store.home.label()
    click.echo(f"Removed {units.size(size)} from {where}" if size else f"There are no checkpoints in {where}")


@commands.command()
@click.argument("sizes", nargs=-1, type=click.Choice(["tiny", "8b", "70b"], case_sensitive=False))
@click.option("--tokens", type=click.IntRange(min=1), default=8192, show_default=True, help="For each Gram matrix.")
def gpu_check(sizes: tuple[str, ...], tokens: int) -> None:
    """Check and time the GPU's maths against the CPU's, at the layer SIZES of 8b and 70b models. Needs no Ray."""
    from pipeline import machine
    from pipeline.gpu_check import compare_layer

    gpu, agreed = machine.open_gpu(machine.cores()), True
    for size in sizes or ("8b", "70b"):
        for comparison in compare_layer(size, gpu, tokens):
            click.echo(comparison)
            agreed &= comparison.agrees
    if not agreed:
        raise pipeline.JobError("The GPU's results differ from the CPU's. Use --device cpu.")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        commands.main(prog_name="shardquant", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        _fail(2, f"{error.format_message()} See --help.")
    except pipeline.InputError as error:
        _fail(2, str(error))
    except pipeline.GateError as error:
        _fail(3, str(error))
    except pipeline.JobError as error:
        _fail(1, str(error))
    except OSError as error:
        _fail(1, f"{error}. Finished work is kept; run the same command again to resume.")
    except (click.Abort, KeyboardInterrupt):
        _fail(1, "Interrupted. Finished work is kept; run the same command again to resume.")
    except Exception as error:
        _fail(1, f"{type(error).__name__}: {error}", details=traceback.format_exc())


def _fail(status: int, cause: str, details: str = "") -> NoReturn:
    """Under `ray job submit` every failure exits 1, so the last line carries our own status."""
    from pipeline.storage import redacted

    click.echo(redacted(f"{details}shardquant: exit status {status}: {' '.join(cause.split())}"), err=True)
    sys.exit(status)
