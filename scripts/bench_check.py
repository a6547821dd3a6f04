"""What `Ring(check=True)` costs: one emulated rank, whose peers are processes on a real store."""

import multiprocessing
import statistics
import time
from datetime import timedelta

import click
import torch
import torch.distributed as dist

from ring_attention import Ring
from ring_attention.cli.ring_speed import mean_seconds
from ring_attention.launch import World
from ring_attention.transport.base import Collect
from ring_attention.transport.board import Board
from support.emulation import Emulated
from support.ring_measures import Bench

_HOST, _PATIENCE, _STOP = "127.0.0.1", timedelta(seconds=120), b"stop"


class _Announcing(Emulated):
    """Its announcements really travel, and its peers' answers count as equal to its own."""

    board: Board

    def announce(self, message: bytes) -> Collect:
        collect = self.board.announce(message)
        return lambda: [message] * len(collect())


def _peer(port: int, rank: int, size: int) -> None:
    board = Board(dist.TCPStore(_HOST, port, timeout=_PATIENCE), rank, size, _PATIENCE)
    while _STOP not in board.announce(bytes(32))():
        pass


@click.command(context_settings={"show_default": True})
@click.option("--ranks", type=click.IntRange(2), default=8)
@click.option("--tokens", type=click.IntRange(1), default=8192, help="On each rank.")
@click.option("--seconds", default=0.25, help="Of each timed run.")
@click.option("--rounds", type=click.IntRange(2), default=16, help="Pairs of timed runs.")
@click.option("--device", "where", default="cuda" if torch.cuda.is_available() else "cpu")
def main(ranks: int, tokens: int, seconds: float, rounds: int, where: str) -> None:
    """Time a causal forward and backward pass with and without the check, and the check alone."""
    store = dist.TCPStore(_HOST, 0, is_master=True, wait_for_workers=False)
    for rank in range(1, ranks):
        spawn = multiprocessing.get_context("spawn")
        spawn.Process(target=_peer, args=(store.port, rank, ranks), daemon=True).start()
    bench = Bench(32, 8, 128, torch.bfloat16, torch.device(where), "auto", seconds)
    transport, tensors = _Announcing(0, ranks, bench.loopback(tokens)), bench.tensors(tokens)
    transport.board = Board(store, 0, ranks, _PATIENCE)
    rings = {check: Ring(tokens * ranks, transport, check=check) for check in (False, True)}

    def step(check: bool) -> float:
        alone = World(bench.device)
        return mean_seconds(alone, lambda: bench.step(tensors, ring=rings[check]), seconds)

    def host(check: bool) -> float:
        """The whole of a call's host time, on a batch that leaves the device nothing to do."""
        times, empty = [], [x[:0] for x in tensors]
        for _ in range(200):
            began = time.perf_counter()
            bench.step(empty, ring=rings[check])
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    # Single runs differ by more than the check costs, so many are paired, in alternating order.
    pairs = [{check: step(check) for check in (i % 2 == 1, i % 2 == 0)} for i in range(rounds)]
    plain, checked = (statistics.mean(x[check] for x in pairs) for check in (False, True))
    error = statistics.stdev(x[True] - x[False] for x in pairs) / rounds**0.5
    added = host(True) - host(False)
    transport.board.announce(_STOP)()
    for peer in multiprocessing.active_children():
        peer.join()
    click.echo(f"One emulated rank of {ranks}, {tokens} tokens a rank, forward and backward")
    click.echo(f"unchecked {plain * 1e3:.2f} ms, checked {checked * 1e3:.2f} ms")
    click.echo(f"cost {checked / plain - 1:.2%}, with a standard error of {error / plain:.2%}")
    click.echo(f"both checks: {added * 1e3:.2f} ms of host time, {added / plain:.2%} if none hides")


if __name__ == "__main__":
    main()
