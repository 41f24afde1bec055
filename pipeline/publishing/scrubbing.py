"""Remove what exporters and trainers note about where they ran: paths, buckets, secrets and stack traces."""

import json
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import onnx
import yaml
from google.protobuf.message import DecodeError, Message

from shards.graph.inline_weights import without_fields

REST = r"[^\s\"'<>]*"
SECRET = re.compile(
    rf"\b\w+://[^\s/\"']+@{REST}|\b\w+://[^\s/:\"']+:[^\s\"'@]+@{REST}"  # a URL with a user or a password
    rf"|\b\w+://[^\s\"'?]+\?[^\s\"<>]*?(?i:sig|signature|token|key|secret|credential|password|auth)={REST}"
    r"|\bhf_[A-Za-z0-9]{30,}|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\bgh[pousr]_[A-Za-z0-9]{30,}|\bsk-[\w-]{20,}"
    r"|\bBearer [\w.+/=-]{8,}|\b(?:AccountKey|SharedAccessKey|Password)=[^\s;\"']+"
)
BUCKET = re.compile(rf"{SECRET.pattern}|\b(?:s3[an]?|gc?s|az|abfss?|hdfs)://\w{REST}")
BUCKET_HOSTS = r"amazonaws\.com|storage\.googleapis\.com|core\.windows\.net|cloudflarestorage\.com|aliyuncs\.com"
LOCATION = re.compile(
    rf"{SECRET.pattern}"
    rf"|\b(?!(?i:https?):)[A-Za-z][\w+]*://{REST}|\b(?i:https?)://[\w.-]*(?:{BUCKET_HOSTS}){REST}"
    rf"|\b[A-Za-z]:[\\/]+[\w.$]{REST}|(?<![\w\\])\\\\[\w.-]+\\[\w$]{REST}"  # a drive, or a share
    rf"|(?<![^\s\"'=(\[,:;])(?:~\w*/[\w.]|\.{{1,2}}/[\w.]|/[\w.][\w.@+-]*/){REST}"
)
LOCATION_KEY = re.compile(r"(path|file|dir|directory|folder|url|uri)s?$", re.IGNORECASE)
SECRET_NAMES = (
    r"passw(?:or)?d|secret|credentials?|authorization|(?:api|access|private|account)[-_]?key(?:_id)?"
    r"|(?:auth|hub|hf|access|api|session)[-_]?token|bucket(?:_?name)?"
)
SECRET_KEY = re.compile(rf"(?:{SECRET_NAMES})(?:_key)?$", re.IGNORECASE)
SECRET_LINE = re.compile(rf"(?im)^([ \t-]*[\w.-]{{0,60}}(?:{SECRET_NAMES})(?:_key)?[ \t]*[=:][ \t]*)\S.*$")
OPAQUE = re.compile(r"(?=.*[0-9])[\w+/=.-]{16,}")  # under the name `token` or `key`, which can mean other things too
PLACEHOLDER = re.compile(r"[<\[].*[>\]]")
# A model's own words may look like anything. These name collections of them, single ones, and files of them.
WORDS_KEY = re.compile(
    r"(^|[_2])(labels?|class(es)?|categories|names|vocab\w*|merges|tokens|templates?|prompts)($|[_2])", re.IGNORECASE
)
TEXT_KEY = re.compile(r"(token|template|prompt|pattern|regex)$", re.IGNORECASE)
WORDS_FILE = re.compile(
    r"(^|[/_.-])(labels?|classes|vocab\w*|merges|(?<!special_)tokens|lexicon|dict|licen[cs]es?|tekken|normalizer)[/_.-]"
    r"|(^|/)tokenizer\.json$"
)
NOTES = (".txt", ".md", ".toml", ".ini", ".cfg", ".conf", ".properties", ".xml", ".json", ".yaml", ".yml")
FEWEST_WORDS = 100  # in a mapping to numbers, for it to be a vocabulary under any name
NAME_KEYS = ("_name_or_path", "name_or_path")
REMOVED = "[removed]"
TRAINER_SPEC, TRAINING_FILES = 2, (1, 2)  # fields of a SentencePiece model


