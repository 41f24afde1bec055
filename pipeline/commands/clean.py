"""`shardquant clean`."""

import click


@click.command()
@click.argument("output")
@click.option("--work", metavar="URL", help="The checkpoint store.  [default: OUTPUT.work]")
def clean(output: str, work: str | None) -> None:
    """Remove the checkpoints of every job in OUTPUT's work store. OUTPUT itself is not touched."""
    from pipeline import units
    from pipeline.storage.store import WorkStore

    store = WorkStore.of(output, work)
    size, where = store.clear(), store.home.label()
    click.echo(f"Removed {units.size(size)} from {where}" if size else f"There are no checkpoints in {where}")
