"""`Transport`: the one object through which a group's ranks reach each other.

It owns the group's check, its links, and a `Network` for each device, which holds the workspace of
a pass and carries its exchanges. The runtime does not know which network it has: the group's own
messages, which are here, or peer memory.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ring_attention.planning.machine import Machine
from ring_attention.planning.program import Bytes, Manner, Traffic
from ring_attention.torch_helpers import bytes_at
from ring_attention.transport.check.agreement import Collect, Wait, no_wait
from ring_attention.transport.check.calls import CallChecker
from ring_kernels.cache import Cache

Messages = Sequence[tuple[int, Tensor]]  # Each a peer's rank in the group, and a tensor.

PLAIN = Manner()
_ADDRESSES_KEPT = 4  # The allocator mostly gives a workspace the address that it had last time.
_NOTHING = nullcontext()


class Memory:
    """The bytes of a workspace, and the views of them, which are kept for as long as they hold."""

    def __init__(self, data: Tensor) -> None:
        self.data = data
        self._views: dict[Hashable, Any] = {}

    def view(self, name: Hashable, make: Callable[..., Any], *args: Any) -> Any:
        """`make(data, *args)`, made once for each `name`."""
        found = self._views.get(name)
        if found is None:
            found = self._views[name] = make(self.data, *args)
        return found


class Workspace(Protocol):
    """One use of some `Traffic`, within one pass."""

    memory: Memory

    def await_check(self) -> None:
        """Wait until the ranks have agreed on the call. It comes once, before the first post."""

    def mark(self) -> None:
        """Let the next exchange start from this point of the current stream."""

    def post(self, exchange: int) -> Wait:
        """Start an exchange, and return the call after which its bytes may be used."""


class Network(Protocol):
    """What carries a ring's blocks to and from one device."""

    machine: Machine

    def running(self, name: str, direction: str) -> AbstractContextManager[object]:
        """A pass of the job that all ranks know by `name`. Workspaces are used only inside."""

    def workspace(self, traffic: Traffic, await_check: Wait) -> Workspace:
        """Memory for `traffic`. `await_check` raises unless all ranks make this call."""


class Transport(CallChecker):
    """A group of ranks. A subclass has `announce` and `exchange`, and may describe its machine.

    Losing a peer raises a `LostPeerError`.
    """

    def exchange(self, sends: Messages, receives: Messages, manner: Manner = PLAIN) -> Wait:
        """Start the transfers, and return the call after which the buffers may be used.

        Messages between two ranks match in order. Receiving buffers are contiguous.
        """
        raise NotImplementedError

    def open(self, device: torch.device, within_nodes: bool = False) -> Machine:
        """Prepare, on every rank, for exchanges that only some join, or stay `within_nodes`."""
        return Machine(self.size, on_host=True)

    def network(self, device: torch.device, peer_memory: bool = False) -> Network:
        """The network for `device`. All ranks ask for it together, since that may connect them."""
        return MessageNetwork(self, device)

    def check_network(self, peer_memory: bool, device: torch.device | None = None) -> None:
        """Raise if this rank cannot have that network, or cannot use it on `device` just now."""
        if peer_memory:
            raise ValueError(
                f"peer_memory is True, but a {type(self).__name__} has none. Pass a ProcessGroup "
                "as the group, or peer_memory=False."
            )


class Alone(Transport):
    """A ring of one."""

    def __init__(self) -> None:
        super().__init__(rank=0, size=1)

    def exchange(self, sends: Messages, receives: Messages, manner: Manner = PLAIN) -> Wait:
        assert not sends and not receives  # noqa: PT018
        return no_wait

    def announce(self, message: bytes) -> Collect:
        return lambda: [message]


