"""Announcements between hosts that are threads, which lets a test have many of them."""

import collections
import functools
import os
import re
import socket
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from ring_attention.transport import LostPeerError
from ring_attention.transport.check import hosts, tree
from ring_attention.transport.check.rendezvous import Member, meet
from ring_attention.transport.check.store import Board
from two_nodes import ADDRESSES, FIRST, two_nodes


def _on_each(ranks, function):
    """Each rank's result, or its `LostPeerError`."""

    def run(rank):
        try:
            return function(rank)
        except LostPeerError as error:
            return error

    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(run, ranks))


@pytest.fixture
def make_hosts(monkeypatch):
    """`make_hosts(size, timeout)`: every rank's `Hosts`, set up, in teams of three."""
    monkeypatch.setattr(tree, "TEAM_SIZE", 3)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    made = []

    def make(size, timeout=30):
        monkeypatch.setattr(hosts, "group_timeout", lambda group: timedelta(seconds=timeout))
        store = dist.HashStore()
        for rank in range(size):
            place = {"rank": lambda rank=rank: rank, "size": lambda: size}
            made.append(hosts.Hosts(SimpleNamespace(**place, get_group_store=lambda: store)))
        assert _on_each(made, lambda host: host.announce(b"")()) == [[b""] * size] * size
        assert all(host._relay is not None for host in made)
        return made

    yield make
    _on_each(made, hosts.Hosts.close)


@pytest.mark.parametrize("size", [*range(2, 20), 63, 64, 65, 100, 513, 1000, 1024])
def test_every_rank_hears_of_all_in_few_rounds(size):
    left = {rank: tree.rounds(rank, size) for rank in range(size)}
    assert max(map(len, left.values())) <= (1 if size <= 8 else 3 if size <= 64 else 7)
    assert max(sum(len(x.tell) for x in rounds) for rounds in left.values()) <= 28
    heard, packets, told = [1 << rank for rank in range(size)], {}, set()
    for _ in range(16):
        for rank, rounds in left.items():
            if rounds and (rank, len(rounds)) not in told:
                told.add((rank, len(rounds)))
                for peer in rounds[0].tell:
                    assert any(peer in team for team in tree.teams(rank, size))
                    packets[rank, peer] = heard[rank]
            if rounds and all((peer, rank) in packets for peer in rounds[0].hear):
                for peer in rounds.pop(0).hear:
                    heard[rank] |= packets.pop((peer, rank))
    assert not packets
    assert not any(left.values())
    assert heard == [2**size - 1] * size


@pytest.mark.parametrize("size", [2, 3, 4, 11])
def test_messages_of_any_length_arrive(make_hosts, size):
    ranks = make_hosts(size)
    for lengths in ([0], [5], [0, 1, 5], [3_000_000, 3, 2_000_000]):
        messages = [(b" 1\n\0" * 750_000)[: lengths[r % len(lengths)]] for r in range(size)]
        found = _on_each(ranks, lambda host, given=messages: host.announce(given[host.rank])())
        assert found == [messages] * size


def test_ranks_that_do_not_wait_still_pass_messages_on(make_hosts):
    ranks, idle = make_hosts(11), (0, 3, 9)
    turns = [[b"%d %d" % (turn, rank) * 200 for rank in range(11)] for turn in range(3)]
    for rank in idle:
        for messages in turns:
            ranks[rank].announce(messages[rank])
    others = [host for host in ranks if host.rank not in idle]
    found = _on_each(others, lambda host: [host.announce(x[host.rank])() for x in turns])
    assert found == [turns] * 8
    assert _on_each(ranks, lambda host: host.announce(b"next")()) == [[b"next"] * 11] * 11


def test_a_lost_rank_makes_all_others_raise_from_then_on(make_hosts):
    ranks = make_hosts(7, timeout=3)
    others = [host for host in ranks if host.rank != 4]
    for patience in (8, 1):
        began = time.monotonic()
        errors = _on_each(others, lambda host: host.announce(b"")())
        assert time.monotonic() - began < patience
        assert all(isinstance(error, LostPeerError) for error in errors)
        assert "in vain for rank 4." in str(errors[3])  # Rank 3 leads its team.


