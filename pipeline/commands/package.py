"""`shardquant package`."""

import click

import pipeline


@click.command()
@click.argument("outputs", metavar="OUTPUT...", nargs=-1, required=True)
@click.argument("archive", metavar="FILE.zip")
@click.option("--allow-unvalidated", is_flag=True, help="Take outputs that were made with --no-validate.")
def package(outputs: tuple[str, ...], archive: str, allow_unvalidated: bool) -> None:
    """Zip one or more OUTPUT folders, with their ranking by validation's KL.

    An output whose validation failed, or whose files have changed since, is refused with exit status 3.
    """
    from pipeline import units

    result = pipeline.package(outputs, archive, allow_unvalidated=allow_unvalidated)
    for row in result["ranking"]:
        quality = f"KL {row['kl']:.4f}" if row["rank"] else "not validated"
        click.echo(f"{row['rank'] or '-':>3}  {quality:<13}  {units.size(row['bytes']):>10}  {row['model']}")
    if not result["comparable"]:
        click.echo("These were validated against different models or tokens. `shardquant evaluate` uses the same.")
