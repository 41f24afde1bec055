"""Render this package's templates, in which text from users' files stays text."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape


def markdown_text(value: object) -> str:
    """One line in which nothing is a link, a tag or a table's edge."""
    return re.sub(
        r"[^\w ,./%+=-]|\b_|_\b|(?<=www)\.", lambda match: f"&#{ord(match[0])};", " ".join(str(value).split())
    )


def figure(value: float | None, form: str = ".3g") -> str:
    return "not finite" if value is None else format(value, form)


def calibration_summary(used: Mapping[str, Any]) -> str:
    """In words, a report's `calibration`."""
    if not used["tokens"]:
        return f"{used['rows']:,} samples"
    sources = {name.replace("built-in", "model-written built-in"): count for name, count in used["sources"].items()}
    amount = f"{used['tokens']:,} tokens in {used['rows']} rows"
    if len(sources) > 1:
        return f"{amount} ({', '.join(f'{count:,} from {name}' for name, count in sources.items())})"
    return f"{amount} ({next(iter(sources))})" if sources else amount


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("deploy"),
        autoescape=select_autoescape(),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"text": markdown_text, "literal": ascii, "figure": figure}
    environment.globals["calibration_summary"] = calibration_summary
    return environment