class MessageNetwork:
    """The transport's own messages, from a workspace that each pass allocates and frees."""

    def __init__(self, transport: Transport, device: torch.device) -> None:
        self.transport, self.device, self.machine = transport, device, transport.open(device)

    def running(self, name: str, direction: str) -> AbstractContextManager[object]:
        return _NOTHING

    def workspace(self, traffic: Traffic, await_check: Wait) -> Workspace:
        return _AllocatedWorkspace(self, traffic, await_check)


_memories: WeakKeyDictionary[Traffic, Cache] = WeakKeyDictionary()  # By address.
_in_flight: dict[int, Tensor] = {}  # A pass that fails never waits, and NCCL may still write there.


class _AllocatedWorkspace:
    """On a GPU, the views do not own their bytes.

    PyTorch's NCCL backend marks what it sends and receives as in use on its own stream, and the
    allocator then withholds that memory until the GPU gets there. With the host many layers ahead,
    each would take new memory. The mark does not reach through such views, and is not needed: a
    pass makes its own stream wait for every transfer before it lets go.
    """

    def __init__(self, network: MessageNetwork, traffic: Traffic, await_check: Wait) -> None:
        self._network, self._traffic, self._await_check = network, traffic, await_check
        self._owner = torch.empty(traffic.nbytes, dtype=torch.uint8, device=network.device)
        self._mark: torch.Event | None = None
        self.memory = (
            self._memory() if self._owner.is_cuda and traffic.nbytes else Memory(self._owner)
        )

    def await_check(self) -> None:
        self._await_check()

    def mark(self) -> None:
        self._mark = mark_stream(self._network.device)

    def post(self, exchange: int) -> Wait:
        sent, received, manner = self._traffic.exchanges[exchange]
        sends, receives = self.memory.view(exchange, views_of, sent, received)
        mark, self._mark = self._mark, None
        _in_flight[id(sends)] = self._owner
        with behind(mark, self._network.device):
            started = self._network.transport.exchange(sends, receives, manner)

        def wait() -> None:
            started()
            del _in_flight[id(sends)]

        return wait

    def _memory(self) -> Memory:
        known, address = _memories.get(self._traffic), self._owner.data_ptr()
        if known is None:
            known = _memories[self._traffic] = Cache(budget=0, always_kept=_ADDRESSES_KEPT)
        memory = known.get(address)
        if memory is None:
            memory = Memory(bytes_at(address, self._traffic.nbytes, self._owner.device))
            known.put(address, memory)
        return memory


def views_of(data: Tensor, *sides: Sequence[Bytes]) -> list[Messages]:
    """For each of `sides`, its messages as views of a workspace's `data`."""
    return [[(x.peer, data.narrow(0, x.offset, x.nbytes)) for x in side] for side in sides]


def mark_stream(device: torch.device) -> torch.Event | None:
    if device.type != "cuda":
        return None
    return torch.accelerator.current_stream(device).record_event()


def behind(mark: torch.Event | None, device: torch.device) -> AbstractContextManager[object]:
    """A stream that is only as far as `mark`, if any. NCCL starts behind the stream that posts."""
    if mark is None:
        return _NOTHING
    stream = _side_stream(device, threading.get_ident())
    stream.wait_event(mark)
    return stream


@functools.lru_cache(maxsize=64)
def _side_stream(device: torch.device, thread: int) -> torch.Stream:
    """Each thread needs its own, since a stream's `with` block keeps its state in the stream."""
    return torch.Stream(device)


def all_to_all(
    transport: Transport, pieces: Sequence[Tensor], shapes: Sequence[Sequence[int]]
) -> list[Tensor]:
    """Send `pieces[r]` to each rank `r`, and return what each sent here, of shape `shapes[r]`."""
    own = pieces[transport.rank]
    # The user's own communicator would otherwise take as much memory again, for the same peers.
    transport.open(own.device)
    arrived = [own if r == transport.rank else own.new_empty(s) for r, s in enumerate(shapes)]
    peers = [r for r in range(transport.size) if r != transport.rank]
    transport.exchange([(r, pieces[r]) for r in peers], [(r, arrived[r]) for r in peers])()
    return arrived
