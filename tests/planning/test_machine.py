"""The channels that NCCL gives a transfer, and the time that follows from them."""

import pytest

from ring_attention.planning.machine import Links, Machine, Transfer, machine_of

MIB = 2**20


@pytest.mark.parametrize(
    ("ranks", "nbytes", "channels"),
    [
        (2, 32 * MIB, 16),
        (8, 32 * MIB, 4),
        (8, 64 * MIB, 4),
        (8, 64 * MIB + 1, 8),
        (8, 512 * MIB, 32),
        (8, 4096 * MIB, 32),
        (3, 32 * MIB, 8),
        (8, 100_000, 2),
        (8, 1, 1),
        (8, 0, 0),
        (64, MIB, 1),
    ],
)
def test_channels_within_a_node(ranks, nbytes, channels):
    assert Machine(ranks).channels(nbytes) == channels


@pytest.mark.parametrize(
    ("ranks", "most", "channels"), [(16, 4, 4), (64, 4, 4), (128, 4, 2), (64, 2, 2), (72, 2, 1)]
)
def test_channels_across_nodes(ranks, most, channels):
    machine = machine_of(rank // 8 for rank in range(ranks))
    assert machine._replace(links=Links(network_channels=most)).channels(32 * MIB) == channels


def test_a_peer_takes_12_mib_for_each_channel_that_it_may_get():
    assert Machine(8).buffer_bytes(7) == 2688 * MIB
    assert Machine(8, links=Links(local_channels=2)).buffer_bytes(7) == 168 * MIB


def test_a_send_and_a_receive_over_one_distance_share_their_sms():
    eight, size = Machine(8), 32 * MIB
    neighbours = [Transfer(3, 4, size), Transfer(2, 3, size)]
    assert eight.blocks(neighbours) == 4
    assert eight.blocks([*neighbours, Transfer(3, 5, size), Transfer(1, 3, size)]) == 8
    assert eight.blocks([Transfer(3, 4, size), Transfer(4, 3, size)]) == 8
    assert eight.blocks([Transfer(0, peer, size) for peer in range(1, 8)]) == 28
    assert eight.blocks([Transfer(0, peer, 16 * size) for peer in range(1, 8)]) == 32


def test_a_transfer_is_as_slow_as_its_channels_or_its_link():
    def rate(machine, peers, nbytes):
        transfers = [Transfer(0, peer, nbytes) for peer in peers]
        return len(peers) * nbytes / machine.seconds(transfers, 0)

    two_nodes = machine_of("a" * 8 + "b" * 8)
    assert rate(Machine(8), [1], 64 * MIB) == pytest.approx(60e9, rel=0.01)
    assert rate(Machine(8), range(1, 8), 512 * MIB) == pytest.approx(300e9, rel=0.01)
    assert rate(two_nodes, [1], 512 * MIB) == pytest.approx(60e9, rel=0.01)
    assert rate(two_nodes, [8, 9], 512 * MIB) == pytest.approx(50e9, rel=0.01)
    assert rate(Machine(8), [1, 1], 64 * MIB) == pytest.approx(60e9, rel=0.01)
    assert Machine(8).seconds([], 0) == 0


def test_nodes_are_numbered_in_order():
    assert machine_of(["x", "x"]) == Machine(2)
    assert machine_of(["y", "x", "y"]).nodes == (0, 1, 0)
