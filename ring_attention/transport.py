"""Moving tensors between the ranks of a group: the only code that calls `torch.distributed`."""

import hashlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Protocol, runtime_checkable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

Group = dist.ProcessGroup | DeviceMesh | None
Messages = Sequence[tuple[int, Tensor]]  # Each a peer's rank in the group, and a tensor.
Wait = Callable[[], None]
Collect = Callable[[], list[bytes]]

_opened: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
_boards: "weakref.WeakKeyDictionary[dist.ProcessGroup, Board]" = weakref.WeakKeyDictionary()


class LostPeerError(RuntimeError):
    """Another rank died, or did not arrive within the group's timeout."""


@runtime_checkable
class Transport(Protocol):
    """All that the ring needs of a network. Losing a peer raises a `LostPeerError`."""

    rank: int
    size: int

    def open(self, device: torch.device) -> bool:
        """Prepare, on every rank, for exchanges that only some join.

        Returns whether transfers run on `device`'s multiprocessors, beside the kernels.
        """

    def exchange(self, sends: Messages, receives: Messages) -> Wait:
        """Start the transfers, and return the call after which the buffers may be used.

        Messages between two ranks match in order. Receiving buffers are contiguous.
        """

    def announce(self, message: bytes) -> Collect:
        """Tell all ranks `message` over the host, and return the call that waits for all theirs.

        Every rank must announce, but need not wait.
        """


class Alone:
    """A ring of one."""

    rank = 0
    size = 1

    def open(self, device: torch.device) -> bool:
        return False

    def exchange(self, sends: Messages, receives: Messages) -> Wait:
        assert not sends and not receives  # noqa: PT018
        return lambda: None

    def announce(self, message: bytes) -> Collect:
        return lambda: [message]


class Board:
    """`announce` on a key-value store, in a few small requests a rank while all messages are equal.

    All ranks of a job share one server, which would take seconds if a thousand read each other's
    messages. So each adds its message's checksum to one total, whose remainder counts the ranks.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        # An earlier group of the same name may have left its last keys in this store.
        self._prefix = f"ring_attention/{(store.add('ring_attention/joined', 1) - 1) // size}"
        self._turn, self._stale = 0, rank  # Ranks take turns to delete old keys.

    def announce(self, message: bytes) -> Collect:
        store, size, turn = self._store, self._size, self._turn
        self._turn += 1
        log, total, complete = self._keys(turn)
        store.append(log, f"{self._rank} {message.hex()}\n")  # type: ignore[attr-defined]
        share = self._share(message)
        added = store.add(total, share)
        if last := added % (size + 1) == size:
            store.set(complete, "yes")

        def collect() -> list[bytes]:
            try:
                if not last:
                    store.wait([complete], self._timeout)
                equal = (added if last else store.add(total, 0)) == size * share
            except RuntimeError as error:
                raise _lost(self._rank, self._absent(log), error) from error
            while self._stale < turn:  # Every rank is now past those.
                for key in self._keys(self._stale):
                    store.delete_key(key)
                self._stale += size
            return [message] * size if equal else [x for _, x in sorted(self._read(log).items())]

        return collect

    def _keys(self, turn: int) -> list[str]:
        return [f"{self._prefix}/{turn}/{name}" for name in ("log", "total", "complete")]

    def _share(self, message: bytes) -> int:
        """1, plus `size + 1` times as long a checksum as an int64 total has room for."""
        checksum = int.from_bytes(hashlib.sha256(message).digest(), "big")
        return 1 + (self._size + 1) * (checksum % (2**63 // (self._size + 1) ** 2))

    def _read(self, log: str) -> dict[int, bytes]:
        lines = (line.split(" ") for line in self._store.get(log).decode().splitlines())
        return {int(rank): bytes.fromhex(message) for rank, message in lines}

    def _absent(self, log: str) -> Iterable[int]:
        try:
            return range(self._size) - self._read(log).keys()
        except RuntimeError:  # The store has died with the rank that held it.
            return []


class Distributed:
    """A process group. On one that cannot send a device's tensors, they go through the host."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank, self.size = group.rank(), group.size()
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._direct = {kind for kind, name in backends.items() if name != "gloo" or kind == "cpu"}

    def open(self, device: torch.device) -> bool:
        on_device = device.type != "cpu" and device.type in self._direct
        if on_device and self.group not in _opened:
            # NCCL builds its communicator in a group's first operation, which all ranks must join.
            dist.all_reduce(torch.zeros(1, device=device), group=self.group)
            _opened.add(self.group)
        return on_device

    def exchange(self, sends: Messages, receives: Messages) -> Wait:
        outgoing = [(peer, self._stage(x)) for peer, x in sends if x.numel()]
        incoming = [(peer, x, self._landing(x)) for peer, x in receives if x.numel()]
        operations = [
            *(dist.P2POp(dist.irecv, x, group=self.group, group_peer=p) for p, _, x in incoming),
            *(dist.P2POp(dist.isend, x, group=self.group, group_peer=p) for p, x in outgoing),
        ]
        peers = [peer for peer, _, _ in incoming] + [peer for peer, _ in outgoing]
        try:
            works = dist.batch_isend_irecv(operations) if operations else []
        except RuntimeError as error:
            raise _lost(self.rank, peers, error) from error

        def wait() -> None:
            for index, work in enumerate(works):
                try:
                    work.wait()
                except RuntimeError as error:  # NCCL joins all operations into one work.
                    suspects = [peers[index]] if len(works) == len(peers) else peers
                    raise _lost(self.rank, suspects, error) from error
            outgoing.clear()  # Held until now, so that their memory is not reused in flight.
            for _, buffer, landing in incoming:
                if landing is not buffer:
                    buffer.copy_(landing)

        return wait

    def announce(self, message: bytes) -> Collect:
        group = self.group
        if group not in _boards:
            _boards[group] = Board(group.get_group_store(), self.rank, self.size, _timeout(group))
        return _boards[group].announce(message)

    def _stage(self, x: Tensor) -> Tensor:
        return (x if x.device.type in self._direct else x.cpu()).contiguous()

    def _landing(self, x: Tensor) -> Tensor:
        return x if x.device.type in self._direct else torch.empty_like(x, device="cpu")