def parts_of(message: Message) -> Iterator[Any]:
    """A protobuf message and all that is nested in it."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from parts_of(inner)


class Scrubber:
    def __init__(self, needed: Collection[str]) -> None:
        """`needed` are the names of the model's own files, folders, inputs and outputs, which can look like paths."""
        self._needed = needed

    def scrubbed(self, name: str, content: bytes) -> bytes:
        """The same bytes, unless there is something to remove."""
        name = name.lower()
        holds_words = WORDS_FILE.search(name) is not None or not name.endswith(NOTES)
        if name.endswith(".onnx"):
            return self._graph(content)
        if name.endswith((".model", ".spm")):
            return _without_training_files(content)
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            return content
        if holds_words and not SECRET.search(text):
            return content
        if name.endswith((".yaml", ".yml")):
            with suppress(yaml.YAMLError, RecursionError):
                # Anchors could expand without end, so such a file is scrubbed as text.
                if not any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):
                    kept = self._kept(config := yaml.safe_load(text), "", holds_words)
                    return content if repr(kept) == repr(config) else yaml.safe_dump(kept, sort_keys=False).encode()
        kept = self._text(text, holds_words)
        return content if kept == text else kept.encode()

    def _graph(self, content: bytes) -> bytes:
        """The same computation. Notes lose only their locations, since runtimes read some of them."""
        model = onnx.ModelProto.FromString(content)
        before = model.SerializeToString()
        for part in list(parts_of(model)):
            for field in ("doc_string", "producer_name", "producer_version"):
                if LOCATION.search(getattr(part, field, "")):
                    part.ClearField(field)
            for note in list(getattr(part, "metadata_props", ())):
                is_words = WORDS_KEY.search(note.key) is not None and not LOCATION.fullmatch(note.value)
                is_private = "stack_trace" in note.key or self._is_private(note.key, "", False)
                if is_private or (self._is_private(note.value, note.key, is_words) and not _is_structured(note.value)):
                    part.metadata_props.remove(note)
                elif (kept := self._text(note.value, is_words)) != note.value:
                    note.value = kept
            for entry in [entry for entry in getattr(part, "external_data", ()) if entry.key == "basepath"]:
                part.external_data.remove(entry)
            if isinstance(part, onnx.GraphProto) and LOCATION.search(part.name):
                part.name = "graph"
        after = bytes(model.SerializeToString())
        return content if after == before else after

    def _text(self, text: str, is_words: bool) -> str:
        if _is_structured(text):
            with suppress(ValueError, RecursionError):
                kept = self._kept(config := json.loads(text), "", is_words)
                return text if json.dumps(kept) == json.dumps(config) else json.dumps(kept, indent=2)
        if is_words:
            return SECRET.sub(REMOVED, text)
        text = SECRET_LINE.sub(rf'\1"{REMOVED}"', text)
        return LOCATION.sub(lambda found: found[0] if self._is_needed(found[0]) else REMOVED, text)

    def _kept(self, value: Any, key: str, is_words: bool) -> Any:
        """`value` without its private entries, at any depth."""
        if isinstance(value, list):
            return [self._kept(item, key, is_words) for item in value if not self._is_private(item, key, is_words)]
        if isinstance(value, str) and is_words:  # a template is needed, whatever is in it
            return SECRET.sub(REMOVED, value)
        if not isinstance(value, dict):
            return value
        kept = {}
        is_words |= len(value) >= FEWEST_WORDS and all(isinstance(item, int) for item in value.values())
        for name, item in value.items():
            inner = str(name)
            is_named_so = (TEXT_KEY if isinstance(item, str) else WORDS_KEY).search(inner) is not None
            is_inner_words = (is_words or is_named_so) and not LOCATION_KEY.search(inner)
            if not is_words and isinstance(item, int) and re.search("passw", inner, re.IGNORECASE):
                continue
            if not self._is_private(name, "", is_words) and not self._is_private(item, inner, is_inner_words):
                kept[name] = self._kept(item, inner, is_inner_words)
        return kept

    def _is_private(self, value: Any, key: str, is_words: bool) -> bool:
        if not isinstance(value, str) or not value:
            return False
        if key in NAME_KEYS:  # a relative path looks just like a Hub id
            return True
        if SECRET_KEY.search(key) and not PLACEHOLDER.fullmatch(value):
            return True
        if key.lower() in ("token", "key") and OPAQUE.fullmatch(value):
            return True
        if is_words or self._is_needed(value):
            return is_words and BUCKET.fullmatch(value) is not None
        is_path = value.startswith("/") or ("/" in value and key.lower().endswith("dir"))
        return bool(LOCATION.search(value) or (is_path and LOCATION_KEY.search(key)))

    def _is_needed(self, text: str) -> bool:
        return posixpath.normpath(text) in self._needed


def _is_structured(text: str) -> bool:
    return text.lstrip().startswith(("{", "["))


def _without_training_files(content: bytes) -> bytes:
    """A SentencePiece model records the text that it was trained on, and where it was saved."""
    with suppress(DecodeError):
        return without_fields(content, TRAINER_SPEC, TRAINING_FILES)
    return content
