"""Kinds of value that several commands take."""

import re


def tokens(text: str) -> int:
    """A number of tokens, written as 4096, 64k or 1M."""
    found = re.fullmatch(r"(\d+)([km]?)", text.strip().lower().replace("_", ""))
    if not found:
        raise ValueError(f"{text!r} is no number of tokens. Write, say, 4096, 64k or 1M.")
    return int(found[1]) * {"": 1, "k": 2**10, "m": 2**20}[found[2]]
