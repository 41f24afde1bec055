"""`shardquant gpu-check`."""

from itertools import chain

import click

import pipeline


@click.command()
@click.argument("sizes", nargs=-1, type=click.Choice(["tiny", "8b", "70b"], case_sensitive=False))
@click.option("--tokens", type=click.IntRange(min=1), default=8192, show_default=True, help="For each Hessian.")
def gpu_check(sizes: tuple[str, ...], tokens: int) -> None:
    """Check and time the GPU's maths against the CPU's, at the layer SIZES of 8b and 70b models. Needs no Ray."""
    from pipeline.workers import machine
    from pipeline.workers.gpu_check import compare_layer, compare_recipes

    gpu, agreed = machine.open_gpu(machine.cores()), True
    layers = (compare_layer(size, gpu, tokens) for size in sizes or ("8b", "70b"))
    for comparison in chain(compare_recipes(gpu), *layers):
        click.echo(comparison)
        agreed &= comparison.agrees
    if not agreed:
        raise pipeline.JobError("The GPU's results differ from the CPU's. Use --device cpu.")
