"""`shardquant plan`."""

import json
from typing import Any

import click

from pipeline.options import job_from, job_options


@click.command()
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
    from pipeline.planning.preview import preview

    result = preview(job_from(config, given | {"output": "unused"}), fleet)
    click.echo(json.dumps(result, indent=1) if as_json else "\n".join(plan_lines(result)))
