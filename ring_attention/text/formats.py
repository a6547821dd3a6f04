"""What a record's fields mean: `FORMATS` has a row for each way in which data sets name them."""

import json
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

Message = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_SHAREGPT_ROLES = {
    **{role: role for role in _ROLES},
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Any = None


class Completion(NamedTuple):
    """Two texts that are joined with no template. Only the second is learnt."""

    prompt: str
    completion: str


Document = str | Conversation | Completion


class Format(NamedTuple):
    required: tuple[str, ...]
    optional: tuple[str, ...]
    read: Callable[..., Document]  # It takes the required fields, and then the optional ones.


def formats_for(column: str | None) -> list[Format]:
    """The formats to try on each record, if `column` is the field that the user has named."""
    if column is None:
        return FORMATS
    named = [row for row in FORMATS if row.required == (column,)]
    return named or [Format((column,), ("tools",), _text_or_chat)]


def read_document(fields: Any, formats: list[Format]) -> Document:
    """The record in the first of `formats` whose fields it fills, or `""` if they are empty."""
    if not isinstance(fields, dict):
        raise ValueError('It is no object. Write, say: {"text": "..."}')
    present = [row for row in formats if all(name in fields for name in row.required)]
    if not present:
        wanted = " or ".join(" with ".join(map(repr, row.required)) for row in formats)
        raise ValueError(
            f"It has no {wanted}, only {list(fields)}. Rename its fields, name one to learn as it "
            "stands with --column, or read the file as plain text with --raw."
        )
    for row in present:
        if any(fields[name] not in (None, "") for name in row.required):
            values = [fields.get(name) for name in row.required + row.optional]
            document = row.read(*values)
            if found := _SURROGATE.search(json.dumps(document, ensure_ascii=False, default=str)):
                raise ValueError(f"It holds {found[0]!r}, half of a surrogate pair. Remove that.")
            return document
    return ""


def from_json(value: Any, name: str) -> Any:
    """Tables and APIs hold a nested value as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False) if value.strip() else None
    except (ValueError, RecursionError):
        raise ValueError(
            f"Its {name} are a string that is not JSON: {value!r:.80}. Write them with json.dumps."
        ) from None


def _chat(messages: Any, tools: Any) -> Conversation:
    return Conversation(_messages(messages), from_json(tools, "tools") or None)


def _text(value: Any, tools: Any) -> Document:
    return value if isinstance(value, str) else _chat(value, tools)


def _text_or_chat(value: Any, tools: Any) -> Document:
    """A field of the user's choice, where a string is a text unless it is the JSON of messages."""
    with suppress(ValueError):
        parsed = from_json(value, "messages")
        if parsed and isinstance(parsed, list) and all(map(_has_speaker, parsed)):
            value = parsed
    return _text(value, tools)


def _sharegpt(turns: Any, system: Any, tools: Any) -> Conversation:
    messages = _messages(turns)
    if messages and messages[0]["role"] != "system":
        messages = _system(system) + messages
    return _chat(messages, tools)


def _alpaca(instruction: Any, output: Any, given: Any, system: Any, history: Any) -> Document:
    if not _string(output, "output").strip():
        return ""
    exchanges = from_json(history, "earlier exchanges") or []
    if not isinstance(exchanges, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in exchanges
    ):
        raise ValueError(f'Its history is {history!r:.80}. Write [["question", "answer"], ...].')
    parts = _string(instruction, "instruction"), _string(given, "input")
    messages = _system(system)
    for question, answer in [*exchanges, ["\n\n".join(filter(None, parts)), output]]:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    return _chat(messages, None)


def _completion(prompt: Any, completion: Any, tools: Any) -> Document:
    prompt, completion = (_text_or_chat("" if x is None else x, None) for x in (prompt, completion))
    if isinstance(completion, str) and not completion.strip():
        return ""
    if isinstance(prompt, str) and isinstance(completion, str):
        return Completion(prompt, completion)
    if isinstance(prompt, Conversation) and isinstance(completion, Conversation):
        context = [{**message, "weight": 0} for message in prompt.messages]
        return _chat(context + completion.messages, tools)
    raise ValueError("Only one of its prompt and completion is a string. Make both alike.")


# The first row that fits a record counts. Checkpoints depend on that order, so add rows last.
FORMATS = [
    Format(("messages",), ("tools",), _chat),
    Format(("text",), ("tools",), _text),
    Format(("conversations",), ("system", "tools"), _sharegpt),
    Format(("instruction", "output"), ("input", "system", "history"), _alpaca),
    Format(("prompt", "completion"), ("tools",), _completion),
]


def _string(value: Any, name: str) -> str:
    if value is not None and not isinstance(value, str):
        raise ValueError(f"Its {name} is {value!r:.80}. Pass a string.")
    return value or ""


def _system(text: Any) -> list[Message]:
    return [{"role": "system", "content": text}] if _string(text, "system") else []


def _has_speaker(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role", value.get("from")), str)


def _messages(value: Any) -> list[Message]:
    messages = from_json(value, "messages")
    if not isinstance(messages, list) or not all(map(_has_speaker, messages)):
        raise ValueError(
            f"It holds {value!r:.80}. Pass a string as the text, or a list of messages such as "
            '{"role": "user", "content": "..."}.'
        )
    return [_message(turn if "role" in turn else _from_sharegpt(turn)) for turn in messages]


def _from_sharegpt(turn: dict[str, Any]) -> Message:
    message = dict(turn)
    speaker, value = message.pop("from"), message.pop("value", None)
    if speaker not in _SHAREGPT_ROLES:
        raise ValueError(f"It has a turn from {speaker!r}. Write one of {list(_SHAREGPT_ROLES)}.")
    message["role"] = _SHAREGPT_ROLES[speaker]
    return {**message, "tool_calls" if speaker == "function_call" else "content": value}


def _message(given: Message) -> Message:
    """A checked copy, with any calls as a list in OpenAI's form."""
    message = dict(given)
    _check_role(message["role"])
    if message.get("weight") not in (None, 0, 1):
        raise ValueError(f"It has the weight {message['weight']!r}. Write 0 or 1.")
    calls, older_call = message.pop("tool_calls", None), message.pop("function_call", None)
    if calls := from_json(calls or older_call, "tool calls"):
        message["tool_calls"] = [_call(x) for x in (calls if isinstance(calls, list) else [calls])]
    elif message.get("content") is None:  # A template would write the word None.
        raise ValueError(f"It has a message with no content: {given!r:.80}. Mend or remove it.")
    return message


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(
            f"It has the tool call {call!r:.80}. Write, say: "
            '{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}'
        )
    return {"type": "function", **call, "function": function}


def _check_role(role: str) -> None:
    """Many templates write any role as it is, and a misspelt assistant would get no labels."""
    meant = unicodedata.normalize("NFKC", role).lower().strip(" .:")
    if meant != role and meant in _ROLES:
        raise ValueError(f"It has the role {role!r}. Write {meant!r}.")
