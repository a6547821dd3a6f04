"""The machine that a ring is planned for: its GPUs, their links, and how NCCL uses those.

NCCL carries a message on some *channels*. A channel is one block of its kernel, and takes a whole
multiprocessor (SM). The rules are those of `addP2pToPlan` in NCCL's `enqueue.cc` and of
`ncclTopoComputeP2pChannels` in its `paths.cc`. With peer memory, a message within a node is a copy
instead. It takes no channel, and a GPU's copies share the full rate of its links.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

Direction = Literal["forward", "backward"]

DIRECTIONS: tuple[Direction, Direction] = "forward", "backward"
NODE_SIZE = 8  # The ranks of a node, where nothing says how many there are.
KEY_TILE = 128  # Keys that are split between launches are split where a kernel's tile ends.
CHANNELS = 32  # Of each communicator: NCCL's default on an NVSwitch node.
# A peer's first message connects all its channels. Each takes 10 MiB to receive and 2 to send.
_CHANNEL_BYTES = 12 * 2**20
_SMALLEST_PART = 64 * 2**10  # Bytes. A message is not spread so thin that a channel gets less.
_LARGEST_PART = 16 * 2**20  # Within a node, a message's channels double until none gets more.
_PEERS_A_BATCH = 8  # Across nodes, NCCL halves a peer's channels until batches of so many all fit.
_MOST_CONNECTED = 16
LATENCY = 10e-6  # Seconds from the launch of an exchange to its first byte.
COPY_GAP = 3e-6  # Seconds between two copies on a copy engine.
# Large copies leave on several streams, or *lanes*. On one, a copy to a busy receiver would hold up
# those behind it, and leave the sender's links partly idle.
COPY_LANES, _LEAST_BYTES_IN_LANES = 3, 4 * 2**20
_BACKWARD_WORK = 2.5  # The backward pass has five matrix products to the forward's two.


class Gpu(NamedTuple):
    """One GPU with its kernels. The defaults are an H100's."""

    multiprocessors: int = 132
    forward_flops: float = 720e12  # A second, on whole tiles.
    backward_flops: float = 650e12
    memory_rate: float = 2.5e12  # Bytes read or written a second, by copies, adds and casts.

    def pair_seconds(self, pair_flops: int, direction: Direction) -> float:
        """The time of a visible pair, whose forward pass has `pair_flops`, on all the SMs."""
        if direction == "forward":
            return pair_flops / self.forward_flops
        return _BACKWARD_WORK * pair_flops / self.backward_flops

    def scaled(self, speed: float) -> "Gpu":
        """A GPU whose kernels run `speed` times as fast."""
        forward, backward = speed * self.forward_flops, speed * self.backward_flops
        return self._replace(forward_flops=forward, backward_flops=backward)


class Links(NamedTuple):
    """What connects the GPUs. Rates are in bytes a second, each way.

    The defaults are NVSwitch within a node, and 400 Gb/s for each GPU between nodes.
    """

    local: float = 300e9  # All of one GPU's links within its node.
    local_channel: float = 15e9
    local_channels: int = CHANNELS  # The most that a peer gets.
    network: float = 50e9
    network_channel: float = 14e9
    network_channels: int = 4  # The most that any peer gets once a communicator spans nodes.


class Transfer(NamedTuple):
    """One message of an exchange."""

    sender: int
    receiver: int
    nbytes: int


