"""The check that all ranks make the same call, before any of them sends a tensor.

Ranks that differ would hang, or worse, pair messages that do not belong together. The check runs
over the host, so a GPU keeps working through its queue meanwhile.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest

from ring_attention.transport.base import LostPeerError, Transport, name_ranks

_REFUSED = b"refused: "
_SHOWN = 80  # Characters of a value.


def agree(transport: Transport, operation: str, fields: Mapping[str, object]) -> None:
    """Raise on every rank unless all give the same arguments, and none calls `refuse` instead."""
    fields = {"what to run": operation, **fields}
    digest = hashlib.sha256(repr(fields).encode()).hexdigest()[:32].encode()
    try:
        answers = transport.announce(digest)()
    except LostPeerError as error:
        raise LostPeerError(f"Before {operation}: {error}") from error.__cause__
    if answers.count(digest) == len(answers):
        return
    for rank, answer in enumerate(answers):
        if answer.startswith(_REFUSED):
            reason = answer.removeprefix(_REFUSED).decode()
            raise ValueError(f"The input of rank {rank} was refused: {reason}")
    own = json.dumps({name: str(value) for name, value in fields.items()}).encode()
    raise ValueError(_differences([json.loads(x) for x in transport.announce(own)()]))


def refuse(transport: Transport, error: Exception) -> None:
    """Make the other ranks raise in the call in which this one met `error`."""
    transport.announce(_REFUSED + str(error).encode())


@contextmanager
def refusing(transport: Transport) -> Iterator[None]:
    """`refuse` any error that is raised inside."""
    try:
        yield
    except Exception as error:
        refuse(transport, error)
        raise


def _differences(held: Sequence[Mapping[str, str]]) -> str:
    found = []
    for name in held[0]:
        if not all(name in fields for fields in held):  # Some rank runs something else.
            continue
        holders: dict[str, list[int]] = {}
        for rank, fields in enumerate(held):
            holders.setdefault(fields[name], []).append(rank)
        if len(holders) > 1:
            columns = enumerate(zip_longest(*holders))
            same = next(index for index, letters in columns if len(set(letters)) > 1)
            values = (f"{_excerpt(x, same)} on {name_ranks(ranks)}" for x, ranks in holders.items())
            found.append(f"{name} ({'; '.join(values)})")
    return (
        f"The ranks of a ring disagree on {' and on '.join(found)}. Give them all the same batch "
        "and options, and run every forward and backward pass on all of them."
    )


def _excerpt(value: str, same: int) -> str:
    """`value`, or if it is long, the part around the end of its first `same` characters."""
    start = max(0, min(same - _SHOWN // 2, len(value) - _SHOWN))
    return (
        "..." * (start > 0) + value[start : start + _SHOWN] + "..." * (start + _SHOWN < len(value))
    )
