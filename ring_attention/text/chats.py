"""Tokens from a chat, or from a prompt and its completion, with labels on the answers."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from ring_attention.text.formats import Completion, Conversation, Message
from ring_attention.text.templates import OTHER_TEMPLATE, ChatTemplate

WINDOW = 8  # A long chat is written this many answers at a time.


class Chat(NamedTuple):
    ids: list[int]
    labelled: list[bool]


class _Answer(NamedTuple):
    message: Message
    start: int
    stop: int


class _Transcript(NamedTuple):
    """What the template writes up to the end of an answer, and where the answers are in it."""

    text: str
    answers: list[_Answer]


def tokenize_chat(template: ChatTemplate, chat: Conversation) -> Iterator[Chat]:
    """The conversation, with a label on what the chat template adds to the prompt for each answer.

    Some templates rewrite an answer once another turn follows, as Qwen3's drops its reasoning. Such
    an answer ends a `Chat` of its own, so that each is learnt as it will be generated.
    """
    learnt = [index for index in _answers(chat.messages) if _is_learnt(chat.messages[index])]
    if not learnt:
        return
    chat = chat._replace(messages=[template.adapt(x) for x in chat.messages[: learnt[-1] + 1]])
    template.check_written(chat, _answers(chat.messages))
    whole = _by_windows(template, chat)
    for transcript in [whole] if whole else _transcripts(template, chat, learnt):
        answers = [answer for answer in transcript.answers if _is_learnt(answer.message)]
        if not answers:
            continue
        text = transcript.text[: answers[-1].stop]
        if not template.ends_answers:
            text += template.next_marker(answers[-1].message)
            answers = [_with_marker(template, text, answer) for answer in answers]
        spans = [range(answer.start, answer.stop) for answer in answers]
        yield _label(template.tokenizer, text, spans, add_special_tokens=False)


def tokenize_as_given(template: ChatTemplate, chat: Conversation) -> Iterator[Chat]:
    """`tokenize_chat` for packing 1: no message is adapted or checked, and all answers count."""
    for text, answers in _transcripts(template, chat, _answers(chat.messages)):
        if spans := [range(answer.start, answer.stop) for answer in answers]:
            yield _label(template.tokenizer, text, spans, add_special_tokens=False)


def tokenize_completion(tokenizer: Any, pair: Completion) -> Chat:
    """Both texts and the end-of-text token, with no labels on the prompt."""
    if (end := tokenizer.eos_token_id) is None:
        raise ValueError("It is a completion, and the tokenizer has no eos_token. Add one.")
    text = pair.prompt + pair.completion
    chat = _label(tokenizer, text, [range(len(pair.prompt), len(text))], add_special_tokens=True)
    count = len(chat.ids) - (chat.ids[-1:] == [end])
    return Chat([*chat.ids[:count], end], [*chat.labelled[:count], True])


def _answers(messages: list[Message]) -> list[int]:
    """Nothing prompts an opening greeting, so that is no answer."""
    return [index for index, x in enumerate(messages) if index and x["role"] == "assistant"]


def _is_learnt(answer: Message) -> bool:
    return answer.get("weight") != 0


def _transcripts(
    template: ChatTemplate, chat: Conversation, indices: list[int]
) -> Iterator[_Transcript]:
    """Write the chat up to each of `indices`. A transcript ends where the next would change it."""

    def render(count: int, prompting: bool = False) -> str:
        return template.render(chat.messages[:count], chat.tools, prompting)

    text, answers = "", list[_Answer]()
    for index in indices:
        prompt, answered = render(index, prompting=True), render(index + 1)
        if not answered.startswith(text):
            yield _Transcript(text, answers)
            answers = []
        start = _shared_length(prompt, answered)
        if start < len(prompt) and start < _shared_length(prompt, render(index)):
            raise ValueError(
                "The chat template changes the prompt once it is answered, so the answer cannot be "
                f"told from it. Please {OTHER_TEMPLATE}."
            )
        text = answered
        answers.append(_Answer(chat.messages[index], start, len(answered)))
    yield _Transcript(text, answers)


def _by_windows(template: ChatTemplate, chat: Conversation) -> _Transcript | None:
    """A long chat's one transcript in linear time, or `None` if the template does not allow that.

    Each window of answers is written after the chat's first prompt, and begins with the last answer
    of the window before. What the windows add must make up the text of the whole chat.
    """
    indices = _answers(chat.messages)
    if len(indices) <= 2 * WINDOW:
        return None
    whole, length, answers = template.render(chat.messages, chat.tools), 0, list[_Answer]()
    for first in range(0, len(indices) - 1, WINDOW):
        window = indices[first : first + WINDOW + 1]
        messages = chat.messages[: indices[0]] + chat.messages[window[0] : window[-1] + 1]
        parts = _transcripts(template, chat._replace(messages=messages), _answers(messages))
        try:
            part, *others = islice(parts, 2)
        except ValueError:  # The template may object to the turns that were left out.
            return None
        known = part.answers[0].stop if first else 0
        if others or not whole.startswith(part.text[known:], length):
            return None
        shift = length - known
        for answer in part.answers[1:] if first else part.answers:
            answers.append(_Answer(answer.message, answer.start + shift, answer.stop + shift))
        length = len(part.text) + shift
    return _Transcript(whole, answers) if length == len(whole) else None


def _with_marker(template: ChatTemplate, text: str, answer: _Answer) -> _Answer:
    """`answer` and the next role's marker, which is what stops it."""
    if not (marker := template.special_token.match(text, answer.stop)):
        raise ValueError(
            f"The chat template ends one of its answers with no stop token. Remove the turn after "
            f"{text[answer.start : answer.stop]!r:.80}, or {OTHER_TEMPLATE}."
        )
    return answer._replace(stop=marker.end())


def _shared_length(prompt: str, other: str) -> int:
    """How many characters both begin with."""
    if other.startswith(prompt):
        return len(prompt)
    return next(
        (i for i, (a, b) in enumerate(zip(prompt, other, strict=False)) if a != b), len(other)
    )


def _label(tokenizer: Any, text: str, answers: list[range], add_special_tokens: bool) -> Chat:
    """A token is labelled if it ends in an answer."""
    tokens = tokenizer(
        text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
    )
    if "offset_mapping" not in tokens:
        raise ValueError(
            "Chats need a tokenizer that gives offsets. Use one with a tokenizer.json."
        )
    in_answer = bytearray(len(text))
    for answer in answers:
        in_answer[answer.start : answer.stop] = b"\1" * len(answer)
    ends = (max(start, end - 1) for start, end in tokens.offset_mapping)
    return Chat(tokens.input_ids, [any(in_answer[end : end + 1]) for end in ends])
