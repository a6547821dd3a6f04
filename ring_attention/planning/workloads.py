"""Seeded packed documents and shared prompts, for modelling and measuring."""

import random

# The mean and the deviation of the logarithm of a document's length.
DOCUMENTS = {"short": (7.5, 1.2), "long": (8.5, 1.5)}


def draw_documents(kind: str, length: int, seed: int) -> list[int]:
    """`cu_seqlens` for `length` tokens of `kind` documents, the last of which is cut short."""
    generator = random.Random(seed)
    boundaries = [0]
    while boundaries[-1] < length:
        tokens = max(16, round(generator.lognormvariate(*DOCUMENTS[kind])))
        boundaries.append(min(boundaries[-1] + tokens, length))
    return boundaries


def shared_prompt(prompt: int, completions: int, length: int) -> tuple[list[int], list[int]]:
    """The arguments of `masks.tree` for a prompt, and equal completions that fill `length`."""
    short, longer = divmod(length - prompt, completions)
    lengths = [short + (index < longer) for index in range(completions)]
    return [prompt, *lengths], [-1] + [0] * completions
