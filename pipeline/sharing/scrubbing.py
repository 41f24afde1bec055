"""Remove what exporters note about the machine that they ran on: paths, bucket names and stack traces."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import onnx
from google.protobuf.message import Message

# A URL that is not a web page's, a path from a root, a home or the current folder, or a line of a stack trace.
LOCATION = re.compile(r"\b(?!https?:)[a-z][\w+]*://|(^|[\s\"'=(])(~|\.{1,2})?/[\w.]|\b[A-Za-z]:\\|File \".*\", line")
LOCATION_KEY = re.compile(r"(path|file|dir|directory|folder|url|uri)$", re.IGNORECASE)
NAME_KEYS = ("_name_or_path", "name_or_path")


def parts_of(message: Message) -> Iterator[Any]:
    """A protobuf message and all that is nested in it."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from parts_of(inner)


def scrubbed_graph(content: bytes) -> bytes:
    """The same computation. Notes that hold no location are kept, since runtimes read some of them."""
    model = onnx.ModelProto.FromString(content)
    before = model.SerializeToString()
    for part in list(parts_of(model)):
        if LOCATION.search(getattr(part, "doc_string", "")):
            part.ClearField("doc_string")
        for note in list(getattr(part, "metadata_props", ())):
            if "stack_trace" in note.key or LOCATION.search(note.value):
                part.metadata_props.remove(note)
        if isinstance(part, onnx.GraphProto) and LOCATION.search(part.name):
            part.name = "graph"
    after = bytes(model.SerializeToString())
    return content if after == before else after


def scrubbed_config(content: bytes) -> bytes:
    def without_locations(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if not _is_location(key, value)}

    with suppress(ValueError, RecursionError):
        if (config := json.loads(content, object_hook=without_locations)) != json.loads(content):
            return json.dumps(config, indent=2).encode()
    return content


def _is_location(key: str, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    if key in NAME_KEYS:  # a relative path looks just like a Hub id
        return bool(value)
    if LOCATION_KEY.search(key):
        return bool(LOCATION.search(value) or "://" in value)
    # Tokens and chat templates may hold anything, but neither is a whole URL or a path of several parts.
    return bool(re.fullmatch(r"(?!https?:)\w+://\S+|(~|\.{1,2})?(/[\w.-]+){2,}/?|[A-Za-z]:\\.+", value))
