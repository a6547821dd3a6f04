"""Tokens from a text of any size, and from a chat, with labels on the assistant's turns."""

import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

# A tokenizer needs over a hundred bytes for each character that it is given at once.
PIECE = 2**16
OVERLAP = 2**12
_ROLES = ("system", "user", "assistant", "tool")


class Chat(NamedTuple):
    ids: list[int]
    labelled: list[bool]


def tokenize_text(tokenizer: Any, blocks: Iterable[str]) -> Iterator[list[int]]:
    """`tokenizer("".join(blocks)).input_ids`, in parts.

    Each piece is tokenized after the end of the text before it. Where both tokenizations of that
    overlap have fallen into step, the new one takes over. Until they do, the text is kept.
    """

    def encode(text: str) -> list[int]:
        return tokenizer(text, verbose=False).input_ids

    pieces = (block[i : i + PIECE] for block in blocks for i in range(0, len(block), PIECE))
    text = next(pieces, "")
    ids, given = encode(text), 0  # The first `given` of `ids` have been yielded.
    for piece in pieces:
        overlap = text[-OVERLAP:]
        alone, continued = encode(overlap), encode(overlap + piece)
        held = len(alone) // 4  # The piece may yet change so many of the last tokens.
        in_step = held and ids[-2 * held :] == alone[-2 * held :]
        if in_step and continued[: len(alone) - held] == alone[:-held] and given < len(ids) - held:
            yield ids[given:-held]
            text, ids, given = overlap + piece, continued, len(alone) - held
        else:
            text += piece
            ids = encode(text)
    yield ids[given:]


def tokenize_chat(tokenizer: Any, messages: list[Any], tools: Any = None) -> Iterator[Chat]:
    """The conversation, with a label on what the chat template adds to the prompt for each answer.

    Some templates rewrite an answer once another turn follows, as Qwen3's drops its reasoning. Such
    an answer ends a `Chat` of its own, so that each is learnt as it will be generated.
    """
    from jinja2 import TemplateError

    def render(count: int, prompting: bool = False) -> str:
        try:
            return tokenizer.apply_chat_template(
                messages[:count], tools=tools, tokenize=False, add_generation_prompt=prompting
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"The chat template refuses it: {error}. Mend or remove it.") from None

    text, answers = "", list[range]()
    for index, message in enumerate(messages):
        _check_role(message["role"])
        if message["role"] != "assistant" or index == 0:  # Nothing prompts an opening greeting.
            continue
        prompt, answered = render(index, prompting=True), render(index + 1)
        if not answered.startswith(text):
            yield _label(tokenizer, text, answers)
            answers = []
        start = _shared_length(prompt, answered)
        if start < len(prompt) and start < _shared_length(prompt, render(index)):
            raise ValueError(
                "The chat template changes the prompt once it is answered, so the answer cannot be "
                "told from it. Save the tokenizer with another chat_template."
            )
        text = answered
        answers.append(range(start, len(answered)))
    if answers:
        yield _label(tokenizer, text, answers)


def _check_role(role: str) -> None:
    """Many templates write any role as it is, and a misspelt assistant would get no labels."""
    meant = unicodedata.normalize("NFKC", role).lower().strip(" .:")
    if meant != role and meant in _ROLES:
        raise ValueError(f"It has the role {role!r}. Write {meant!r}.")


def _shared_length(prompt: str, other: str) -> int:
    """How many characters both begin with."""
    if other.startswith(prompt):
        return len(prompt)
    return next(
        (i for i, (a, b) in enumerate(zip(prompt, other, strict=False)) if a != b), len(other)
    )


def _label(tokenizer: Any, text: str, answers: list[range]) -> Chat:
    """The template has written the special tokens. A token is labelled if it ends in an answer."""
    tokens = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    if "offset_mapping" not in tokens:
        raise ValueError(
            "Chats need a tokenizer that gives offsets. Use one with a tokenizer.json."
        )
    in_answer = bytearray(len(text))
    for answer in answers:
        in_answer[answer.start : answer.stop] = b"\1" * len(answer)
    ends = (max(start, end - 1) for start, end in tokens.offset_mapping)
    return Chat(tokens.input_ids, [any(in_answer[end : end + 1]) for end in ends])
