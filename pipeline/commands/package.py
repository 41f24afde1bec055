"""`shardquant package`."""

import click

import pipeline
from pipeline import units


@click.command()
@click.argument("outputs", metavar="OUTPUT...", nargs=-1, required=True)
@click.argument("archive", metavar="FILE.zip")
@click.option("--allow-unvalidated", is_flag=True, help="Take outputs that were made with --no-validate.")
def package(outputs: tuple[str, ...], archive: str, allow_unvalidated: bool) -> None:
    """Zip one or more OUTPUT folders, with their ranking by validation's KL.

    An output whose validation failed, or whose files have changed since, is refused with exit status 3.
    """
    from pipeline.display import table

    result, rows = pipeline.package(outputs, archive, allow_unvalidated=allow_unvalidated), []
    for row in result["ranking"]:
        quality = f"KL {row['kl']:.4f}" if row["rank"] else "not validated"
        rows.append([row["model"], str(row["rank"] or "-"), quality, units.size(row["bytes"])])
    click.echo("\n".join(table(rows)))
    if not result["comparable"]:
        click.echo("These were validated against different models or tokens. `shardquant evaluate` uses the same.")