class Machine(NamedTuple):
    """The ranks of one communicator, and what connects them. It is the same on all of them."""

    size: int
    nodes: tuple[int, ...] | None = None  # Each rank's node, or `None` if all share one.
    gpu: Gpu = Gpu()
    links: Links = Links()
    copy_engines: bool = False  # Whether messages within a node are copies, which take no SM.
    on_host: bool = False  # Whether the hosts carry all messages, as gloo's do.

    def is_remote(self, sender: int, receiver: int) -> bool:
        return self.nodes is not None and self.nodes[sender] != self.nodes[receiver]

    def is_copy(self, sender: int, receiver: int) -> bool:
        """Whether a copy engine carries a message between these two, and not NCCL."""
        return self.copy_engines and not self.is_remote(sender, receiver)

    def neighbours(self, rank: int) -> list[int]:
        """The ranks of `rank`'s node, itself included."""
        return [other for other in range(self.size) if not self.is_remote(rank, other)]

    def node_of(self, rank: int) -> "Machine":
        """The communicator of `rank`'s node, which numbers its ranks from 0."""
        return self._replace(size=len(self.neighbours(rank)), nodes=None)

    def keeps_within_nodes(self, width: int) -> bool:
        """Whether each group of `width` neighbouring ranks lies in one node."""
        return not any(self.is_remote(rank, rank - rank % width) for rank in range(self.size))

    @property
    def suits_all_to_alls(self) -> bool:
        """Whether NCCL carries all messages, among so few ranks that all may be connected."""
        return not (self.on_host or self.copy_engines) and self.size <= _MOST_CONNECTED

    @property
    def peer_channels(self) -> int:
        """The most channels that a message gets."""
        if self.nodes is None:
            return self.links.local_channels
        count, batches = self.links.network_channels, -(-self.size // _PEERS_A_BATCH)
        while count > 1 and count * batches > self.links.network_channels * _PEERS_A_BATCH:
            count //= 2
        return count

    def channels(self, nbytes: int) -> int:
        """The channels on which a message of `nbytes` travels."""
        parts, most = -(-nbytes // _SMALLEST_PART), self.peer_channels
        if self.nodes is not None:
            return min(parts, most)
        count = most
        while count > 1 and count * self.size > CHANNELS:
            count //= 2
        count = min(count, parts)
        while nbytes > count * _LARGEST_PART and 2 * count <= most:
            count *= 2
        return count

    def buffer_bytes(self, peers: int) -> int:
        """The memory that NCCL takes, outside PyTorch's allocator, to reach so many `peers`."""
        return peers * self.peer_channels * _CHANNEL_BYTES

    def blocks(self, transfers: Iterable[Transfer]) -> int:
        """The SMs that one rank's `transfers` take.

        A send to the rank `n` ahead shares its channels with a receive from the rank `n` behind.
        """
        by_distance: dict[int, int] = {}
        for sender, receiver, nbytes in transfers:
            if not (self.on_host or self.is_copy(sender, receiver)):
                distance = (receiver - sender) % self.size
                by_distance[distance] = max(by_distance.get(distance, 0), self.channels(nbytes))
        return min(sum(by_distance.values()), CHANNELS)

    def spared_sms(self, transfers: Iterable[Transfer]) -> int:
        """The SMs that a kernel leaves free for `transfers`.

        NCCL's blocks that find no SM start as others end, so a small GPU need not spare them all.
        """
        return min(self.blocks(transfers), self.gpu.multiprocessors // 4)

    def seconds(self, transfers: Iterable[Transfer], rank: int) -> float:
        """The least time that the `transfers` of `rank` take, once its peers have posted theirs."""
        links = self.links
        # Seconds, by kind of link and direction, and by the pair whose channels carry a message.
        busy: dict[tuple[object, ...], float] = {}
        for sender, receiver, nbytes in transfers:
            if not nbytes:
                continue
            remote = self.is_remote(sender, receiver)
            seconds = nbytes / (links.network if remote else links.local)
            if self.copy_engines and not remote:
                seconds += COPY_GAP
            else:
                channel = links.network_channel if remote else links.local_channel
                pair = "channels", sender, receiver
                busy[pair] = busy.get(pair, 0) + nbytes / (self.channels(nbytes) * channel)
            link = "link", remote, sender == rank
            busy[link] = busy.get(link, 0) + seconds
        return LATENCY + max(busy.values()) if busy else 0.0


def copy_lanes(sizes: Sequence[int]) -> int:
    """On how many lanes a GPU makes copies of these `sizes`. They take the lanes in turn."""
    return min(len(sizes), COPY_LANES) if sum(sizes) >= _LEAST_BYTES_IN_LANES else 1


def machine_of(nodes: Iterable[object]) -> Machine:
    """The default machine, for ranks that are on these `nodes`, which may be named in any way."""
    numbers: dict[object, int] = {}
    numbered = tuple(numbers.setdefault(node, len(numbers)) for node in nodes)
    return Machine(len(numbered), numbered if len(numbers) > 1 else None)
