"""Moving tensors between the ranks of a process group.

On NCCL, a group has one communicator of the ring's own. Once that spans nodes, NCCL gives every
peer only the network's few channels, so a head split then has a second one within each node. There
are no others, since each takes much memory for every peer that it reaches.
"""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ring_attention.planning.machine import Machine
from ring_attention.planning.program import Manner
from ring_attention.torch_internals import group_timeout
from ring_attention.transport import hardware
from ring_attention.transport.base import Messages
from ring_attention.transport.check.agreement import Wait, no_wait
from ring_attention.transport.errors import lost_peer
from ring_attention.transport.nccl import Communicator, can_make_communicator, side_by_side

Gather = Callable[[Any], list[Any]]  # From this rank's value to those of all ranks.

# The errors of NCCL that are this rank's own, such as a lack of memory, and no sign of a lost peer.
_OWN_ERRORS = (
    "ncclUnhandledCudaError",
    "ncclInternalError",
    "ncclInvalidArgument",
    "ncclInvalidUsage",
    "out of memory",
)


@dataclass
class _Route:
    """A communicator, and those of its ranks that it has not yet reached."""

    communicator: Communicator
    machine: Machine
    places: dict[int, int]  # Each member's rank in it, by its rank in the group.
    unconnected: set[int]


class Links:
    """The links of one process group.

    Once opened on NCCL, GPU tensors travel on communicators of the ring's own. Any others use the
    group itself, and go through the host if the group cannot send from their device.
    """

    def __init__(self, group: dist.ProcessGroup, gather: Gather) -> None:
        self._group, self._gather, self._rank = group, gather, group.rank()
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._direct = {kind for kind, name in backends.items() if name != "gloo" or kind == "cpu"}
        self._on_nccl = backends.get("cuda", "").startswith("nccl")  # As "nccl2" does.
        self._token = ""  # A name that no earlier run has left in the store.
        self._machine: Machine | None = None
        self._opened: set[tuple[torch.device, bool]] = set()
        self._routes: dict[bool, _Route] = {}  # By whether it stays within this node.
        # A pass that fails never waits, and its memory must not be reused while NCCL writes to it.
        self._in_flight: dict[int, object] = {}

    def describe(self, device: torch.device) -> Machine:
        """The group's machine. All ranks first ask together. This connects nothing."""
        if device.type == "cpu" or device.type not in self._direct:
            return Machine(self._group.size(), on_host=True)
        if self._machine is None:
            answers = self._gather([secrets.token_hex(8), *hardware.describe(device)])
            self._token = answers[0][0]
            self._machine = hardware.machine_from([hardware.Description(*x[1:]) for x in answers])
        return self._machine

    def open(self, device: torch.device, within_nodes: bool) -> Machine:
        machine = self.describe(device)
        within_nodes = within_nodes and machine.nodes is not None
        if not machine.on_host and (device, within_nodes) not in self._opened:
            if device.type == "cuda" and self._on_nccl and can_make_communicator():
                self._route(machine, within_nodes).communicator.connect(device)
            elif not within_nodes:
                # A backend may connect in the group's first operation, which all ranks must join.
                dist.all_reduce(torch.zeros(1, device=device), group=self._group)
            self._opened.add((device, within_nodes))
        return machine

    def exchange(self, sends: Messages, receives: Messages, manner: Manner) -> Wait:
        route = self._routes.get(manner.within_nodes) or self._routes.get(False)
        if route is not None and manner.all_to_alls:
            return self._all_to_alls(route, sends, receives, manner.all_to_alls)
        sends = [(peer, x) for peer, x in sends if x.numel()]
        receives = [(peer, x) for peer, x in receives if x.numel()]
        if not sends and not receives:
            return no_wait
        _, first = (sends or receives)[0]
        peers = [peer for peer, _ in (*receives, *sends)]
        if route is None or not first.is_cuda:
            return self._exchange_on_group(sends, receives, peers)
        _make_room(route, peers)
        sends = [(route.places[peer], x.contiguous()) for peer, x in sends]
        receives = [(route.places[peer], x) for peer, x in receives]
        buffers = sends, receives
        return self._start(lambda: route.communicator.exchange(*buffers), buffers, peers)

    def abort(self) -> None:
        """End all transfers now. An abort waits for its kernels, which may be behind another's."""
        side_by_side([route.communicator.abort for route in self._routes.values()])

    def close(self, failed: bool) -> None:
        """Free the communicators. Each may wait for other ranks, or for the other's kernels."""
        routes, self._routes = self._routes.values(), {}
        side_by_side([partial(route.communicator.close, failed) for route in routes])

    def _all_to_alls(self, route: _Route, sends: Messages, receives: Messages, count: int) -> Wait:
        peers, places = route.places.keys() - {self._rank}, route.places
        _make_room(route, peers)
        buffers = [(places[r], x) for r, x in sends], [(places[r], x) for r, x in receives]
        return self._start(lambda: route.communicator.all_to_alls(*buffers, count), buffers, peers)

    def _route(self, machine: Machine, within_node: bool) -> _Route:
        if within_node not in self._routes:
            ranks = machine.neighbours(self._rank) if within_node else list(range(machine.size))
            name = f"ring_attention/{self._token}/{within_node}/{ranks[0]}"
            store = dist.PrefixStore(name, self._group.get_group_store())
            place, timeout = ranks.index(self._rank), group_timeout(self._group)
            self._routes[within_node] = _Route(
                Communicator(store, place, len(ranks), timeout),
                machine.node_of(self._rank) if within_node else machine,
                places={rank: place for place, rank in enumerate(ranks)},
                unconnected=set(ranks) - {self._rank},
            )
        return self._routes[within_node]

    def _start(self, start: Callable[[], dist.Work], buffers: object, peers: Iterable[int]) -> Wait:
        self._in_flight[id(buffers)] = buffers  # A start that raises may have posted some.
        try:
            work = start()
        except dist.DistError as error:
            raise self._explained(error, peers) from error

        def wait() -> None:
            try:
                work.wait()
            except RuntimeError as error:
                raise self._explained(error, peers) from error
            del self._in_flight[id(buffers)]

        return wait

    def _explained(self, error: RuntimeError, peers: Iterable[int]) -> RuntimeError:
        """A lost peer. An error of this rank's own is raised here, as it is."""
        if any(sign in str(error) for sign in _OWN_ERRORS):
            raise error
        return lost_peer(self._rank, peers, error)

    def _exchange_on_group(self, sends: Messages, receives: Messages, peers: list[int]) -> Wait:
        group = self._group
        outgoing = [(peer, self._stage(x)) for peer, x in sends]
        incoming = [(peer, self._landing(x)) for peer, x in receives]
        operations = [
            *(dist.P2POp(dist.irecv, x, group=group, group_peer=peer) for peer, x in incoming),
            *(dist.P2POp(dist.isend, x, group=group, group_peer=peer) for peer, x in outgoing),
        ]
        try:
            works = dist.batch_isend_irecv(operations)
        except RuntimeError as error:
            raise self._explained(error, peers) from error
        self._in_flight[id(works)] = works, operations

        def wait() -> None:
            for index, work in enumerate(works):
                try:
                    work.wait()
                except RuntimeError as error:  # NCCL joins all operations into one work.
                    suspects = [peers[index]] if len(works) == len(peers) else peers
                    raise self._explained(error, suspects) from error
            del self._in_flight[id(works)]
            for (_, buffer), (_, landing) in zip(receives, incoming, strict=True):
                if landing is not buffer:
                    buffer.copy_(landing)

        return wait

    def _stage(self, x: Tensor) -> Tensor:
        return (x if x.device.type in self._direct else x.cpu()).contiguous()

    def _landing(self, x: Tensor) -> Tensor:
        return x if x.device.type in self._direct else torch.empty_like(x, device="cpu")


def _make_room(route: _Route, peers: Iterable[int]) -> None:
    """NCCL allocates at a peer's first message, when PyTorch's cache may have filled the GPU."""
    if route.unconnected and (new := route.unconnected.intersection(peers)):
        route.unconnected -= new
        device = route.communicator.device
        if torch.cuda.mem_get_info(device)[0] < 2 * route.machine.buffer_bytes(len(new)):
            torch.cuda.empty_cache()