def test_closing_ends_an_announcement_that_no_one_answers(make_hosts, monkeypatch):
    monkeypatch.setattr(hosts, "_GRACE", 0.5)
    host, _ = make_hosts(2)
    host.announce(b"")
    assert any("ring_attention" in thread.name for thread in threading.enumerate())
    host.close()
    assert not any("ring_attention" in thread.name for thread in threading.enumerate())
    with pytest.raises(RuntimeError, match="has been destroyed"):
        host.announce(b"")()


@pytest.mark.parametrize("in_a_file", [False, True])
def test_ranks_meet_whatever_earlier_ones_left_in_the_store(in_a_file, tmp_path):
    store = dist.FileStore(str(tmp_path / "store")) if in_a_file else dist.HashStore()

    def attend(size, timeout, late, rank):
        time.sleep(0.05 * (rank == late))
        return meet(store, Member(rank, size, timeout)).add("present", 1)

    for size, absent in [(3, None), (3, 2), (2, None), (4, 0), (4, None), (4, 0), (3, None)]:
        present = [rank for rank in range(size) if rank != absent]
        for late in (0, 1):
            timeout = 30 if absent is None else 0.3
            found = _on_each(present, functools.partial(attend, size, timeout, late))
            if absent is None:
                assert sorted(found) == list(range(1, size + 1))  # One room, and a new one.
            else:
                assert all(f"in vain for rank {absent}." in str(error) for error in found)


class _Metered:
    """A store that counts each kind of request."""

    def __init__(self):
        self.store, self.requests = dist.HashStore(), collections.Counter()

    def __getattr__(self, name):
        self.requests[name] += 1
        return getattr(self.store, name)


@pytest.mark.parametrize("size", [2, 7, 64])
def test_on_a_board_only_a_difference_makes_ranks_read_each_others_messages(size):
    store = _Metered()
    boards = [Board(store, Member(rank, size, 30)) for rank in range(size)]
    for odd in (None, size - 1, None):
        messages = [b"odd \n" if rank == odd else b"" for rank in range(size)]
        store.requests.clear()
        found = _on_each(range(size), lambda rank, given=messages: boards[rank].gather(given[rank]))
        assert found == [messages] * size
        assert store.requests["get"] == (0 if odd is None else size)
    assert store.num_keys() == 2  # Those of the last turn.


def test_connections_that_do_not_greet_hold_no_one_up(make_hosts, monkeypatch):
    strangers, connect = [], socket.create_connection

    def after_strangers(address, timeout):
        silent, halting, reset, wrong = (connect(address, timeout) for _ in range(4))
        halting.sendall(b"GET")
        wrong.sendall(bytes(24))
        reset.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        reset.close()
        strangers.extend([silent, halting, wrong])
        return connect(address, timeout)

    monkeypatch.setattr(socket, "create_connection", after_strangers)
    make_hosts(2)  # This asserts that they are connected, and do not keep to the store.
    assert strangers
    for connection in strangers:
        connection.close()


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's options")
def test_idle_wires_are_kept_alive(make_hosts):
    for host in make_hosts(2):
        [wire] = host._relay.wires._wires.values()
        assert wire.connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert wire.connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 60


_OWN_ADDRESSES = """
import os, socket, sys
from ring_attention.transport.check.sockets import _own_address

socket.gethostname = lambda: "localhost"
os.environ.pop("MASTER_ADDR", None)
for os.environ["NCCL_SOCKET_IFNAME"] in sys.argv[1:]:
    print("address", _own_address(None)[1])
"""


def test_without_a_server_a_host_takes_the_interface_that_nccl_is_given(tmp_path):
    settings = dict.fromkeys(["cab", "ib,cab", "=cable", "^docker", "^=cab"], ADDRESSES[FIRST])
    settings |= dict.fromkeys(["", "lo", "=cab", "^cab"], "127.0.0.1")
    with two_nodes(tmp_path) as nodes:
        command = sys.executable, "-c", _OWN_ADDRESSES, *settings
        output = nodes.run(*command, PYTHONPATH=os.pathsep.join(sys.path))
    assert re.findall("address (.*)", output) == list(settings.values())
