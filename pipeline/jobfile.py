"""Read settings from a YAML job file."""

from typing import Any

import yaml

from pipeline.settings import OPPOSITES
from pipeline.storage import locate
from shards.errors import InputError

SIZE_LIMIT = 2**16


def read_settings(url: str) -> dict[str, Any]:
    """Keys are the flags' names, with dashes or underscores. Values stay text, as on the command line."""
    folder, name = locate(url)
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
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise InputError(f"The job file {label} must hold lines such as `bits: 4`.")

    negations = {opposite: key for key, opposite in OPPOSITES.items()}
    settings: dict[str, Any] = {}
    for key_node, node in document.value:
        where = f"The job file {label}, line {key_node.start_mark.line + 1}"
        key = key_node.value.strip("-").replace("-", "_").lower() if isinstance(key_node, yaml.ScalarNode) else None
        value: Any = (
            _entries(node) if key in ("override", "dim") else node.value if isinstance(node, yaml.ScalarNode) else None
        )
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


def _entries(node: yaml.Node) -> list[str] | None:
    """One, a list of them, or a mapping from patterns or names to settings."""
    entries = [node] if isinstance(node, yaml.ScalarNode) else node.value
    texts = [entry if isinstance(entry, tuple) else (entry,) for entry in entries]
    if not all(isinstance(part, yaml.ScalarNode) for parts in texts for part in parts):
        return None
    return [":".join(part.value for part in parts) for parts in texts]
