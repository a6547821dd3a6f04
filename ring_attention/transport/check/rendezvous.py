"""How the ranks of a group first find each other, through a store that may hold old keys."""

import secrets
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch.distributed as dist

from ring_attention.transport.errors import lost_peer

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1e-4, 0.5  # Seconds between two looks at the store.


@dataclass(frozen=True)
class Member:
    """One rank of a group, and how long it waits for the others."""

    rank: int
    size: int
    timeout: float  # In seconds.
    leaving: threading.Event = field(default_factory=threading.Event)  # It ends all waiting.

    def poll(self, ready: Callable[[], bool], absent: Callable[[], Iterable[int]]) -> None:
        """Return once `ready()`, or raise a `LostPeerError` that names `absent()`.

        A store's own `wait` cannot be cancelled, and it keeps all other threads from that store.
        """
        began = time.monotonic()
        while not ready():
            waited = time.monotonic() - began
            pause = min(max(waited / 8, _SHORTEST_PAUSE), _LONGEST_PAUSE, self.timeout - waited)
            if pause <= 0 or self.leaving.wait(pause):
                raise lost_peer(self.rank, absent(), TimeoutError(f"Gave up after {waited:.1f} s"))


def meet(store: dist.Store, member: Member) -> dist.Store:
    """Wait for all ranks, and return a part of `store` that no one else has used.

    torchrun's store outlives a restart, and a new group may take an old one's name, so any key may
    be left from earlier ranks, of any number. Only an echo of a new random value proves that the
    other side is alive. Rank 0 posts a random name for the meeting. Each other rank signs in under
    the name that it last read, with a random token, and stays until rank 0 returns that token.
    """
    return _room(store, _invite(store, member) if member.rank == 0 else _join(store, member))


def _invite(store: dist.Store, member: Member) -> str:
    name = secrets.token_hex(8)
    room = _room(store, name)
    store.set("meeting", name)
    member.poll(
        lambda: len(_tokens(room)) == member.size - 1,
        lambda: range(1, member.size) - _tokens(room).keys(),
    )
    for rank, token in _tokens(room).items():
        room.set(f"admitted/{rank}", token)
    return name


def _join(store: dist.Store, member: Member) -> str:
    token, name = secrets.token_hex(8), ""

    def admitted() -> bool:
        nonlocal name
        latest = _peek(store, "meeting")  # First, since rank 0 may admit us and then move on.
        if _peek(_room(store, name), f"admitted/{member.rank}") == token:
            return True
        if latest != name:
            name = latest
            _room(store, name).append("tokens", f"{member.rank} {token}\n")  # type: ignore[attr-defined]
        return False

    def absent() -> Iterable[int]:
        unsigned = range(1, member.size) - _tokens(_room(store, name)).keys()
        return unsigned if name and unsigned else [0]

    member.poll(admitted, absent)
    return name


def _room(store: dist.Store, name: str) -> dist.Store:
    return dist.PrefixStore(name, store)


def _tokens(room: dist.Store) -> dict[int, str]:
    lines = (line.split() for line in _peek(room, "tokens").splitlines())
    return {int(rank): token for rank, token in lines}


def _peek(store: dist.Store, key: str) -> str:
    """The value of `key`, or `""` if it has none yet."""
    return store.get(key).decode() if store.check([key]) else ""
