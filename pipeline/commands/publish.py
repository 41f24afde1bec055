"""`shardquant publish`."""

from typing import Any

import click

import pipeline
from pipeline import units


@click.command()
@click.argument("output")
@click.argument("repo_id")
@click.option("--revision", default="main", show_default=True, metavar="BRANCH", help="Created if need be.")
@click.option("--public/--private", default=False, help="For a new repository.  [default: private]")
@click.option("--base-model", metavar="REPO_ID", help="For the card.  [default: the source's, if it is known]")
@click.option("--license", metavar="ID", help="For the card, such as apache-2.0.  [default: the base model's]")
@click.option("--allow-unvalidated", is_flag=True, help="Publish an output that was made with --no-validate.")
@click.option("--dry-run", is_flag=True, help="Check the files, and show them and the card. Sends nothing.")
def publish(output: str, repo_id: str, **options: Any) -> None:
    """Publish OUTPUT to the Hub repository REPO_ID, with a model card, in one commit.

    The token is HF_TOKEN, or that of `hf auth login`. An output whose validation failed, or whose files have changed
    since, is refused with exit status 3.
    """
    publication = pipeline.publish(output, repo_id, **options)
    if publication.url:
        click.echo(f"{'Committed' if publication.changed else 'Nothing changed since'} {publication.commit}")
        return
    click.echo(f"{publication.card}\nA dry run: these files would go to {repo_id}.")
    for name, size in sorted(publication.files.items()):
        click.echo(f"{units.size(size):>10}  {name}")
