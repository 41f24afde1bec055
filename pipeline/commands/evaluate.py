"""`shardquant evaluate`."""

from typing import Any

import click

from pipeline.job import DEFAULT_SEQ_LEN, GATE_TOKENS


@click.command()
@click.argument("original", metavar="FLOAT_MODEL")
@click.argument("quantized", nargs=-1, required=True)
@click.option("--data", metavar="DATA", help="Text or token ids to compare on: a file, folder or glob.")
@click.option("--column", metavar="NAME", help="The data's column.  [default: input_ids, text or messages]")
@click.option(
    "--samples", type=int, metavar="N", help=f"Rows to use.  [default: those that make {GATE_TOKENS:,} tokens]"
)
@click.option("--seq-len", type=int, metavar="N", help=f"Longer rows are cut.  [default: {DEFAULT_SEQ_LEN}]")
@click.option("--questions", metavar="FILE", help="Multiple choice in MMLU's layout: a file, folder or glob.")
@click.option("--shots", type=int, metavar="N", help="Examples before a question.  [default: up to 5, from dev files]")
@click.option("--per-subject", type=int, metavar="N", help="Ask only each subject's first questions.")
@click.option(
    "--accuracy-level",
    type=int,
    default=0,
    metavar="0|1|2|3|4",
    help="For QDQ models: 4 multiplies in int8. MatMulNBits has its own.  [default: 0]",
)
@click.option("--threads", type=int, metavar="N", help="For the runtime.  [default: all cores]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def evaluate(as_json: bool, **given: Any) -> None:
    """Rank ONNX decoders from any tool by how close they are to FLOAT_MODEL, with their size, memory and speed."""
    from pipeline.evaluation import comparison
    from pipeline.evaluation.ranking import table_lines

    result = comparison.evaluate(**given)
    click.echo(result.model_dump_json(indent=1) if as_json else "\n".join(table_lines(result)))
