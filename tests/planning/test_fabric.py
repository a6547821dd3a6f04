"""The channels that NCCL gives a transfer, and the time that follows from them."""

import pytest

from ring_attention.planning.fabric import WIDE_CHANNELS, Fabric, Transfer, fabric_of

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
    assert Fabric(ranks).channels(nbytes) == channels


def test_a_wide_communicator_doubles_the_channels_only_within_a_node():
    assert Fabric(8, width=WIDE_CHANNELS).channels(32 * MIB) == 8
    assert fabric_of("ab")._replace(width=WIDE_CHANNELS).channels(32 * MIB) == 4


def test_a_send_and_a_receive_over_one_distance_share_their_sms():
    eight, size = Fabric(8), 32 * MIB
    neighbours = [Transfer(3, 4, size), Transfer(2, 3, size)]
    assert eight.blocks(neighbours) == 4
    assert eight.blocks([*neighbours, Transfer(3, 5, size), Transfer(1, 3, size)]) == 8
    assert eight.blocks([Transfer(3, 4, size), Transfer(4, 3, size)]) == 8
    assert eight.blocks([Transfer(0, peer, size) for peer in range(1, 8)]) == 28
    assert eight.blocks([Transfer(0, peer, 16 * size) for peer in range(1, 8)]) == 32


def test_a_transfer_is_as_slow_as_its_channels_or_its_link():
    def rate(fabric, peers, nbytes):
        transfers = [Transfer(0, peer, nbytes) for peer in peers]
        return len(peers) * nbytes / fabric.seconds(transfers, 0)

    two_nodes = fabric_of("a" * 8 + "b" * 8)
    assert rate(Fabric(8), [1], 64 * MIB) == pytest.approx(40e9, rel=0.01)
    assert rate(Fabric(8), range(1, 8), 512 * MIB) == pytest.approx(300e9, rel=0.01)
    assert rate(two_nodes, [1], 512 * MIB) == pytest.approx(40e9, rel=0.01)
    assert rate(two_nodes, [8, 9], 512 * MIB) == pytest.approx(50e9, rel=0.01)
    assert Fabric(8).seconds([], 0) == 0


def test_nodes_are_numbered_in_order():
    assert fabric_of(["x", "x"]) == Fabric(2)
    assert fabric_of(["y", "x", "y"]).nodes == (0, 1, 0)
