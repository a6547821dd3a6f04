"""A coarse model of a pass's time, by which the planner chooses and `ring-attention plan` predicts.

It follows the busiest of a sample of ranks. Nothing is measured, so all ranks get the same answer.
A call takes as long as the slower of the GPU and its host, whose speed is not known.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from ring_attention.planning.demand import Demand
from ring_attention.planning.machine import DIRECTIONS, LATENCY, Direction, Machine, Transfer
from ring_attention.planning.program import Manner
from ring_attention.planning.ring_program import work_beside
from ring_attention.planning.schedule import Chunks, HeadShare, Load, Schedule
from ring_attention.planning.survey import Sample

_EDGE_KEYS = 128  # Partly masked tiles cost each query that a launch serves so many keys.
_CARRY_SPEEDUP = 2  # A launch partly hides the traffic of its fp32 sums.
# The GPU's seconds to start a launch and to drain it, and for a chunk with its small kernels.
_LAUNCH_SECONDS, _CHUNK_SECONDS = 10e-6, {"forward": 35e-6, "backward": 60e-6}
_STEP_SECONDS = 40e-6  # What a step of a ring takes beyond its launch and its sums.
# A gather's launch spares SMs if it takes at most so many times as long as the exchange beside it.
MOST_SPARING = 3.0
# The host's seconds: for a pass with autograd and the ranks' check, for a step or a chunk without
# its messages, for an exchange, for NCCL's part in one, and for an all-to-all of a head split.
_HOST_PASS, _HOST_STEP = 270e-6, {"forward": 115e-6, "backward": 150e-6}
_HOST_EXCHANGE, _HOST_NCCL, _HOST_ALL_TO_ALL = 55e-6, 125e-6, 400e-6
_HOST_MESSAGE, _HOST_COPY = 20e-6, 8e-6  # For a message that NCCL is given singly, and for a copy.
_BUSY_HOST = 2  # A shared or sandboxed host takes so many times as long.


class Cost(NamedTuple):
    """The seconds that some work keeps the slowest GPU busy, and its host."""

    device: float
    host: float

    @property
    def seconds(self) -> float:
        """The mean of a quiet host and a busy one, so that no choice only just keeps up."""
        return (max(self.device, self.host) + max(self.device, _BUSY_HOST * self.host)) / 2

    def then(self, other: "Cost") -> "Cost":
        return Cost(self.device + other.device, self.host + other.host)


class _Price(NamedTuple):
    """What one exchange takes."""

    seconds: float
    spared: float  # The share of the SMs that NCCL needs meanwhile.
    host: float


def is_all_to_all(demand: Demand, machine: Machine) -> bool:
    """Whether a gather's ranks have so many peers that one call for all costs the host least."""
    return machine.suits_all_to_alls and len(demand.hops) > 2


