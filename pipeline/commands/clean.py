"""`shardquant clean`."""

import click


@click.command()
@click.argument("output")
@click.option("--work", metavar="URL", help="The work store.  [default: OUTPUT.work]")
def clean(output: str, work: str | None) -> None:
    """Remove what every job has kept in OUTPUT's work store. OUTPUT itself is not touched."""
    from pipeline import units
    from pipeline.storage.store import WorkStore

    store = WorkStore.of(output, work)
    size, where = store.clear(), store.home.label()
    click.echo(f"Removed {units.size(size)} from {where}" if size else f"There is nothing in {where}")
