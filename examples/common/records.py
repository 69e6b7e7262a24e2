"""JSON Lines in which each line has a `text`, or the `messages` of a conversation."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError

_KEYS = {"text", "messages"}
_USUAL_ROLES = "system", "developer", "user", "assistant", "tool"


class Record(NamedTuple):
    place: str  # the file and the line
    text: str  # for a conversation, its turns as "role: content"
    messages: list[dict[str, Any]] | None = None
    tools: Any = None


def is_json_lines(path: Path, content: bytes) -> bool:
    """By its name, or else if most lines hold objects and one of the first two is a record."""
    start = content.lstrip()
    whole = _loads(start) if start.startswith(b"[") else None
    if isinstance(whole, list) and any(map(_is_record, whole[:1])):
        raise ValueError(f"{path} is one JSON array; put each record on a line of its own")
    if path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson")):
        return True
    if not start.startswith(b"{"):
        return False
    lines = [line for line in map(bytes.strip, start.split(b"\n")) if line]
    is_mostly_objects = 2 * sum(line.startswith(b"{") for line in lines) > len(lines)
    return is_mostly_objects and any(_is_record(_loads(line)) for line in lines[:2])


def _loads(content: bytes) -> object:
    try:
        return json.loads(content.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def _is_record(value: object) -> bool:
    return isinstance(value, dict) and bool(_KEYS & value.keys())


def parse(path: Path, content: bytes) -> list[Record]:
    """Empty lines and empty texts are passed over."""
    found = []
    for number, line in enumerate(content.split(b"\n"), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            record = _record(place, json.loads(line.decode("utf-8-sig")))
            record.text.encode()  # JSON can spell half of a surrogate pair
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{place}, column {error.colno}: {error.msg}; each line must be one JSON object"
            ) from error
        except UnicodeError as error:
            raise ValueError(f"{place}: {error}; save it as UTF-8") from error
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {error}") from error
        if record.text.strip():
            found.append(record)
    if not found:
        raise ValueError(f"{path} has only empty texts")
    return found


def _record(place: str, value: object) -> Record:
    """A table's export gives the field that a row lacks as null. With both, `messages` counts."""
    if not isinstance(value, dict):
        raise ValueError(f'expected an object with "text" or "messages", got {value!r:.40}')
    if not _is_record(value):
        raise ValueError(f'expected the key "text" or "messages", got {list(value)}')
    if value.get("messages") is None and "text" in value:
        if not isinstance(value["text"], str):
            raise ValueError(f'"text" must be a string, got {json.dumps(value["text"]):.40}')
        return Record(place, value["text"])
    given = value["messages"]
    if not isinstance(given, list) or not given:
        raise ValueError(f'"messages" must be a list of one or more, got {json.dumps(given):.40}')
    messages = [_message(number, each) for number, each in enumerate(given, 1)]
    return Record(place, "\n".join(map(_turn, messages)), messages, value.get("tools"))


def _message(number: int, given: object) -> dict[str, Any]:
    """With its content as one string, which every chat template takes."""
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise ValueError(f'message {number} needs a "role" and a "content", got {given!r:.60}')
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content", "" if message.get("tool_calls") else None)
    parts: list[Any] = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise ValueError(f'message {number} needs text as "content", got {json.dumps(content):.60}')
    return message | {"content": "".join(part["text"] for part in parts)}


def _turn(message: dict[str, Any]) -> str:
    calls = (
        json.dumps(message["tool_calls"], ensure_ascii=False) if message.get("tool_calls") else ""
    )
    return f"{message['role']}: {message['content']}{calls}"


def tokens_of(record: Record, tokenizer: Any) -> list[int]:
    """A conversation goes through the chat template, if there is one, which also marks its end.
    Anything else gets the tokenizer's marks for a document, or else an empty line after it."""
    if record.messages and tokenizer.chat_template:
        try:
            text = tokenizer.apply_chat_template(record.messages, record.tools, tokenize=False)
        except (TemplateError, TypeError, ValueError) as error:
            raise ValueError(f"{record.place}: the chat template refuses it: {error}") from error
        # Many templates pass over a role that they do not know.
        for role, content in ((each["role"], each["content"]) for each in record.messages):
            if role not in _USUAL_ROLES and content.strip() not in text:
                raise ValueError(
                    f"{record.place}: the chat template leaves out the role {role!r}; the usual "
                    f"ones are {', '.join(_USUAL_ROLES)}"
                )
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    if (end := tokenizer.eos_token_id) is None:
        return tokenizer(f"{record.text}\n\n", verbose=False).input_ids
    ids = tokenizer(record.text, verbose=False).input_ids
    return ids if ids[-1:] == [end] else [*ids, end]
