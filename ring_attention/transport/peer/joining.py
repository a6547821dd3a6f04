"""The first use of peer memory on a group: all ranks set it up and try it, or all raise."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from ring_attention.planning.machine import Machine, machine_of
from ring_attention.planning.program import Bytes, Exchange, Traffic
from ring_attention.transport.base import Transport
from ring_attention.transport.check.agreement import no_wait
from ring_attention.transport.errors import DisagreementError
from ring_attention.transport.hardware import node_name
from ring_attention.transport.peer.buffers import SharedBuffers, StepFailedError, together
from ring_attention.transport.peer.copy_engine import CopyEngine
from ring_attention.transport.peer.counters import Counters, create_file
from ring_attention.transport.peer.memory import Node, PeerMemory

_TRIAL_BYTES = 2**17  # To each peer.
_TRIAL_ROUNDS = 2  # The second would find what the first left, if a wait ended too early.


def _ban_on_peer_access() -> str | None:
    """The setting that keeps NCCL from peer access, if there is one."""
    for name, values in (("NCCL_P2P_DISABLE", ["1"]), ("NCCL_P2P_LEVEL", ["LOC", "0"])):
        if os.environ.get(name) in values:
            return f"{name}={os.environ[name]}"
    return None


def join(
    group: Transport,
    device: torch.device,
    meet: Callable[[list[int]], Node],
    machine: Machine,
) -> PeerMemory:
    """This rank's peer memory, on the `machine` of the group's own links.

    `meet` connects the hosts of some ranks of `group`.
    """
    names = group.gather("setting peer memory up", node_name())
    ranks = [rank for rank, name in enumerate(names) if name == names[group.rank]]
    place = ranks.index(group.rank)
    made: dict[str, Any] = {}

    def step(what: str, action: Callable[[], Any]) -> list[Any]:
        return together(group, range(group.size), what, action)

    def open_gpu() -> str | None:
        # It is set where peer access hangs or corrupts, and nothing could end a stuck copy.
        if setting := _ban_on_peer_access():
            raise RuntimeError(f"{setting} forbids access to its peers")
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
        nodes, node = machine_of(names).nodes, meet(ranks)
        on_host = machine.on_host and nodes is not None
        machine = machine._replace(nodes=nodes, copy_engines=True, on_host=on_host)
        buffers = SharedBuffers(made["engine"], node.hosts, ranks)
        memory = PeerMemory(group, machine, node, made["counters"], buffers)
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
    rank = memory.rank
    peers = [peer for peer in memory.node.ranks if peer != rank]
    nbytes = len(peers) * _TRIAL_BYTES
    sends, receives = (
        [
            Bytes(peer, start + index * _TRIAL_BYTES, _TRIAL_BYTES)
            for index, peer in enumerate(peers)
        ]
        for start in (0, nbytes)
    )
    traffic, arrived = Traffic("blocks", 2 * nbytes, [Exchange(sends, receives)]), []
    try:
        with memory.engine.context:  # Not `running`, whose assertion would end the use of the GPU.
            memory.begin_pass("the trial")
            for turn in range(_TRIAL_ROUNDS):
                workspace = memory.workspace(traffic, no_wait)
                sent, received = workspace.memory.data.tensor_split([nbytes])
                sent.copy_(_patterns([(rank, peer) for peer in peers], turn))
                workspace.await_check()
                workspace.post(0)()
                arrived.append(received.to("cpu", copy=True))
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
