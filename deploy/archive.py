"""A zip of models, with their ranking."""

import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from deploy.text import render

COMMENT = b"shardquant package"
Chunks = Iterable[bytes | memoryview]


@dataclass(frozen=True)
class Member:
    name: str  # of its folder in the zip
    report: Mapping[str, Any]  # the content of report.json
    small: Mapping[str, bytes]
    large: Mapping[str, Chunks]


def ranking_of(members: Sequence[Member]) -> dict[str, Any]:
    """The closest to its float model comes first, and an unvalidated one last, with no rank."""
    gates = [gate for member in members if (gate := member.report["validation"])]
    # One float model on one set of tokens has one perplexity, whatever it is compared with.
    comparable = all(
        _basis(gate) == _basis(gates[0])
        and math.isclose(gate["float_perplexity"] or 0, gates[0]["float_perplexity"] or 0, rel_tol=1e-3)
        for gate in gates[1:]
    )
    rows = sorted(map(_row, members), key=lambda row: (_distance(row), row["bytes"]))
    ranked = [{"rank": None if row["top1_agreement"] is None else rank} | row for rank, row in enumerate(rows, 1)]
    return {"format_version": 1, "comparable": comparable, "ranking": ranked}


def write_zip(path: Path, members: Sequence[Member], size: Callable[[int], str]) -> None:
    """The same members give the same bytes. Quantized weights barely compress, so they are only stored."""
    ranking = ranking_of(members)
    with zipfile.ZipFile(path, "w") as archive:

        def add(name: str, chunks: Chunks, large: bool = False) -> None:
            entry = zipfile.ZipInfo(name)
            entry.compress_type = zipfile.ZIP_STORED if large else zipfile.ZIP_DEFLATED
            entry.external_attr = 0o100644 << 16
            with archive.open(entry, "w", force_zip64=large) as file:
                for chunk in chunks:
                    file.write(chunk)

        add("README.md", [render("ranking.md.jinja", size=size, **ranking).encode()])
        add("ranking.json", [json.dumps(ranking, indent=1).encode(), b"\n"])
        for member in members:
            for name, content in member.small.items():
                add(f"{member.name}/{name}", [content])
            for name, chunks in member.large.items():
                add(f"{member.name}/{name}", chunks, large=True)
        archive.comment = _seal(archive)


def is_package(file: BinaryIO) -> bool:
    """Whether shardquant wrote it, and it is unchanged. Those of releases before 0.4.0 have no seal to tell by."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        return archive.comment in (_seal(archive), COMMENT)
    return False


def _seal(archive: zipfile.ZipFile) -> bytes:
    members = [(entry.filename, entry.file_size, entry.CRC) for entry in archive.infolist()]
    return b"%s %08x" % (COMMENT, zlib.crc32(json.dumps(members).encode()))


def _basis(gate: Mapping[str, Any]) -> tuple[Any, ...]:
    return gate["tokens"], *((gate["outputs"] or {}).get(name) for name in ("name", "samples", "float_accuracy"))


def _distance(row: Mapping[str, Any]) -> tuple[int, float]:
    if row["kl"] is not None:
        return 0, row["kl"]
    return (1, -row["snr_db"]) if "snr_db" in row else (2, 0)


def _row(member: Member) -> dict[str, Any]:
    report, gate = member.report, member.report["validation"] or {}
    bits = report["mix"]["mean_bits"] if report["mix"] else report["settings"]["bits"]
    row = {"model": member.name, "method": report["settings"]["method"], "bits": bits, "bytes": report["output_bytes"]}
    if gate.get("outputs"):
        row["snr_db"] = gate["outputs"]["snr_db"]
    return row | {name: gate.get(name) for name in ("kl", "kl_standard_error", "top1_agreement", "perplexity")}