class Model:
    """Times the passes of a `demand` among groups of ranks that each have this `share` of heads."""

    def __init__(
        self, demand: Demand, samples: Sequence[Sample], share: HeadShare, machine: Machine
    ) -> None:
        self.demand, self.samples, self.share, self.machine = demand, samples, share, machine
        self.load, self.width = share.load, machine.size // demand.size
        self._queries = max(sample.queries for sample in samples)
        self._pairs = max(sum(sample.pairs) for sample in samples)
        self._keys = max(sample.keys for sample in samples)

    def seconds(self, schedule: Schedule) -> float:
        """Both passes."""
        forward = self.cost("forward", schedule.forward)
        return forward.then(self.cost("backward", schedule.backward)).seconds

    def cost(self, direction: Direction, chunks: Chunks | None) -> Cost:
        """One pass of a gather in these `chunks`, or else of a ring."""
        if chunks is not None and self.demand.hops:
            device, host = self._gather(direction, chunks)
        else:
            device, host = self._ring(direction)
        if direction == "backward":
            device += around_backward(self.load, self.machine, self._queries)
        if self.width > 1:
            device, host = self._with_head_split(Cost(device, host), direction)
        return Cost(device, _HOST_PASS + host)

    def least_ring_seconds(self) -> float:
        """A quick lower bound on both passes of the ring strategy: what its steps cost the host."""
        steps = 1 + max(self.demand.hops, default=0)
        return 2 * _HOST_PASS + steps * (sum(_HOST_STEP.values()) + 2 * _HOST_EXCHANGE)

    @property
    def manner(self) -> Manner:
        """Of the head split's all-to-alls. Copies need no communicator within a node."""
        machine, within = self.machine, self.machine.keeps_within_nodes(self.width)
        together = (machine.node_of(0) if within else machine).suits_all_to_alls
        return Manner(int(together), within and not machine.copy_engines)

    @cached_property
    def block_keys(self) -> int:
        """The most keys that a rank gathers, or that it serves, with its own."""
        sides = (side for sample in self.samples for side in (sample.fetched, sample.served))
        return self._keys + max(
            sum(len(span) for spans in side for span in spans) for side in sides
        )

    def _gather(self, direction: Direction, chunks: Chunks) -> Cost:
        """Each chunk runs beside the fetch of the next, and the return of the one before."""
        each, backward, whole = chunks.each(), direction == "backward", self._fetch
        shares = [chunk.traffic for chunk in each]
        kernels = kernel_seconds(self.load, self.machine, direction, self._pairs, self._queries)
        # Own keys are packed and placed. Backward, the gradients that come home are also summed.
        moved = (2 + 2 * all(shares)) * self._keys + backward * (self.block_keys + self._keys)
        device = (shares[0] + backward * shares[-1]) * whole.seconds + (1 + backward) * LATENCY
        device += self._moving(moved * self._key_bytes) + len(each) * _CHUNK_SECONDS[direction]
        for before, chunk, after in zip([0, *shares], each, [*shares[1:], 0], strict=False):
            transfer = (after + backward * before) * whole.seconds
            keys = self._own_work * chunk.own.fraction
            keys += (1 - self._own_work) * chunk.messages.fraction
            kernel = kernels * chunk.heads.fraction * keys
            spares = kernel <= MOST_SPARING * transfer or not chunk.messages.fraction
            slowed = kernel / (1 - whole.spared) if spares else transfer
            device += max(kernel + whole.spared * slowed, transfer)
        if chunks.by == "keys":  # Each launch reads all queries. Forward, it carries their output.
            again = kernel_seconds(self.load, self.machine, direction, 0, self._queries)
            carry = 0 if backward else self._moving(2 * self._queries * self.load.sum_bytes)
            device += (len(each) - 1) * (again + carry)
        exchanges = (1 + backward) * sum(map(bool, shares))
        return Cost(device, len(each) * _HOST_STEP[direction] + exchanges * whole.host)

    @cached_property
    def _own_work(self) -> float:
        """The share of the work that is with own keys."""
        return sum(x.pairs[0] for x in self.samples) / max(
            sum(sum(x.pairs) for x in self.samples), 1
        )

    @cached_property
    def _fetch(self) -> _Price:
        """The fetch of all chunks, each of which is taken to be a quarter, on the slowest rank."""
        prices, size = [], self.demand.size
        for sample in self.samples:
            own, transfers = sample.rank * self.width, []
            for hop in self.demand.hops:
                owner, reader = ((sample.rank + way * hop) % size * self.width for way in (-1, 1))
                for spans, ends in (
                    (sample.fetched[hop], (owner, own)),
                    (sample.served[hop], (own, reader)),
                ):
                    if spans:
                        nbytes = sum(map(len, spans)) * self._key_bytes
                        transfers.append(Transfer(*ends, -(-nbytes // 4)))
            prices.append(self._price(transfers, own, is_all_to_all(self.demand, self.machine)))
        seconds, spared, host = map(max, zip(*prices, strict=True))
        return _Price(4 * max(seconds - LATENCY, 0), spared, host)

    def _ring(self, direction: Direction) -> Cost:
        """Each step runs beside the fetch of the next, and the gradients of the one before."""
        load, backward = self.load, direction == "backward"
        count = 1 + max(self.demand.hops, default=0)
        lent = [max(each) for each in zip(*(_blocks_lent(x, count) for x in self.samples))]  # noqa: B905
        work = list(self._steps(direction, count))
        if count == 1:
            return Cost(work[0], _HOST_STEP[direction])
        if backward:  # A third of own keys run first, and the others last.
            work = [work[0] / 3, *work[1:], 2 * work[0] / 3]
        wide, prices = load.gradient_row(wide=True).nbytes, dict[tuple[int, int], _Price]()
        # Own keys are packed. Backward, their two chains of sums are added, and then rounded.
        device = self._moving(self._keys * (2 * self._key_bytes + backward * 7 * wide))
        host = 0.0
        for index, kernel in enumerate(work):
            sizes = lent[index + 1] * self._key_bytes, (backward and index > 1) * lent[index - 1]
            if sizes not in prices:
                hops = ((self.width, sizes[0]), (2 * self.width, sizes[1] * wide))
                prices[sizes] = self._price(_both_ways(hops, self.machine.size), rank=0)
            seconds, spared, posting = prices[sizes]
            slowed = spared / (1 - spared) * work_beside(kernel, seconds, spared)
            device += max(kernel + slowed, seconds)
            host += _HOST_STEP["forward"] + posting
        return Cost(device, host)

    def _steps(self, direction: Direction, count: int) -> Iterator[float]:
        """The seconds of the longest kernel of each step of a ring, with the sums it carries."""
        load = self.load
        carried = 2 * self._queries * load.sum_bytes
        if direction == "backward":
            carried = self._keys * load.gradient_row(wide=True).nbytes
        carry = (count > 1) * (self._moving(carried) / _CARRY_SPEEDUP + _STEP_SECONDS)
        for hop in range(count):
            pairs = max(sample.pairs[hop] for sample in self.samples)
            queries = self._queries if hop == 0 else 0
            yield carry + kernel_seconds(load, self.machine, direction, pairs, queries)

    def _with_head_split(self, half: Cost, direction: Direction) -> Cost:
        """A pass in which each half of the heads has an all-to-all before it and one after.

        The first arrival and the last return have no kernel beside them. The others do, and take
        their SMs from it while they last.
        """
        halves, (bare, taken, copies) = self.share.halves, self._all_to_alls[direction]
        kernels = max(halves * half.device + (halves - 1) * taken, (halves - 1) * bare)
        return Cost(bare + kernels + halves * copies, halves * (half.host + 2 * _HOST_ALL_TO_ALL))

    @cached_property
    def _all_to_alls(self) -> dict[Direction, tuple[float, float, float]]:
        """The seconds of a half's two: on the links, taken from a kernel, and in their copies."""
        load, machine, found = self.load, self.machine, {}
        machine = machine.node_of(0) if machine.keeps_within_nodes(self.width) else machine
        pairs = [pair for peer in range(1, self.width) for pair in ((0, peer), (peer, 0))]
        inputs = self._queries * load.query_bytes + self._keys * self._key_bytes
        output = self._queries * load.output_bytes
        for direction, sizes in zip(DIRECTIONS, ((inputs, output), (inputs + output, inputs))):  # noqa: B905
            bare = taken = 0.0
            for nbytes in sizes:
                transfers = [Transfer(*pair, nbytes // self.width) for pair in pairs]
                bare += (seconds := machine.seconds(transfers, 0))
                taken += seconds * machine.blocks(transfers) / machine.gpu.multiprocessors
            # Packing and unpacking each read and write.
            found[direction] = bare, taken, self._moving(4 * sum(sizes))
        return found

    def _price(self, transfers: Sequence[Transfer], rank: int, all_to_all: bool = False) -> _Price:
        machine = self.machine
        copies = [x for x in transfers if machine.is_copy(x.sender, x.receiver)]
        host = _HOST_EXCHANGE * bool(transfers) + _HOST_COPY * sum(x.sender == rank for x in copies)
        if messages := len(transfers) - len(copies):
            host += _HOST_NCCL + (0 if all_to_all else _HOST_MESSAGE * messages)
        spared = machine.spared_sms(transfers) / machine.gpu.multiprocessors
        return _Price(machine.seconds(transfers, rank), spared, host)

    @cached_property
    def _key_bytes(self) -> int:
        return self.load.key_row().nbytes

    def _moving(self, nbytes: float) -> float:
        return nbytes / self.machine.gpu.memory_rate


def least_network_seconds(demand: Demand, load: Load, machine: Machine) -> float:
    """A quick lower bound on both passes without a head split: each fetches from other nodes."""
    if machine.nodes is None or demand.reads is None:
        return 0.0
    (readers, owners, keys), nodes = demand.reads, demand.reads.keys.new_tensor(machine.nodes)
    far = keys.new_zeros(demand.size).index_add_(
        0, readers, keys * (nodes[readers] != nodes[owners])
    )
    return 2 * int(far.max()) * load.key_row().nbytes / machine.links.network


def kernel_seconds(
    load: Load, machine: Machine, direction: Direction, pairs: float, queries: int
) -> float:
    """One launch on so many visible `pairs` of a batch row, which so many `queries` have."""
    pair = machine.gpu.pair_seconds(load.pair_flops, direction)
    return (pairs + queries * _EDGE_KEYS) * pair + _LAUNCH_SECONDS


def around_backward(load: Load, machine: Machine, queries: int) -> float:
    """Reading the output and its gradient, and clearing and rounding the sums of dQ."""
    return 2 * queries * (load.output_bytes + load.sum_bytes) / machine.gpu.memory_rate


def _blocks_lent(sample: Sample, count: int) -> list[int]:
    """How many of the rank's keys travel as far as each hop of a ring, or further."""
    lengths, start, stop = [0] * (count + 2), sample.keys, 0
    for hop in reversed(range(1, count)):
        if spans := sample.served[hop]:
            start, stop = min(start, spans[0].start), max(stop, spans[-1].stop)
        lengths[hop] = stop - start if stop else 0
    return lengths


def _both_ways(messages: Iterable[tuple[int, int]], size: int) -> list[Transfer]:
    """Rank 0's transfers, when all ranks send so many bytes so far ahead.

    It stands for all, since it has its own node ahead of it, and any other node behind.
    """
    return [
        Transfer(*ends, nbytes)
        for ahead, nbytes in messages
        for ends in ((0, ahead % size), (-ahead % size, 0))
        if nbytes and ahead % size
    ]
