"""What several commands share: kinds of value that they take, and how they report errors."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import click

_NO_MEMORY = "out of memory|can't allocate memory|not enough memory|bad_alloc"


def tokens(text: str) -> int:
    """A number of tokens, written as 4096, 64k or 1M."""
    found = re.fullmatch(r"(\d+)([km]?)", text.strip().lower().replace("_", ""))
    if not found:
        raise ValueError(f"{text!r} is no number of tokens. Write, say, 4096, 64k or 1M.")
    return int(found[1]) * {"": 1, "k": 2**10, "m": 2**20}[found[2]]


class TokenRange(click.IntRange):
    """An `IntRange` that takes what `tokens` takes."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return super().convert(tokens(str(value)), param, ctx)
        except ValueError as error:
            self.fail(str(error), param, ctx)


class NumberRange(click.FloatRange):
    """A `FloatRange` that refuses NaN, which passes any comparison with its ends."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


class NamedPath(click.Path):
    """A `Path` that refuses an empty name, which would stand for the current folder."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail("The path is empty, as an unset variable would be.", param, ctx)
        return super().convert(value, param, ctx)


def require_transformers(feature: str) -> None:
    """Say what to install if `feature`, a command or an option, cannot run."""
    if find_spec("transformers") is None:
        raise click.ClickException(
            f"{feature} needs transformers. Run: pip install 'ring-attention[hf]'"
        )


@contextmanager
def explaining_errors(to_save_memory: str) -> Iterator[None]:
    """Show bad input as a message, and a lack of memory with the advice `to_save_memory`."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from error
    except (MemoryError, RuntimeError) as error:
        # On the CPU, PyTorch raises a plain RuntimeError.
        if isinstance(error, RuntimeError) and not re.search(_NO_MEMORY, str(error)):
            raise
        detail = str(error).partition("\n")[0]
        raise click.ClickException(f"Out of memory. {to_save_memory} {detail}".strip()) from error
