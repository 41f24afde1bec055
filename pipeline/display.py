"""Plans and results as text."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from deploy.text import calibration_summary
from pipeline.report import Report, Validation
from pipeline.units import duration, size

NAMES_SHOWN = 20
MUCH_IN_FLOAT = 0.1  # of the source's size


def plan_lines(plan: dict[str, Any]) -> Iterator[str]:
    rows = [["first weight", "shard", "weights", "memory"]]
    for index, shard in enumerate(plan["shards"]):
        first, *others = shard["weights"] or ["(none)"]
        name = f"{first} and {len(others)} more" if others else first
        rows.append([name, str(index), size(shard["float_bytes"]), size(shard["memory_bytes"])])
    yield from table(rows)

    by_reason = defaultdict(list)
    for weight in plan["float_weights"]:
        by_reason[weight["reason"]].append(weight)
    for reason, weights in by_reason.items():
        yield f"\nLeft in float, because {printable(reason)}:"
        yield from table([[f"  {weight['name']}", size(weight["bytes"])] for weight in weights])
    if notes := [*copying_lines(plan["copied"], plan["left_behind"]), *map(_missing_line, plan["missing_data_files"])]:
        yield "\n" + "\n".join(notes)
    where = "in one process" if plan["executor"] == "process" else "on Ray"
    yield f"\nOutput size  {size(plan['output_bytes'])}, from {size(plan['source_bytes'])}"
    yield f"Peak memory  about {size(plan['peak_memory_bytes'])} in a process"
    if plan["whole_model_check_bytes"]:
        yield f"             about {size(plan['whole_model_check_bytes'])} to load the whole output, if there is room"
    yield f"Work store   about {size(plan['work_store_bytes'])} at its fullest"
    yield f"Time         about {duration(plan['seconds'])} with {plan['workers']} workers {where}"


def _missing_line(name: str) -> str:
    return f"The data file {printable(name)} is missing, and `quantize` needs it"


def copying_lines(copied: Collection[str], left_behind: Mapping[str, str]) -> Iterator[str]:
    if copied:
        yield f"Copied: {_some(copied)}"
    for reason in dict.fromkeys(left_behind.values()):
        yield f"Not copied ({reason}): {_some([name for name in left_behind if left_behind[name] == reason])}"


def _some(names: Collection[str]) -> str:
    """A subfolder's files count as one."""
    shown = [printable(name) for name in dict.fromkeys("".join(name.partition("/")[:2]) for name in names)]
    more = f" and {len(shown) - NAMES_SHOWN} more" if len(shown) > NAMES_SHOWN else ""
    return ", ".join(shown[:NAMES_SHOWN]) + more


def summary_lines(report: Report, where: str) -> Iterator[str]:
    yield f"Size     {size(report.source_bytes)} -> {size(report.output_bytes)}"
    if report.calibration:
        yield f"Data     {calibration_summary(report.calibration.model_dump())}"
    if report.mix:
        yield f"Widths   {report.mix.mean_bits:.2f} bits for each weight, on average"
    if tuned := report.accuracy_tuning:
        scores = f"{tuned.measure} {tuned.float_score:.4g} -> {tuned.trials[0].score:.4g}"
        yield f"Tuning   {scores}, with {len(tuned.returned)} operators in float, after {len(tuned.trials)} trials"
    if made := report.activations:
        yield f"Products {made.integer_share:.0%} of the weights' multiplications take {made.type} activations"
        if made.weight_only or made.float_nodes:
            left = f"{len(made.weight_only)} weight-only matrices and {len(made.float_nodes)} float nodes"
            yield f"         report.json names the {left}, and says why"
    yield from _quality_lines(report.validation)
    if rounded := sum(len(shard.rounded) for shard in report.shards):
        yield f"Note     {rounded} weights were better rounded than solved; report.json names them, and says why"
    yield from _float_lines(report)
    if report.fp16_overflows:
        yield f"Warning  {len(report.fp16_overflows)} values pass fp16's range, as in the source; see report.json"
    yield f"Time     {duration(report.seconds)}"
    yield f"Files    {where}"


def _float_lines(report: Report) -> Iterator[str]:
    by_reason = Counter[str]()
    for weight in report.float_weights:
        by_reason[weight.reason] += weight.bytes
    if (share := by_reason.total() / report.source_bytes) >= MUCH_IN_FLOAT:
        ((reason, largest),) = by_reason.most_common(1)
        yield f"Note     {share:.0%} of the source stayed in float; report.json names each weight, and says why"
        yield f"         {size(largest)} of it because {printable(reason)}"


def _quality_lines(gate: Validation | None) -> Iterator[str]:
    if gate is None:
        yield "Quality  not validated"
    elif found := gate.outputs:
        accuracy = "" if found.accuracy is None else f", accuracy {found.float_accuracy:.1%} -> {found.accuracy:.1%}"
        yield f"Quality  signal-to-noise {found.snr_db:.1f} dB, top-1 agreement {gate.top1_agreement:.1%}{accuracy}"
        yield f"         of {printable(found.name)}, on {found.samples:,} samples ({gate.data})"
    else:
        perplexity = " -> ".join(f"{value or float('inf'):.2f}" for value in (gate.float_perplexity, gate.perplexity))
        yield f"Quality  KL {gate.kl:.4f}, top-1 agreement {gate.top1_agreement:.1%}, perplexity {perplexity}"
        yield f"         on {gate.tokens:,} tokens ({gate.data})"
        for other in gate.sets[1:]:
            yield f"         KL {other.kl:.4f} on {other.tokens:,} tokens ({other.data})"


def table(rows: list[list[str]]) -> Iterator[str]:
    """Each row is a name, and then figures."""
    rows = [[printable(name), *cells] for name, *cells in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths, strict=True)])


def printable(text: str) -> str:
    """Names come from users' files, and must not steer the terminal."""
    return text if text.isprintable() else ascii(text)
