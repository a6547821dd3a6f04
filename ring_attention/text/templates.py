"""A tokenizer's chat template: the forms of message that it takes, and how it ends an answer.

Templates do not declare these, and most write a form that they do not take as Python's `repr`, or
not at all. So each form is tried once, in a short chat whose texts are marks to look for.
"""

import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from ring_attention.text.files import Note
from ring_attention.text.formats import Conversation, Message, from_json

OTHER_TEMPLATE = "save the tokenizer with another chat_template"
_MARK, _SECOND_MARK, _KEY = "Zq0qZ", "Zq1qZ", "ZqkeyqZ"
_MARKS = re.compile(r"Zq(\d+)qZ")
_CALL_ID = "call00000"  # Mistral's templates want nine letters or digits.
_TEXT_PARTS = ("text", "input_text", "output_text")


class ChatTemplate:
    def __init__(self, tokenizer: Any, note: Note) -> None:
        self.tokenizer, self._note = tokenizer, note
        self._trials: dict[str, str] = {}

    def render(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        from jinja2 import TemplateError

        if not self.tokenizer.chat_template:
            raise ValueError("It is a chat, and the tokenizer has no chat_template. Add one.")
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompting
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"The chat template refuses it: {error}. Mend or remove it.") from None

    def adapt(self, message: Message) -> Message:
        """`message` in a form that the template takes. One that is so already stays as it is."""
        if message.get("content") not in (None, ""):
            message = {**message, "content": self._content(message["role"], message["content"])}
        return self._with_calls(message) if "tool_calls" in message else message

    def check_written(self, chat: Conversation, answers: list[int]) -> None:
        """Raise unless each text and call is written by the time of the next of `answers`."""
        owners: list[tuple[int, str]] = []

        def mark(index: int, what: str) -> str:
            owners.append((index, what))
            return f"Zq{len(owners) - 1}qZ"

        marked = [dict(message) for message in chat.messages]
        for index, message in enumerate(marked):
            content = message.get("content")
            if isinstance(content, str) and content.strip():
                message["content"] = mark(index, "text")
            elif content and _is_parts(content):
                message["content"] = [_part(mark(index, "text"))]
            elif content and not isinstance(content, str):
                message["content"] = {_KEY: mark(index, "text")}
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [
                    {**call, "function": {**call["function"], "name": mark(index, "tool call")}}
                    for call in calls
                ]

        written = set(_MARKS.findall(self.render(marked, chat.tools)))
        for number, (index, what) in enumerate(owners):
            if str(number) not in written:  # A template may leave out what is long past.
                end = next(answer for answer in answers if answer >= index) + 1
                written.update(_MARKS.findall(self.render(marked[:end], chat.tools)))
            if str(number) not in written:
                raise ValueError(
                    f"The chat template leaves out the {what} of message {index + 1}, from the "
                    f"role {marked[index]['role']!r}. Move or remove that, or {OTHER_TEMPLATE}."
                )

    @cached_property
    def ends_answers(self) -> bool:
        """False if it writes nothing after an answer, so that the next role's marker stops one."""
        question, answer = self._exchange()
        text = self._try([question, {**answer, "content": self._plain(_MARK)}])
        if _MARK not in text:
            raise ValueError(f"The chat template writes no plain answer. Please {OTHER_TEMPLATE}.")
        ending = text.rpartition(_MARK)[2].strip()
        if ending and not self.special_token.search(ending):
            self._note(
                f"The chat template ends an answer with {ending!r}, which holds no special token. "
                "To stop generating there, pass it among the stop_strings."
            )
        return bool(ending)

    def next_marker(self, answer: Message) -> str:
        """The special token that opens the turn after `answer`, with any blanks before it."""
        question, plain = self._exchange()
        chat = self._tool_chat() if "tool_calls" in answer else [question, plain, question]
        before, after = self._try(chat[:2]), self._try(chat[:3])
        # The answer may be written otherwise once a turn follows, but it ends in the same way.
        ending = before[-len(_MARK) :]
        found = self.special_token.match(after, after.rfind(ending) + len(ending))
        if not before or ending not in after or not found:
            raise ValueError(
                "The chat template ends an answer with no stop token, so the model would not learn "
                "to stop. Add {{ eos_token }} after an answer in the tokenizer's chat_template."
            )
        return found[0]

    @cached_property
    def special_token(self) -> re.Pattern[str]:
        """Matches one of the tokenizer's added tokens, with any blanks before it."""
        tokens = sorted(filter(str.strip, self.tokenizer.get_added_vocab()), key=len, reverse=True)
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, tokens)) or '(?!)'})")

    def _content(self, role: str, content: Any) -> Any:
        if isinstance(content, str):
            return self._plain(content)
        if not _is_parts(content) or (role == "tool" and not content):  # A tool's result, say.
            text = self._try_content(role, {_KEY: _MARK})
            if isinstance(content, dict | list) and _MARK in text and repr(_KEY) not in text:
                return content
            return self._plain(json.dumps(content, ensure_ascii=False, default=str))
        parts = [_part(x.get("text")) if x["type"] in _TEXT_PARTS else x for x in content]
        for part in parts:
            kind = part["type"]
            if not isinstance(part.get(kind), str) or (
                kind != "text" and not self._takes_parts(role, kind)
            ):
                raise ValueError(
                    f"It has a part of the type {kind!r}, with no text for the chat template. Only "
                    "text is learnt, so remove that part."
                )
        if self._takes_parts(role, "text"):
            return parts
        return self._plain("".join(part[part["type"]] for part in parts))

    def _takes_parts(self, role: str, kind: str) -> bool:
        parts = [{"type": kind, kind: _MARK, "note": _KEY}, _part(_SECOND_MARK)]
        text = self._try_content(role, parts)
        return _MARK in text and _SECOND_MARK in text and _KEY not in text

    def _plain(self, text: str) -> Any:
        return [_part(text)] if self._needs_parts else text

    @cached_property
    def _needs_parts(self) -> bool:
        """The templates of some vision models write no content that is a string."""
        as_string, as_parts = ([{"role": "user", "content": x}] for x in (_MARK, [_part(_MARK)]))
        return _MARK not in self._try(as_string) and _MARK in self._try(as_parts)

    def _with_calls(self, message: Message) -> Message:
        """Templates differ on what stands for no content, and on arguments as object or string."""
        given = {"content": message["content"]} if "content" in message else {}
        if message.get("content"):
            contents = [{"content": self._plain("Text")}]
        else:
            contents = [given, {"content": ""}, {"content": None}]
        content = next((x for x in contents if self._argument_types(x)), None)
        if content is None:
            beside = " beside a text" if message.get("content") else ""
            raise ValueError(
                f"The chat template does not write a tool call{beside}. Remove the chats that have "
                f"one, or {OTHER_TEMPLATE}."
            )
        types, calls = self._argument_types(content), []
        for call in message["tool_calls"]:
            arguments = call["function"].get("arguments")
            parsed = from_json(arguments, "tool call's arguments") or {}
            if not isinstance(parsed, dict):
                raise ValueError(f"A tool call has the arguments {parsed!r:.80}. Pass an object.")
            if type(arguments) not in types:
                arguments = parsed if dict in types else json.dumps(parsed, ensure_ascii=False)
            calls.append({**call, "function": {**call["function"], "arguments": arguments}})
        return {**message, **(given if message.get("content") else content), "tool_calls": calls}

    def _argument_types(self, content: Message) -> list[type]:
        """Which of `dict` and `str` it writes rightly, in an answer that has `content`."""
        question, arguments = self._exchange()[0], {_KEY: _MARK}
        of_object, of_string = (
            self._try([question, {**_calling(x), **content}])
            for x in (arguments, json.dumps(arguments))
        )
        if "None" in of_object + of_string and "None" not in self._try(self._exchange()):
            return []
        if _MARK in of_object and repr(arguments) not in of_object:
            return [dict, str] if of_string == of_object else [dict]
        return [str] if json.dumps(arguments) in of_string else []

    def _exchange(self) -> list[Message]:
        return [
            {"role": "user", "content": self._plain("Question")},
            {"role": "assistant", "content": self._plain("Answer")},
        ]

    def _tool_chat(self) -> list[Message]:
        question, answer = self._exchange()
        result = {"role": "tool", "name": "f", "tool_call_id": _CALL_ID, "content": "Result"}
        return [question, self._with_calls(_calling({_KEY: "Value"})), result, answer]

    def _try_content(self, role: str, content: Any) -> str:
        """What the template writes of a short chat in which `role` says `content`."""
        chat = self._exchange()
        if role == "tool" and self._argument_types({"content": ""}):
            chat = self._tool_chat()
        elif role not in ("user", "assistant"):
            chat.insert(0, {"role": role})
        return self._try([{**x, "content": content} if x["role"] == role else x for x in chat])

    def _try(self, messages: list[Message]) -> str:
        """What the template writes of `messages`, or nothing if it refuses them."""
        key = json.dumps(messages)
        if key not in self._trials:
            self._trials[key] = ""
            for opening in ([], [{"role": "system", "content": "System"}]):  # Some require that.
                with suppress(ValueError):
                    self._trials[key] = self.render(opening + messages)
                    break
        return self._trials[key]


def _part(text: Any) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("type"), str) for part in content
    )


def _calling(arguments: Any) -> Message:
    call = {"type": "function", "id": _CALL_ID, "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}
