"""Conversations as people keep them: OpenAI's messages, ShareGPT's turns, or a prompt and its answer in columns."""

from dataclasses import dataclass
from typing import Any, TypeGuard

from pipeline.data.records import ANSWER, CONTENT, CONTEXT, ROW_LIMIT, SYSTEM, TOOLS, Record, plain
from shards.errors import InputError

SPEAKERS = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
type Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    as_text: str | None = None  # of a prompt and its answer, for a model that has no template


def conversation_in(record: Record, where: str) -> Conversation | None:
    """None if the record holds plain text or token ids."""
    content, answer, as_text = record[CONTENT], record.get(ANSWER), None
    if ANSWER in record and not _are_turns(content):
        parts = [_text(record.get(role), where) for role in (CONTENT, CONTEXT)]
        prompt, answer = "\n\n".join(filter(None, parts)), answer if _are_turns(answer) else _text(answer, where)
        if not prompt and not answer:
            return None
        content = [{"role": "user", "content": prompt}]
        if isinstance(answer, str):
            is_spaced = prompt[-1:].isspace() or answer[:1].isspace()
            as_text = prompt + answer if is_spaced else f"{prompt}\n{answer}"
    if not _are_turns(content):
        return None
    messages = [_message(turn, where) for turn in content]
    if _are_turns(answer):
        replies = [_message(turn, where) for turn in answer]
        messages = replies if replies[: len(messages)] == messages else messages + replies
    elif answer:
        messages.append({"role": "assistant", "content": _text(answer, where)})
    if isinstance(system := record.get(SYSTEM), str) and system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    if sum(len(text_of(message)) for message in messages) > ROW_LIMIT:
        raise InputError(f"{where} is over {ROW_LIMIT:,} long. Split it into shorter rows.")
    return Conversation(messages, record.get(TOOLS) or None, as_text)


def text_of(message: Message) -> str:
    """Its content, which may be in parts, without any pictures or sounds."""
    content = message.get("content")
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    texts = (part.get("text") if isinstance(part, dict) else part for part in content)
    return "\n".join(text for text in texts if isinstance(text, str))


def _are_turns(value: Any) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _text(value: Any, where: str) -> str:
    if isinstance(value, list | dict):
        raise InputError(f"{where} has a prompt or an answer that is neither text nor messages. Pass --column NAME.")
    return "" if value is None else str(value)


def _message(turn: Any, where: str) -> Message:
    # Tables fill the keys that only some messages have with nulls, which templates would take as present.
    entries = turn.items() if isinstance(turn, dict) else ()
    message = {plain(str(key)): value for key, value in entries if value is not None or key == "content"}
    if "role" not in message and isinstance(message.get("from"), str) and "value" in message:
        speaker = plain(message.pop("from"))
        message |= {"role": SPEAKERS.get(speaker, speaker), "content": message.pop("value")}
    if not isinstance(message.get("role"), str) or message.keys().isdisjoint(
        ("content", "tool_calls", "function_call")
    ):
        raise InputError(f"{where} has a message without a role and a content. Give each both.")
    return message
