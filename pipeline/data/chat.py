"""Render conversations with the model's own chat template, in a sandbox, since the template is a downloaded program."""

import json
import re
from datetime import date
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.models.source import Source
from shards.errors import InputError

TEMPLATE_FILE = "chat_template.jinja"
# Some templates print today's date, which would make each day's job a new one.
FIXED_DAY = date(2025, 1, 1)


class ChatTemplate:
    def __init__(self, source: Source) -> None:
        config = source.config("tokenizer_config.json")
        text = _template_text(source)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        tokens = {name: value for name, value in config.items() if name.endswith("_token") and value}
        names = {name: value["content"] if isinstance(value, dict) else value for name, value in tokens.items()}
        names |= {"raise_exception": _refuse, "strftime_now": FIXED_DAY.strftime, "add_generation_prompt": False}
        try:
            # `generation` only marks the assistant's turns for training.
            self._template = environment.from_string(re.sub(r"({%-?\s*)(end)?generation(\s*-?%})", _as_if, text), names)
        except jinja2.TemplateError as error:
            raise InputError(f"The model's chat template is not valid ({error}). Correct it, or pass text.") from None

    def render(self, messages: list[dict[str, Any]], where: str) -> str:
        if not all(isinstance(message, dict) and {"role", "content"} <= message.keys() for message in messages):
            raise InputError(f"{where} has a message without a role and a content. Give each both.")
        try:
            # Arrow fills the keys that only some messages have with nulls, which templates would take as present.
            turns = [{key: value for key, value in turn.items() if value is not None} for turn in messages]
            return self._template.render(messages=turns)
        except Exception as error:  # a template can raise anything
            raise InputError(f"{where} is refused by the chat template ({error}). Correct or remove it.") from None


def _template_text(source: Source) -> str:
    try:
        text = source.companions.get(TEMPLATE_FILE, b"").decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{source.folder.label(TEMPLATE_FILE)} is not UTF-8 text. Save it again as UTF-8.") from None
    for name in ("chat_template.json", "tokenizer_config.json"):
        text = text or source.config(name).get("chat_template") or ""
    if isinstance(text, list):
        text = next((entry["template"] for entry in text if entry.get("name") == "default"), "")
    if not text:
        raise InputError(f"The data holds conversations, but {source.folder.label()} has no chat template. Add it.")
    return text


def _as_if(match: re.Match[str]) -> str:
    return f"{match[1]}{'endif' if match[2] else 'if true'}{match[3]}"


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
