"""Keep the figures in docs/figures.json, and write the docs' tables and plot from them."""

import json
import re
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent.parent / "docs"
FIGURES, PLOT = DOCS / "figures.json", DOCS / "error-and-time.svg"
OURS, THEIRS = "#1f6fb2", "#8a8a8a"
Row = dict[str, str]


def record(table: str, label: str, row: Row, order: list[str], adds: bool = False) -> None:
    """Replace one row, or add cells to it.

    A page gets a table where it has the lines `<!-- table NAME -->` and `<!-- end -->`.
    """
    print(f"{table}: {label}: {row}", flush=True)
    figures = json.loads(FIGURES.read_text()) if FIGURES.exists() else {}
    rows = figures.get(table, {})
    rows[label] = rows.get(label, {}) | row if adds else row
    figures[table] = rows = {name: rows[name] for name in order if name in rows}
    FIGURES.write_text(json.dumps(figures, indent=1) + "\n")
    columns = list(dict.fromkeys(column for cells in sorted(rows.values(), key=len, reverse=True) for column in cells))
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    lines += [[name, *(cells.get(column, "") for column in columns)] for name, cells in rows.items()]
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    for page in DOCS.glob("*.md"):
        page.write_text(
            re.sub(rf"(?s)(?<=<!-- table {table} -->\n).*?(?=<!-- end -->)", text, page.read_text(), count=1)
        )


def plot(peers: set[str]) -> None:
    from matplotlib import figure, rc_context

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "shardquant", "font.size": 9}):
        picture = figure.Figure(figsize=(7, 4.2), layout="constrained")
        axes: Any = picture.subplots()
        for label, row in json.loads(FIGURES.read_text())["small"].items():
            if "KL" not in row:
                continue
            place, colour = (float(row["Seconds"]), float(row["KL"])), THEIRS if label in peers else OURS
            axes.scatter(*place, color=colour)
            axes.annotate(
                label,
                place,
                (5, -9 if label.startswith("hqq") or label in peers else 3),
                textcoords="offset points",
                color=colour,
            )
        axes.set(xscale="log", xlabel="Seconds, on two cores", ylabel="KL to the float model", ylim=0)
        axes.set_title("SmolLM2-135M at 4 bits: shardquant in blue; lower and further left is better")
        axes.set_xlim(right=3 * axes.get_xlim()[1])
        axes.xaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
        picture.savefig(PLOT, metadata={"Date": None, "Creator": None})
