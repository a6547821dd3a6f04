"""The errors of a group: a rank that is lost, and ranks that disagree."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

_SHOWN = 80  # How many characters of a value an error shows.


class LostPeerError(RuntimeError):
    """Another rank died, or did not arrive within the group's timeout."""


class DisagreementError(ValueError):
    """The ranks' calls differ, or one was refused. Nothing was sent, so the group stays usable."""


def lost_peer(rank: int, peers: Iterable[int], error: Exception) -> LostPeerError:
    awaited = name_ranks(sorted(set(peers))) or "the other ranks"
    return LostPeerError(
        f"Rank {rank} of its ring waited in vain for {awaited}. Look there for a crash, or for a "
        f"call that was skipped; if it is only slow, raise the group's timeout. ({error})"
    )


def name_ranks(ranks: Sequence[int]) -> str:
    """`"rank 1"` or `"ranks 0, 2"`, and nothing for none."""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if ranks else ""


def describe_differences(held: Sequence[Mapping[str, object]]) -> str:
    """`"causal (False on ranks 0, 2; True on rank 1)"` from each rank's fields, or else `""`.

    A field that some rank lacks is left out, since that rank runs something else altogether.
    """
    found = []
    for name, first in held[0].items():
        if any(name not in fields for fields in held) or all(x[name] == first for x in held):
            continue
        holders: dict[str, list[int]] = {}
        for rank, fields in enumerate(held):
            holders.setdefault(str(fields[name]), []).append(rank)
        columns = enumerate(zip_longest(*holders))
        same = next((index for index, letters in columns if len(set(letters)) > 1), 0)
        values = (f"{_excerpt(x, same)} on {name_ranks(ranks)}" for x, ranks in holders.items())
        found.append(f"{name} ({'; '.join(values)})")
    return " and on ".join(found)


def _excerpt(value: str, same: int) -> str:
    """`value`, or if it is long, the part around the end of its first `same` characters."""
    start = max(0, min(same - _SHOWN // 2, len(value) - _SHOWN))
    end = start + _SHOWN
    return ("..." if start > 0 else "") + value[start:end] + ("..." if end < len(value) else "")
