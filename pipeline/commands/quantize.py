"""`shardquant quantize`."""

from typing import Any

import click

import pipeline
from pipeline.options import job_from, job_options


@click.command()
@click.argument("model", required=False)
@click.argument("output", required=False)
@job_options
def quantize(config: str | None, **given: Any) -> None:
    """Quantize MODEL into the folder OUTPUT, or resume doing so.

    MODEL is an .onnx file, a folder that holds one, or a safetensors checkpoint. Every location may be a path or an
    fsspec URL, such as s3://bucket/folder or hf://owner/name.
    """
    from pipeline.display import summary_lines
    from pipeline.storage.locations import open_folder

    job = job_from(config, given)
    click.echo("\n".join(summary_lines(pipeline.quantize(job), open_folder(job.output).label())))
