"""Unknown keywords, for the functions that pass theirs on to something that users did not call."""

import difflib
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any

from ring_attention.ring import Ring


def check_ring_options(
    function: Callable[..., Any], options: Iterable[str], decided: Collection[str] = ()
) -> None:
    """Refuse a keyword of neither `function` nor `Ring`. `function` sets those in `decided`."""
    known = [*_keywords_of(function), *(x for x in _keywords_of(Ring) if x not in decided)]
    for name in options:
        if name not in known:
            raise TypeError(
                f"hf.{function.__name__} does not take {name}. {suggestion(name, known)}Its "
                f"keywords are {', '.join(known)}."
            )


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence with the keywords that `name` may be a slip for, if there are any."""
    close = difflib.get_close_matches(name, sorted(known), cutoff=0.75)
    return f"Did you mean {' or '.join(close)}? " if close else ""


def _keywords_of(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [x.name for x in parameters if x.kind is x.KEYWORD_ONLY]
