"""`shardquant plan`."""

import json
from typing import Any

import click

from pipeline.options import job_from, job_options

NO_OUTPUT = "\0"  # no folder has this name


@click.command()
@click.argument("model", required=False)
@click.argument("output", required=False)
@job_options
@click.option(
    "--fleet", multiple=True, metavar="NODES", help="Such as nodes=4,cores=32,memory=128GiB. May be repeated."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def plan(config: str | None, fleet: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Show the shards, what stays in float, and the size, memory and time to expect. Reads no weights.

    It refuses what `quantize` would. With OUTPUT, it checks that and the work store too.
    """
    from pipeline.display import plan_lines
    from pipeline.preview import preview

    job = job_from(config, given, defaults={"output": NO_OUTPUT})
    result = preview(job, fleet, has_output=job.output != NO_OUTPUT)
    click.echo(json.dumps(result, indent=1) if as_json else "\n".join(plan_lines(result)))
