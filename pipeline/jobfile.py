"""Read settings from a YAML job file."""

from typing import Any

import yaml

from pipeline.job import OPPOSITES
from pipeline.storage.folders import Folder
from pipeline.storage.locations import locate
from shards.errors import InputError

SIZE_LIMIT = 2**16
REPEATABLE = ("override", "dim")


def read_settings(url: str) -> dict[str, Any]:
    """Keys are the flags' names, with dashes or underscores. Values stay text, as on the command line."""
    folder, name = locate(url)
    negations = {opposite: key for key, opposite in OPPOSITES.items()}
    settings: dict[str, Any] = {}
    for key_node, node in _read_mapping(folder, name):
        where = f"The job file {folder.label(name)}, line {key_node.start_mark.line + 1}"
        key = _scalar(key_node)
        key = key and key.strip("-").replace("-", "_").lower()
        value: Any = _entries(node) if key in REPEATABLE else _scalar(node)
        if key is None or value is None:
            raise InputError(
                f"{where}: each setting takes one value, not a list or a mapping, except override and dim."
            )
        if key in negations:
            truth = yaml.constructor.SafeConstructor.bool_values.get(value.lower())
            key, value = negations[key], value if truth is None else not truth
        if key in settings:
            raise InputError(f"{where}: {key} is set twice. Keep one.")
        if not node.tag.endswith(":null"):
            settings[key] = value
    return settings


def _read_mapping(folder: Folder, name: str) -> list[tuple[yaml.Node, yaml.Node]]:
    """As nodes, which keep their lines, their text, and keys that are repeated."""
    label, size = folder.label(name), folder.size(name)
    if size is None:
        raise InputError(f"The job file {label} does not exist. Check --config.")
    if size > SIZE_LIMIT:
        raise InputError(f"The job file {label} is over {SIZE_LIMIT} bytes, so it cannot be one. Check --config.")
    try:
        document = yaml.compose(folder.read(name), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else str(error).splitlines()[0]
        raise InputError(f"The job file {label} is not valid YAML ({cause}).") from None
    if document is None:
        return []
    if not isinstance(document, yaml.MappingNode):
        raise InputError(f"The job file {label} must hold lines such as `bits: 4`.")
    return list(document.value)


def _scalar(node: yaml.Node) -> str | None:
    return node.value if isinstance(node, yaml.ScalarNode) else None


def _entries(node: yaml.Node) -> list[str] | None:
    """One, a list of them, or a mapping from patterns or names to settings."""
    entries = [node] if isinstance(node, yaml.ScalarNode) else node.value
    texts = [entry if isinstance(entry, tuple) else (entry,) for entry in entries]
    if not all(isinstance(part, yaml.ScalarNode) for parts in texts for part in parts):
        return None
    return [":".join(part.value for part in parts) for parts in texts]
