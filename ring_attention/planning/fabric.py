"""How NCCL carries the messages of one exchange: on how many channels, and how fast.

A channel is one block of NCCL's kernel, and takes a whole multiprocessor (SM). The rule is that of
`addP2pToPlan` in NCCL's `enqueue.cc`, where the ranks of a communicator share its channels. The
rates are those that NCCL itself budgets for an H100.

With peer memory, a message within a node is a copy instead. It takes no channel, and a GPU's copies
share the full rate of its links.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

# The channels of a communicator: NCCL's default on an NVSwitch node, and the most that it allows.
# On the wide one a message is twice as fast and takes twice the SMs, so each plan chooses.
CHANNELS, WIDE_CHANNELS = 32, 64
_NETWORK_CHANNELS = 4  # The most that a peer gets once a communicator spans nodes.
_SMALLEST_PART = 64 * 2**10  # Bytes. A message is not spread so thin that a channel gets less.
_LARGEST_PART = 16 * 2**20  # Within a node, a message's channels double until none gets more.
LATENCY = 10e-6  # Seconds from the launch of an exchange to its first byte.
COPY_GAP = 3e-6  # Seconds between two copies on a copy engine.
# Large copies leave on several streams, or *lanes*. On one, a copy to a busy receiver would hold up
# those behind it, and leave the sender's links partly idle.
COPY_LANES, _LEAST_BYTES_IN_LANES = 3, 16 * 2**20


class Rates(NamedTuple):
    """Bytes a second, each way."""

    nvlink_channel: float = 10e9
    nvlink: float = 300e9  # All of one GPU's links together.
    network_channel: float = 14e9
    network: float = 50e9  # One GPU's share, at 400 Gb/s.


class Transfer(NamedTuple):
    """One message of an exchange."""

    sender: int
    receiver: int
    nbytes: int


class Fabric(NamedTuple):
    """The ranks of one communicator, and what connects them."""

    size: int
    nodes: tuple[int, ...] | None = None  # Each rank's node, or `None` if all share one.
    rates: Rates = Rates()
    width: int = CHANNELS  # All the communicator's channels.
    copy_engines: bool = False  # Whether messages within a node go through peer memory.
    # With those, the fabric that the group would have used, unless its host carries transfers.
    # A forward pass cuts its keys as it would for that one, and so gives the same bits.
    replaces: "Fabric | None" = None

    def with_peer_memory(self) -> "Fabric":
        return self._replace(copy_engines=True, replaces=self)

    def is_remote(self, sender: int, receiver: int) -> bool:
        return self.nodes is not None and self.nodes[sender] != self.nodes[receiver]

    def is_copy(self, sender: int, receiver: int) -> bool:
        """Whether a copy engine carries a message between these two, and not NCCL."""
        return self.copy_engines and not self.is_remote(sender, receiver)

    def returns_in_batches(self, steps: int) -> bool:
        """Whether, in a pass of `steps`, gradients leave while others of their block are made."""
        return self.copy_engines and self.nodes is None and steps == 2

    def channels(self, nbytes: int) -> int:
        """The channels on which a message of `nbytes` travels."""
        parts = -(-nbytes // _SMALLEST_PART)
        if self.nodes is not None:
            return min(parts, _NETWORK_CHANNELS)
        count = self.width
        while count > 1 and count * self.size > self.width:
            count //= 2
        count = min(count, parts)
        while nbytes > count * _LARGEST_PART and 2 * count <= self.width:
            count *= 2
        return count

    def blocks(self, transfers: Iterable[Transfer]) -> int:
        """The SMs that NCCL takes for one rank's `transfers`.

        A send to the rank `n` ahead shares its channels with a receive from the rank `n` behind.
        """
        by_distance: dict[int, int] = {}
        for sender, receiver, nbytes in transfers:
            if self.is_copy(sender, receiver):
                continue
            distance = (receiver - sender) % self.size
            by_distance[distance] = max(by_distance.get(distance, 0), self.channels(nbytes))
        return min(sum(by_distance.values()), self.width)

    def seconds(self, transfers: Iterable[Transfer], rank: int) -> float:
        """The least time that the `transfers` of `rank` take, once its peers have posted theirs."""
        rates, slowest = self.rates, 0.0
        busy: dict[tuple[bool, bool], float] = {}  # Seconds, by kind of link and by direction.
        for sender, receiver, nbytes in transfers:
            if not nbytes:
                continue
            remote = self.is_remote(sender, receiver)
            seconds = nbytes / (rates.network if remote else rates.nvlink)
            if self.copy_engines and not remote:
                seconds += COPY_GAP
            else:
                channel = rates.network_channel if remote else rates.nvlink_channel
                slowest = max(slowest, nbytes / (self.channels(nbytes) * channel))
            link = remote, sender == rank
            busy[link] = busy.get(link, 0) + seconds
        return LATENCY + max(slowest, *busy.values()) if busy else 0.0


def copy_lanes(sizes: Sequence[int]) -> int:
    """On how many lanes a GPU makes copies of these `sizes`. They take the lanes in turn."""
    return min(len(sizes), COPY_LANES) if sum(sizes) >= _LEAST_BYTES_IN_LANES else 1


def fabric_of(nodes: Iterable[object]) -> Fabric:
    """The fabric of ranks that are on these `nodes`, which may be named in any way."""
    numbers: dict[object, int] = {}
    numbered = tuple(numbers.setdefault(node, len(numbers)) for node in nodes)
    return Fabric(len(numbered), numbered if len(numbers) > 1 else None)
