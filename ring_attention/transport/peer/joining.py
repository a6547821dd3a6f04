"""The first use of peer memory on a group: all ranks set it up and try it, or all raise."""

import os
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from ring_attention.planning.fabric import Fabric, fabric_of
from ring_attention.transport.check.agreement import Checker
from ring_attention.transport.errors import DisagreementError
from ring_attention.transport.peer.bookings import Exchange, Piece
from ring_attention.transport.peer.buffers import StepFailedError, together
from ring_attention.transport.peer.copy_engine import CopyEngine
from ring_attention.transport.peer.counters import Counters, create_file
from ring_attention.transport.peer.memory import Node, PeerMemory

_TRIAL_BYTES = 2**17  # To each peer.
_TRIAL_ROUNDS = 2  # The second would find what the first left, if a wait ended too early.


def node_name() -> str:
    """The same for ranks that can share memory."""
    return socket.gethostname()


def join(
    group: Checker,
    device: torch.device,
    meet: Callable[[list[int]], Node],
    replaced: Fabric | None,
) -> PeerMemory:
    """This rank's peer memory, in place of the group's own fabric, which is `replaced`.

    `meet` connects the hosts of some ranks of `group`.
    """
    names = group.gather("setting peer memory up", node_name())
    ranks = [rank for rank, name in enumerate(names) if name == names[group.rank]]
    place = ranks.index(group.rank)
    made: dict[str, Any] = {}

    def step(what: str, action: Callable[[], Any]) -> list[Any]:
        return together(group, range(group.size), what, action)

    def open_gpu() -> str | None:
        made["engine"] = CopyEngine(device)
        undo.callback(_quietly, made["engine"].close)
        if place:
            return None
        path = create_file(len(ranks))
        files.callback(os.unlink, path)
        return path

    def share_counters() -> None:
        made["counters"] = Counters(paths[ranks[0]], place, made["engine"])
        undo.callback(_quietly, made["counters"].close)

    try:
        with ExitStack() as undo, ExitStack() as files:
            paths = step("open its GPU", open_gpu)
            step("share host memory with its node", share_counters)
            undo.pop_all()
        fabric = fabric_of(names)._replace(copy_engines=True, replaces=replaced)
        memory = PeerMemory(made["engine"], made["counters"], meet(ranks), fabric)
        with ExitStack() as undo:
            undo.callback(memory.close)
            step("pass known data to its peers", lambda: _try_out(memory))
            undo.pop_all()
    except StepFailedError as error:
        raise DisagreementError(
            f"peer_memory=True cannot be used here. {error}. It needs NVIDIA GPUs with peer "
            "access, and the ranks of a node must share /dev/shm and see each other's GPUs. Make "
            "the Ring with peer_memory=False."
        ) from None
    return memory


def _try_out(memory: PeerMemory) -> None:
    """Send each rank of the node its own pattern, and compare what arrives."""
    rank, device = memory.rank, memory.engine.device
    peers = [peer for peer in memory.node.ranks if peer != rank]
    pieces = [Piece(peer, index * _TRIAL_BYTES, _TRIAL_BYTES) for index, peer in enumerate(peers)]
    try:
        with memory.engine.context:  # Not `running`, whose assertion would end the use of the GPU.
            memory.begin_pass("the trial")
            nbytes = len(peers) * _TRIAL_BYTES
            booking = memory.book("patterns", "workspace", nbytes, [Exchange(pieces, pieces)])
            arrived = []
            for turn in range(_TRIAL_ROUNDS):
                sent = _patterns([(rank, peer) for peer in peers], turn).to(device)
                memory.mark()
                memory.start(booking.crossings[0], memory.number(booking), sent)()
                arrived.append(booking.buffer.to("cpu", copy=True))
    except Exception:
        memory.abort()  # So that no peer waits for it.
        raise
    memory.raise_if_lost()
    for turn, found in enumerate(arrived):
        if not torch.equal(found, _patterns([(peer, rank) for peer in peers], turn)):
            raise RuntimeError("other bytes arrived than were sent")


def _patterns(pairs: Sequence[tuple[int, int]], turn: int) -> torch.Tensor:
    """Bytes that tell each sender, receiver, turn and offset from any other."""
    seeds = [(sender << 16 | receiver) * _TRIAL_ROUNDS + turn for sender, receiver in pairs]
    offsets = torch.arange(_TRIAL_BYTES // 8, device="cpu")
    words = (torch.tensor(seeds, dtype=torch.int64, device="cpu")[:, None] << 24) + offsets
    return words.flatten().view(torch.uint8)


def _quietly(close: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # The first error matters more.
        close()
