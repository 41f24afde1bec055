"""Render conversations with the model's own chat template, in a sandbox, since the template is a downloaded program."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range

from pipeline.data.conversations import Conversation, Message, text_of
from pipeline.data.records import ROW_LIMIT
from pipeline.models.source import Source
from shards.errors import InputError

TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
# Some templates print today's date, which would make each day's job a new one.
FIXED_DAY = date(2025, 1, 1)
LONGEST_TEXT = 2 * ROW_LIMIT
MOST_STEPS = 10**6  # of all the ranges in one rendering


class ChatTemplate:
    def __init__(self, source: Source) -> None:
        self._label = source.folder.label()
        config = source.config("tokenizer_config.json")
        special = source.config("special_tokens_map.json") | {key: value for key, value in config.items() if value}
        tokens = {name: value for name, value in special.items() if name.endswith("_token")}
        names = {name: value.get("content") if isinstance(value, dict) else value for name, value in tokens.items()}
        names |= {"raise_exception": _refuse, "strftime_now": FIXED_DAY.strftime, "add_generation_prompt": False}
        self._sandbox = _Sandbox()
        try:
            self._templates = {
                # `generation` only marks the assistant's turns for training.
                name: self._sandbox.from_string(re.sub(r"({%-?\s*)(end)?generation(\s*-?%})", _as_if, text), names)
                for name, text in _template_texts(source).items()
            }
        except (jinja2.TemplateError, RecursionError) as error:
            raise InputError(f"The model's chat template is not valid ({error}). Correct it, or pass text.") from None

    @property
    def exists(self) -> bool:
        return "default" in self._templates

    def render(self, conversation: Conversation, where: str) -> str:
        """As transformers does. But where that would lose or garble the words, the turns take the template's form."""
        if not self.exists:
            raise InputError(f"The data holds conversations, but {self._label} has no chat template. Add it.")
        template = self._templates.get("tool_use" if conversation.tools else "default", self._templates["default"])
        texts, errors = [], []
        for messages in _forms(conversation.messages):
            try:
                texts.append(self._rendered(template, messages, conversation.tools))
            except Exception as error:  # a template can raise anything
                errors.append(error)
                continue
            if _is_faithful(texts[-1], messages):
                return texts[-1]
        if not texts or isinstance(next(iter(errors), None), jinja2.sandbox.SecurityError):
            raise InputError(f"{where} is refused by the chat template ({errors[0]}). Correct or remove it.")
        return texts[0]

    def _rendered(self, template: jinja2.Template, messages: list[Message], tools: list[Any] | None) -> str:
        pieces, length, self._sandbox.steps = [], 0, 0
        for piece in template.generate(messages=messages, tools=tools, documents=None):
            pieces.append(piece)
            if (length := length + len(piece)) > LONGEST_TEXT:
                _refuse(f"it gives over {LONGEST_TEXT:,} characters")
        return "".join(pieces)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's own keeps a template from Python. This also stops the plain ways to use up memory or time."""

    intercepted_binops = frozenset(["*", "**"])

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        self.globals["range"], self.steps = self._range, 0

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        left_size, right_size = (
            abs(value) if isinstance(value, int | float) else len(value) for value in (left, right)
        )
        if left_size * right_size > (LONGEST_TEXT if operator == "*" else 1000):
            _refuse(f"its {operator} gives too large a value")
        return super().call_binop(context, operator, left, right)

    def _range(self, *bounds: int) -> range:
        steps = safe_range(*bounds)
        self.steps += len(steps)
        if self.steps > MOST_STEPS:
            _refuse(f"it loops over {MOST_STEPS:,} times")
        return steps


def _forms(messages: list[Message]) -> Iterator[list[Message]]:
    """As they are; with each content as one text; and with each in parts."""
    yield messages
    yield [_with_arguments(message) | {"content": text_of(message)} for message in messages]
    yield [_with_arguments(message) | {"content": [{"type": "text", "text": text_of(message)}]} for message in messages]


def _with_arguments(message: Message) -> Message:
    """OpenAI keeps a call's arguments as JSON text, and some templates go through their keys."""
    with suppress(KeyError, TypeError, ValueError):
        functions = [call["function"] for call in message["tool_calls"]]
        parsed = [function | {"arguments": json.loads(function["arguments"])} for function in functions]
        calls = zip(message["tool_calls"], parsed, strict=True)
        return message | {"tool_calls": [call | {"function": function} for call, function in calls]}
    return message


def _is_faithful(text: str, messages: list[Message]) -> bool:
    """Whether it has the users' words, and no list of parts as Python prints it."""
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    if any(str(content) in text for content in contents if content):
        return False
    users = (text_of(message) for message in messages if message["role"] == "user")
    return all(words.strip().partition("\n")[0] in text for words in users)


def _template_texts(source: Source) -> dict[str, str]:
    """By their names in transformers."""
    configs = (source.config(name).get("chat_template") for name in ("chat_template.json", "tokenizer_config.json"))
    listed: Any = next(filter(None, configs), [])
    entries = listed if isinstance(listed, list) else [{"name": "default", "template": listed}]
    texts = {entry.get("name"): entry.get("template") for entry in entries if isinstance(entry, dict)}
    for name, file in TEMPLATE_FILES.items():
        attachment = source.attachments.get(file)
        content = attachment.folder.read(file) if attachment else source.companions.get(file, b"")
        try:
            texts[name] = content.decode("utf-8-sig") or texts.get(name)
        except UnicodeDecodeError:
            raise InputError(f"{source.folder.label(file)} is not UTF-8 text. Save it again as UTF-8.") from None
    return {name: text for name in TEMPLATE_FILES if isinstance(text := texts[name], str) and text}


def _as_if(match: re.Match[str]) -> str:
    return f"{match[1]}{'endif' if match[2] else 'if true'}{match[3]}"


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
