"""The machines that the fuzzer's rings are planned for, and the chunks that they are cut into.

Short shards on a host would always get the plainest schedule, and never those of real clusters.
"""

import random
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

from ring_attention.planning import planner, schedule
from ring_attention.planning.cost import Model
from ring_attention.planning.machine import DIRECTIONS, Gpu, Links, Machine, machine_of
from ring_attention.planning.program import Manner
from ring_attention.planning.schedule import Schedule
from ring_attention.transport.base import PLAIN, Messages
from ring_attention.transport.check.agreement import Wait
from support.stand_ins import Threaded


class Cluster(NamedTuple):
    """A machine and the planner's leanings, in terms that suit JSON."""

    nodes: list[int]  # Each rank's node.
    multiprocessors: int
    kernel_speed: float  # Beside an H100's. Slow ones make short shards count as long.
    link_speed: float  # Likewise.
    copy_engines: bool
    in_halves: bool  # A head split runs as two halves wherever the heads divide.
    chunk_seed: int | None  # It draws a gather's chunks. With `None`, the planner chooses them.

    @property
    def machine(self) -> Machine:
        gpu = Gpu(self.multiprocessors).scaled(self.kernel_speed)
        rates = ("local", "local_channel", "network", "network_channel")
        links = Links(**{name: getattr(Links(), name) * self.link_speed for name in rates})
        return machine_of(self.nodes)._replace(gpu=gpu, links=links, copy_engines=self.copy_engines)


def draw_cluster(rng: random.Random, size: int) -> Cluster:
    """One node, or nodes that are even, uneven, interleaved or in no order."""
    width, first = rng.choice((1, 2, 2, 3, 4)), rng.choice((0, 0, 2))
    placements = (
        [0] * size,
        [(first + rank) // width for rank in range(size)],
        [rank % width for rank in range(size)],
        [rng.randrange(3) for _ in range(size)],
    )
    return Cluster(
        nodes=rng.choices(placements, (3, 4, 1, 1))[0],
        multiprocessors=rng.choice((132, 132, 58, 14)),
        kernel_speed=rng.choice((1, 1e-4, 1e-7)),
        link_speed=rng.choice((1, 1e-3, 1e-6)),
        copy_engines=rng.random() < 0.3,
        in_halves=rng.random() < 0.5,
        chunk_seed=rng.getrandbits(32) if rng.random() < 0.7 else None,
    )


@contextmanager
def planned_for(cluster: Cluster) -> Iterator[None]:
    """Rings of threads are planned as if they ran on `cluster`, and keep to each `Manner`."""
    machine, exchange = cluster.machine, Threaded.exchange
    all_to_alls: list[list[Manner]] = [[] for _ in cluster.nodes]

    def checked(own: Threaded, sends: Messages, receives: Messages, manner: Manner = PLAIN) -> Wait:
        for side in (sends, receives):
            for peer, count in Counter(peer for peer, _ in side).items():
                assert not (manner.within_nodes and machine.is_remote(own.rank, peer))
                assert count <= (manner.all_to_alls or count), "too few all-to-alls"
        if manner.all_to_alls:
            all_to_alls[own.rank].append(manner._replace(spared=False))
        return exchange(own, sends, receives, manner)

    def draw_chunks(model: Model) -> Schedule:
        rng, chunks = random.Random(cluster.chunk_seed), []
        for direction in DIRECTIONS:
            held = rng.choice((1, 1, 1, 0.7, 0.4, 0.2))  # The last three are those of large rings.
            chunks.append(rng.choice(planner._ways_to_cut(model.load.kv_heads, held, direction)))
        return Schedule("gather", model.width, *chunks)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Threaded, "open", return_value=machine))
        stack.enter_context(mock.patch.object(Threaded, "exchange", checked))
        if cluster.in_halves:
            stack.enter_context(mock.patch.object(schedule, "HALVED_BYTES", 0))
        if cluster.chunk_seed is not None:
            stack.enter_context(mock.patch.object(planner, "_choose_chunks", draw_chunks))
        yield
    assert all(x == all_to_alls[0] for x in all_to_alls), "NCCL would hang in an all-to-all"
