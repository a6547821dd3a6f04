"""The first use of peer memory on a group: all ranks set it up and try it, or all raise."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch

from ring_attention.planning.machine import Machine, machine_of
from ring_attention.transport.base import Transport
from ring_attention.transport.errors import DisagreementError
from ring_attention.transport.hardware import node_name
from ring_attention.transport.peer.buffers import SharedBuffers, StepFailedError, together
from ring_attention.transport.peer.copy_engine import CopyEngine
from ring_attention.transport.peer.counters import Counters, create_file
from ring_attention.transport.peer.memory import Node, PeerMemory
from ring_attention.transport.peer.self_test import SelfTest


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
            test = SelfTest(memory)
            undo.callback(lambda: None if test.hangs else memory.close())
            step("pass known data to its peers", test.run)
            step("let go of its peers' memory", buffers.detach_all)
            buffers.free_all()
            undo.pop_all()
    except StepFailedError as error:
        raise DisagreementError(
            f"peer_memory=True cannot be used here. {error}. It needs NVIDIA GPUs with peer "
            "access, and the ranks of a node must share /dev/shm and see each other's GPUs. Make "
            "the Ring with peer_memory=False."
        ) from None
    return memory


def _quietly(close: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # The first error matters more.
        close()
