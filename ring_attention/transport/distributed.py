"""The transport over a PyTorch process group."""

import weakref
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ring_attention.groups import Group, per_group, when_aborted
from ring_attention.planning.machine import Machine
from ring_attention.planning.program import Manner
from ring_attention.torch_internals import group_named, group_timeout
from ring_attention.transport.base import PLAIN, Alone, Messages, Network, Transport
from ring_attention.transport.check.agreement import Collect, Wait
from ring_attention.transport.check.hosts import Hosts
from ring_attention.transport.links import Links
from ring_attention.transport.peer.joining import join
from ring_attention.transport.peer.memory import Node, PeerMemory

_UNUSED_TAG = 2**31 - 1
_ALONE = Alone()


class Distributed(Transport):
    """A process group: tensors travel on its links, and announcements between its hosts."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        super().__init__(group.rank(), group.size())
        self.members = tuple(dist.get_process_group_ranks(group))
        self._hosts = Hosts(group)
        # A cycle would leave a destroyed group to the garbage collector, which a forked worker
        # may be the first to run. gloo's destructor crashes there.
        weak = weakref.proxy(self)
        self._links = Links(group, lambda value: weak.gather("connecting the ranks", value))
        self._failed = False
        self._peer_memories: dict[torch.device, PeerMemory] = {}
        self._node_hosts: list[Hosts] = []

    def open(self, device: torch.device, within_nodes: bool = False) -> Machine:
        return self._links.open(device, within_nodes)

    def network(self, device: torch.device, peer_memory: bool = False) -> Network:
        if not peer_memory:
            return super().network(device)
        if device not in self._peer_memories:
            machine = self._links.describe(device)
            self._peer_memories[device] = join(self, device, self._meet_node, machine)
        memory = self._peer_memories[device]
        if memory.machine.nodes is not None:
            self.open(device)
        return memory

    def check_network(self, peer_memory: bool, device: torch.device | None = None) -> None:
        if peer_memory and device is not None and device.type == "cuda" and _is_capturing():
            raise RuntimeError(
                "A ring with peer_memory=True cannot be captured in a CUDA graph, whose replays "
                "would not advance the ranks' counters. Leave attention() out of the graph."
            )

    def exchange(self, sends: Messages, receives: Messages, manner: Manner = PLAIN) -> Wait:
        return self._links.exchange(sends, receives, manner)

    def announce(self, message: bytes) -> Collect:
        return self._hosts.announce(message)

    def abort(self) -> None:
        """Give the group up, so that peers on gloo stop waiting for this rank's transfers.

        NCCL's are left alone, since a stream would go on from a cancelled one with wrong data.
        """
        self._failed = True
        for memory in self._peer_memories.values():
            memory.abort()
        # If all ranks have heard of the failure, none is waiting, and the user's group is spared.
        self._hosts.unless_answered(lambda: _cut_gloo(self.group))

    def end_transfers(self) -> None:
        """The user is aborting the group, which would wait for any transfer that is stuck."""
        for memory in self._peer_memories.values():
            memory.watchdog.hurry()
        self._links.abort()

    def close(self) -> None:
        """Free the threads and connections that were made for the group."""
        for memory in self._peer_memories.values():
            memory.close()
        self._peer_memories.clear()  # Each refers to this transport.
        self._links.close(self._failed)
        for hosts in (*self._node_hosts, self._hosts):
            hosts.close()

    def _meet_node(self, ranks: list[int]) -> Node:
        timeout = group_timeout(self.group).total_seconds()
        if len(ranks) == 1:
            return Node(ranks, Alone(), timeout)
        hosts = Hosts(self.group, f"node {ranks[0]}/{len(self._node_hosts)}", ranks)
        self._node_hosts.append(hosts)
        return Node(ranks, hosts, timeout)


def _is_capturing() -> bool:
    try:
        return torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # A lost peer has ended the use of the GPU, which the pass will report.
        return False


def _cut_gloo(group: dist.ProcessGroup) -> None:
    """Close this rank's gloo connections, if `group` has any, so that peers stop waiting on them.

    gloo has no call for that, but it closes them when a wait times out.
    """
    if "cpu:gloo" not in dist.get_backend_config(group):
        return
    never_sent = [torch.empty(1, device="cpu")]
    for peer in range(group.size()):
        if peer != group.rank():
            with suppress(RuntimeError):
                group.recv(never_sent, peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _make_transport(group: dist.ProcessGroup) -> Distributed:
    transport = Distributed(group)
    when_aborted(group, transport.end_transfers)
    return transport


_transport_of = per_group(_make_transport, Distributed.close)


def connect(group: Group | Transport) -> Transport:
    """The one transport over `group`: by default the world, or a ring of one without a world."""
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group is a {group.ndim}-D DeviceMesh. Pass the ring's dimension: mesh['ring']."
            )
        group = group.get_group()
    if group is None:
        if not (dist.is_available() and dist.is_initialized()):
            return _ALONE
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        if isinstance(group, Transport):  # A stand-in, as benchmarks use.
            return group
        raise TypeError(
            f"group is {group!r}. Pass a ProcessGroup that this rank belongs to, or a DeviceMesh."
        )
    return _transport_of(group) if group.size() > 1 else _ALONE


def world_ranks(transport: Transport) -> tuple[int, ...]:
    """The ranks of `transport` as the world counts them, or none for a stand-in."""
    return transport.members if isinstance(transport, Distributed) else ()


class GroupAddress(NamedTuple):
    """How another process finds the group of a pickled ring."""

    size: int
    is_default: bool = False
    name: str | None = None  # Of any other process group, as are its `members`.
    members: list[int] | None = None


def address_of(transport: Transport, on_default_group: bool) -> GroupAddress:
    group = getattr(transport, "group", None)
    if on_default_group or (group is not None and group is dist.group.WORLD):
        return GroupAddress(transport.size, is_default=True)
    if group is None or group_named(group.group_name) is not group:  # A stand-in, or destroyed.
        return GroupAddress(transport.size)
    members = dist.get_process_group_ranks(group)
    return GroupAddress(transport.size, name=group.group_name, members=members)


def find_group(address: GroupAddress) -> Transport:
    if address.is_default:
        transport = connect(None)
        if transport.size == address.size:
            return transport
        wanted = f"a world of {address.size}, but this process is in a world of {transport.size}"
    elif address.size == 1:
        return Alone()
    else:
        group = None if address.name is None else group_named(address.name)
        if group is not None and dist.get_process_group_ranks(group) == address.members:
            return connect(group)
        wanted = f"a group of {address.size} ranks that this process cannot find"
    raise RuntimeError(
        f"This Ring was made in another process, for {wanted}. Send its seq_len and cu_seqlens "
        "instead, and make the Ring in the process that calls attention()."
    )
