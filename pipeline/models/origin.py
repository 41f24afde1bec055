"""Which model an output was made from, and under what licence, in the terms of a Hub model card."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import yaml

from pipeline.models.finding import Found
from pipeline.models.source import Source, homes_of
from pipeline.storage.folders import Folder

ORIGIN_FILE = "shardquant-origin.json"
REPO_ID = r"\w[\w.-]*/\w[\w.-]*"
NAME = r"\w(?:[\w.-]{0,94}\w)?"
FORMS = {
    "base_model": rf"(?!.*(?:--|\.\.|\.git$)){NAME}/{NAME}",  # the Hub's rules, which a folder's name can break
    "license": r"[a-z0-9][a-z0-9.-]*",
    "license_name": r"[a-z0-9][a-z0-9.-]*",
    "license_link": r"https://[\w./%#~-]+|(?i:licen[cs]e)[\w.-]*",
}
Origin = dict[str, str]


def well_formed(metadata: Mapping[str, Any]) -> Origin:
    """The keys that a card can take, where they hold one name rather than a path or free text."""
    lone = {key: value[0] if isinstance(value, list) and len(value) == 1 else value for key, value in metadata.items()}
    return {
        key: value
        for key, form in FORMS.items()
        if isinstance(value := lone.get(key), str) and re.fullmatch(form, value, re.ASCII)
    }


def with_origin(source: Source, found: Found) -> Source:
    """It goes to OUTPUT as one more companion, since `publish` is not told where the source was."""
    if not (origin := origin_of(found)):
        return source
    return replace(source, companions=source.companions | {ORIGIN_FILE: origin_content(origin)})


def origin_content(origin: Origin) -> bytes:
    return f"{json.dumps(origin, indent=1)}\n".encode()


def recorded_origin(output: Folder) -> Origin:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return well_formed(dict(json.loads(output.read(ORIGIN_FILE))))
    return {}


def origin_of(found: Found) -> Origin:
    label = found.folder.label()
    origin = well_formed(_front_matter(homes_of(found.folder)[0]))
    if not found.graphs:
        origin.pop("base_model", None)  # an export's card names the model itself; a checkpoint's, its ancestor
    if on_hub := re.match(f"hf://(?!(?:buckets|datasets|spaces)/)({REPO_ID})", label):
        origin["base_model"] = on_hub[1]
    elif cached := re.search(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]", label):
        origin["base_model"] = f"{cached[1]}/{cached[2]}"
    return well_formed(origin)


def _front_matter(folder: Folder) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError, RecursionError, yaml.YAMLError):
        if "README.md" in folder.listing():
            block = re.match(r"\s*---\s*\n(.*?)\n---", folder.read("README.md").decode("utf-8-sig"), re.DOTALL)
            return dict(yaml.safe_load(block[1])) if block else {}
    return {}
