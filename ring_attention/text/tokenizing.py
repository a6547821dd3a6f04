"""Tokens from a text of any size, a piece at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

# A tokenizer needs over a hundred bytes for each character that it is given at once.
PIECE = 2**16
OVERLAP = 2**12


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
    ahead = 0  # While out of step, the text doubles each time, so that the work stays linear.
    for piece in pieces:
        piece += "".join(islice(pieces, ahead))
        overlap = text[-OVERLAP:]
        alone, continued = encode(overlap), encode(overlap + piece)
        held = len(alone) // 4  # The piece may yet change so many of the last tokens.
        in_step = held and ids[-2 * held :] == alone[-2 * held :]
        if in_step and continued[: len(alone) - held] == alone[:-held] and given < len(ids) - held:
            yield ids[given:-held]
            text, ids, given = overlap + piece, continued, len(alone) - held
            ahead = 0
        else:
            text += piece
            ids, ahead = encode(text), 2 * ahead + 1
    yield ids[given:]
