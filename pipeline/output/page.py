"""`report.html`: one page with no script, which fetches nothing."""

from os.path import commonprefix

import xxhash

from deploy.text import render
from pipeline import units
from pipeline.output import charts
from pipeline.report import Generation, Report

PAGE_FILE = "report.html"
SEAL = b"<!-- shardquant "


def report_page(report: Report) -> bytes:
    columns = charts.columns(report.shards)
    results = [result for shard in report.shards for result in shard.results.values()]
    compared = [result for result in results if result.error is not None and result.rounding_error is not None]
    errors = [error for column in columns for error in (column.error, column.rounding_error) if error is not None]
    page = render(
        "report.html",
        report=report,
        size=units.size,
        duration=units.duration,
        root_mean=charts.root_mean,
        shared_length=_shared_length,
        columns=columns,
        labelled=charts.labelled(columns),
        error_axis=charts.Axis.covering(max(errors)) if errors else None,
        mean_error=charts.root_mean(result.error for result in compared),
        mean_rounding_error=charts.root_mean(result.rounding_error for result in compared),
        bit_shares=charts.bit_shares(results),
        time_axis=charts.time_axis(report.timeline),
        stages=list(dict.fromkeys(span.stage for span in sorted(report.timeline, key=lambda span: span.start))),
    )
    return _sealed(page.encode())


def is_own_page(content: bytes) -> bool:
    """Whether shardquant wrote it, and nobody has edited it since."""
    return content == _sealed(content.rpartition(SEAL)[0])


def _sealed(page: bytes) -> bytes:
    return page + SEAL + xxhash.xxh3_64_hexdigest(page).encode() + b" -->\n"


def _shared_length(sample: Generation) -> int:
    """How far two texts agree, back to the start of the word in which they part."""
    if sample.original in (None, sample.quantized):
        return len(sample.quantized)
    shared = commonprefix([sample.original or "", sample.quantized])  # noqa: RUF071
    return max(shared.rfind(" "), shared.rfind("\n")) + 1
