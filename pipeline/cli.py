"""The command line: its commands, and its exit statuses."""

import atexit
import gc
import pkgutil
import signal
import sys
import traceback
from importlib import import_module
from typing import NoReturn

import click

import pipeline.commands
from pipeline.redaction import redacted


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(pipeline.__version__, prog_name="shardquant")
def commands() -> None:
    """Quantize ONNX language models shard by shard.

    Exit status: 0 done, 2 bad input or settings, 3 validation failed, 1 anything else.
    """


for module in pkgutil.iter_modules(pipeline.commands.__path__):
    commands.add_command(getattr(import_module(f"pipeline.commands.{module.name}"), module.name))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Libraries and graphs are many objects that stay alive, and looking through them slows a short run.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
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
        _fail(1, f"{error}. Run the same command again; `quantize` keeps its finished work.")
    except (click.Abort, KeyboardInterrupt):
        _fail(1, "Interrupted. Run the same command again; `quantize` keeps its finished work.")
    except Exception as error:
        _fail(1, f"{type(error).__name__}: {error}", details=traceback.format_exc())


def _fail(status: int, cause: str, details: str = "") -> NoReturn:
    """Under `ray job submit` every failure exits 1, so the last line carries our own status."""
    click.echo(redacted(f"{details}shardquant: exit status {status}: {' '.join(cause.split())}"), err=True)
    sys.exit(status)