def _timeout(group: dist.ProcessGroup) -> timedelta:
    try:  # There is no public way to read it.
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, RuntimeError):
        return group.get_group_store().timeout  # type: ignore[attr-defined]


def _lost(rank: int, peers: Iterable[int], error: Exception) -> LostPeerError:
    awaited = name_ranks(sorted(set(peers))) or "the other ranks"
    return LostPeerError(
        f"Rank {rank} of its ring waited in vain for {awaited}. Look there for a crash, or for a "
        f"call that was skipped; if it is only slow, raise the group's timeout. ({error})"
    )


def name_ranks(ranks: Sequence[int]) -> str:
    """`"rank 1"` or `"ranks 0, 2"`, and nothing for none."""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if ranks else ""


def connect(group: Group | Transport) -> Transport:
    """The transport over `group`: by default the world, or a ring of one without a world."""
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group is a {group.ndim}-D DeviceMesh. Pass the ring's dimension: mesh['ring']."
            )
        group = group.get_group()
    if group is None:
        if not (dist.is_available() and dist.is_initialized()):
            return Alone()
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        if isinstance(group, Transport):  # A stand-in, as benchmarks use.
            return group
        raise TypeError(
            f"group is {group!r}. Pass a ProcessGroup that this rank belongs to, or a DeviceMesh."
        )
    return Distributed(group) if group.size() > 1 else Alone()


def all_to_all(
    transport: Transport, pieces: Sequence[Tensor], shapes: Sequence[Sequence[int]]
) -> list[Tensor]:
    """Send `pieces[r]` to each rank `r`, and return what each sent here, of shape `shapes[r]`."""
    own = pieces[transport.rank]
    arrived = [own if r == transport.rank else own.new_empty(s) for r, s in enumerate(shapes)]
    peers = [r for r in range(transport.size) if r != transport.rank]
    transport.exchange([(r, pieces[r]) for r in peers], [(r, arrived[r]) for r in peers])()
    return arrived
