"""Conversations as people keep them: OpenAI's messages, ShareGPT's turns, or a prompt and its answer in columns."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeGuard

from pipeline.data.cells import parsed
from pipeline.data.records import ANSWER, CONTENT, CONTEXT, HISTORY, ROW_LIMIT, SYSTEM, TOOLS, Record, plain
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
    content, answer = record[CONTENT], record.get(ANSWER)
    if _are_turns(content):
        messages, as_text = [_message(turn, where) for turn in content], None
        if messages[-1]["role"] == "assistant" and not _are_turns(answer):
            answer = None  # it is complete, so that column is about something else
    elif ANSWER in record:
        prompt = "\n\n".join(filter(None, (_text(record.get(role), where) for role in (CONTENT, CONTEXT))))
        if not prompt and not answer:
            return None
        messages = [*_history(record.get(HISTORY), where), {"role": "user", "content": prompt}]
        as_text = None if _are_turns(answer) else _joined([*map(text_of, messages), _text(answer, where)])
    else:
        return None
    if _are_turns(answer):  # it may be the whole conversation
        replies = [_message(turn, where) for turn in answer]
        messages = replies if messages[-1] in replies else messages + replies
    elif reply := _text(answer, where):
        messages.append({"role": "assistant", "content": reply})
    if isinstance(system := record.get(SYSTEM), str) and system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    if sum(len(text_of(message)) for message in messages) > ROW_LIMIT:
        raise InputError(f"{where} is over {ROW_LIMIT:,} long. Split it into shorter rows.")
    return Conversation(messages, _listed(record.get(TOOLS), where) or None, as_text)


def _listed(value: Any, where: str) -> Any:
    return parsed(value, where) if isinstance(value, str) and value.strip() else value


def _history(value: Any, where: str) -> list[Message]:
    """Alpaca's earlier exchanges, each a question and its answer."""
    if _are_turns(pairs := _listed(value, where) or []):
        return [_message(turn, where) for turn in pairs]
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InputError(f"{where} has a history that is not a list of questions with their answers. Correct it.")
    turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": _text(words, where)} for role, words in turns]


def _joined(texts: list[str]) -> str:
    """With a line between two that would otherwise run into one word."""
    joined = texts[:1]
    for before, after in pairwise(texts):
        joined += [after] if before[-1:].isspace() or after[:1].isspace() else ["\n", after]
    return "".join(joined)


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
