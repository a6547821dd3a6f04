"""A model of a forward and a backward pass's time, by which `strategy="auto"` chooses."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ring_attention.planning.fabric import Fabric, Transfer, fabric_of
from ring_attention.planning.hardware import Hardware
from ring_attention.planning.schedule import Schedule
from ring_attention.planning.stages import Flow, Stage, Traffic, Work, blocks_lent, make_stages
from ring_attention.planning.survey import Sample

_IDLE = Stage(())  # Before the first step, and after the last.


class Load(NamedTuple):
    """What a call's shapes make of a visible pair, a key and a query, over the whole batch."""

    pair_flops: int  # Forward.
    key_bytes: int  # K and V.
    gradient_bytes: int  # dK and dV, in fp32.
    query_bytes: int
    output_bytes: int
    sum_bytes: int  # A query's running output, in fp32. Its running dQ is taken to be as large.


def make_load(batch: int, heads: int, kv_heads: int, d: int, dv: int, itemsize: int) -> Load:
    """The load of a call with these shapes, whose elements have `itemsize` bytes."""
    numbers, rows, sum_size = batch * kv_heads * (d + dv), batch * heads, max(itemsize, 4)
    return Load(
        pair_flops=2 * rows * (d + dv),
        key_bytes=numbers * itemsize,
        gradient_bytes=numbers * sum_size,
        query_bytes=rows * d * itemsize,
        output_bytes=rows * dv * itemsize,
        sum_bytes=rows * dv * sum_size,
    )


class Split(NamedTuple):
    """A head split among `width` ranks, each of which runs its heads in so many `chunks`."""

    width: int = 1
    chunks: int = 1


class Cost(NamedTuple):
    """The seconds that one pass keeps the slowest GPU busy, and its host."""

    device: float
    host: float
    waiting: float = 0.0  # The most that a GPU may spend waiting for transfers.

    @property
    def seconds(self) -> float:
        return max(self.device, self.host)


class _Price(NamedTuple):
    """What one exchange takes."""

    seconds: float
    blocks: int  # The multiprocessors that NCCL needs meanwhile.
    host: float


_FREE = _Price(0.0, 0, 0.0)


class Model:
    """Times passes of one `load`, which has the heads of one chunk of the `split`."""

    def __init__(self, load: Load, fabric: Fabric, split: Split, hardware: Hardware) -> None:
        self.load, self.fabric, self.split, self.hardware = load, fabric, split, hardware
        self._prices: dict[tuple[Traffic, Traffic], _Price] = {}

    def seconds(self, schedule: Schedule, samples: Sequence[Sample]) -> float:
        """Both passes. Each takes as long as the slower of the GPUs and their hosts."""
        return sum(cost.seconds for cost in self.passes(schedule, samples))

    def passes(self, schedule: Schedule, samples: Sequence[Sample]) -> tuple[Cost, Cost]:
        """The forward and the backward pass."""
        model = self.with_fabric(width=schedule.width)
        return model.passes_of(make_stages(schedule, samples), samples)

    def with_fabric(self, **fields: Any) -> "Model":
        """This model, on a fabric with these `fields`."""
        fabric = self.fabric._replace(**fields)
        return (
            self if fabric == self.fabric else Model(self.load, fabric, self.split, self.hardware)
        )

    def passes_of(self, stages: Sequence[Stage], samples: Sequence[Sample]) -> tuple[Cost, Cost]:
        """`passes`, for a schedule's `stages`."""
        queries = [sample.queries for sample in samples]
        forward, backward = self._forward(stages, queries), self._backward(stages, queries)
        if self.split.width == 1:
            return forward, backward
        load, tokens, keys = self.load, max(queries), max(sample.keys for sample in samples)
        inputs = tokens * load.query_bytes + keys * load.key_bytes
        output = tokens * load.output_bytes
        forward = self._traded(forward, inputs, output)
        return forward, self._traded(backward, inputs + output, inputs)

    def least_ring_seconds(self, schedule: Schedule, samples: Sequence[Sample]) -> float:
        """A quick lower bound on the ring's `seconds`: one block's keys and gradients under way."""
        blocks = max((blocks_lent(sample, len(schedule.hops)) for sample in samples), key=sum)
        if not (longest := max(blocks)):
            return 0.0
        # No message is faster, byte for byte, than the longest one.
        message = (Flow(1, 0, longest),)
        forward, backward = self._price_on_rank(message, ()), self._price_on_rank((), message)
        return (forward.seconds + backward.seconds) * sum(blocks) / longest

    def seconds_alone(self, pairs: float, queries: int) -> float:
        """The GPU's time for both passes over a whole sequence, without a ring."""
        work = [Work(pairs, queries, 0, 1)]
        kernels = self._forward_kernels(work)[0] + self._backward_kernels(work)[0]
        return kernels + self._around_backward(queries)

    def _forward(self, stages: Sequence[Stage], queries: Sequence[int]) -> Cost:
        """Each step runs beside the fetch of the next."""
        load, hardware = self.load, self.hardware
        clocks = _Clocks(hardware, len(queries))
        if len(stages) > 1:
            clocks.spend([self._moving(2 * own.keys * load.key_bytes) for own in stages[0].work])
        # Between two launches, the fp32 sums of all queries are written and read again.
        carries = [2 * count * load.sum_bytes / hardware.carry_rate for count in queries]
        for stage, coming in zip(stages, [*stages[1:], _IDLE], strict=True):
            seconds = self._forward_kernels(stage.work)
            if stage is not stages[0]:
                each = zip(seconds, stage.work, carries, strict=True)
                seconds = [kernel + work.launches * carry for kernel, work, carry in each]
            clocks.overlap(seconds, stage, self._price(coming, _IDLE))
        return clocks.cost()

    def _backward(self, stages: Sequence[Stage], queries: Sequence[int]) -> Cost:
        """Each step runs beside the fetch of the next, and the gradients of the one before.

        Some own keys run first, beside the first fetch, and the others last.
        """
        load, hardware, (own, *remote) = self.load, self.hardware, stages
        clocks = _Clocks(hardware, len(queries))
        clocks.spend([self._around_backward(count) for count in queries])
        if not remote:  # The kernel writes its results itself, and keeps no fp32 sums.
            seconds = self._backward_kernels([work._replace(keys=0) for work in own.work])
            clocks.overlap(seconds, own, _FREE)
            return clocks.cost()

        # Own keys are packed at the start, and their fp32 gradients are cast at the end.
        each_key = 3 * load.key_bytes + load.gradient_bytes
        clocks.spend([self._moving(work.keys * each_key) for work in own.work])
        own_seconds = self._backward_kernels(own.work)
        share, batches = hardware.early_share, 1
        if self.fabric.returns_in_batches(len(stages)):
            returning = self._price(_IDLE, remote[0]).seconds
            batches = hardware.batches(returning)
            share /= share + (1 - share) * hardware.share_left(returning)
        early = [share * seconds for seconds in own_seconds]
        clocks.overlap(early, own, self._price(remote[0], _IDLE))
        order = [_IDLE, *remote, own, _IDLE]
        for done, stage, coming in zip(order, order[1:], order[2:], strict=False):
            price = self._price(coming, done)
            if stage is own:
                seconds = [whole - part for whole, part in zip(own_seconds, early, strict=True)]
                price = price if batches == 1 else self._last_batch(price, done, batches)
            else:
                seconds = self._backward_kernels(stage.work)
            clocks.overlap(seconds, stage, price)
            if done is not _IDLE:
                clocks.spend([self._moving(w.adding * load.gradient_bytes) for w in done.work])
        return clocks.cost()

    def _last_batch(self, whole: _Price, made: Stage, batches: int) -> _Price:
        """What is left of the return of the gradients that were `made`, after their kernels."""
        hardware, earlier = self.hardware, batches - 1
        gone = min(whole.seconds, max(self._backward_kernels(made.work))) * earlier / batches
        host = earlier * (hardware.host_launch_seconds + hardware.host_crossing_seconds)
        return _Price(
            whole.seconds - gone + earlier * hardware.launch_seconds, 0, whole.host + host
        )

    def _forward_kernels(self, work: Sequence[Work]) -> list[float]:
        return self._kernels(work, self.hardware.pair_seconds(self.load.pair_flops, "forward"), 0.0)

    def _backward_kernels(self, work: Sequence[Work]) -> list[float]:
        pair = self.hardware.pair_seconds(self.load.pair_flops, "backward")
        return self._kernels(work, pair, self.load.gradient_bytes / self.hardware.carry_rate)

    def _kernels(self, work: Sequence[Work], pair: float, key: float) -> list[float]:
        """The seconds of each rank's `work`, from those of one `pair` and of one `key`'s sums."""
        query, launch = pair * self.hardware.edge_keys, self.hardware.launch_seconds
        return [
            w.pairs * pair + w.queries * query + w.keys * key + w.launches * launch for w in work
        ]

    def _around_backward(self, queries: int) -> float:
        """Reading the output and its gradient, and clearing and rounding the sums of dQ."""
        return self._moving(2 * queries * (self.load.output_bytes + self.load.sum_bytes))

    def _moving(self, nbytes: float) -> float:
        return nbytes / self.hardware.memory_rate

    def _price(self, coming: Stage, done: Stage) -> _Price:
        """The exchange of the keys of one stage, and the gradients of another."""
        longest, busiest = map(self._price_on_rank, coming.keys, done.gradients)
        return longest if longest is busiest else _Price._make(map(max, longest, busiest))

    def _price_on_rank(self, keys: Traffic, gradients: Traffic) -> _Price:
        price = self._prices.get((keys, gradients))
        if price is None:
            # Rank 0 stands for all. It has its own node ahead, and any other node behind it.
            transfers, size, load = [], self.fabric.size, self.load
            for flows, row in ((keys, load.key_bytes), (gradients, load.gradient_bytes)):
                for distance, received, sent in flows:
                    ahead = distance * self.split.width % size
                    transfers += [Transfer(-ahead % size, 0, received * row)] if received else []
                    transfers += [Transfer(0, ahead, sent * row)] if sent else []
            price = self._prices[keys, gradients] = self._price_of(transfers, self.fabric)
        return price

    def _price_of(self, transfers: Sequence[Transfer], fabric: Fabric) -> _Price:
        if not transfers:
            return _FREE
        hardware, host = self.hardware, 0.0
        copies = [x for x in transfers if fabric.is_copy(x.sender, x.receiver)]
        if copies:
            sent = sum(x.sender == 0 for x in copies)
            host += hardware.host_crossing_seconds + hardware.host_copy_seconds * sent
        if messages := len(transfers) - len(copies):
            host += hardware.host_exchange_seconds + hardware.host_message_seconds * (messages - 1)
        return _Price(fabric.seconds(transfers, 0), fabric.blocks(transfers), host)

    def _traded(self, ring: Cost, inward: int, outward: int) -> Cost:
        """A pass in which each chunk of heads has so many bytes to come and to go.

        The first chunk's arrival and the last one's return have no kernel beside them. The other
        all-to-alls do, and take their multiprocessors from it while they last.
        """
        hardware, (width, chunks), nodes = self.hardware, self.split, self.fabric.nodes
        members = fabric_of(nodes[:width] if nodes else [0] * width)
        group = members._replace(rates=self.fabric.rates, copy_engines=self.fabric.copy_engines)
        pairs = [pair for peer in range(1, width) for pair in ((0, peer), (peer, 0))]
        trades = [
            self._price_of([Transfer(*pair, nbytes // width) for pair in pairs], group)
            for nbytes in (inward, outward)
        ]
        bare = sum(trade.seconds for trade in trades)
        taken = sum(trade.seconds * trade.blocks for trade in trades) / hardware.multiprocessors
        kernels = max(chunks * ring.device + (chunks - 1) * taken, (chunks - 1) * bare)
        copies = self._moving(4 * (inward + outward))  # Packing and unpacking each read and write.
        ring_host = ring.host - hardware.host_pass_seconds
        trade_host = len(trades) * hardware.host_trade_seconds
        host = hardware.host_pass_seconds + chunks * (ring_host + trade_host)
        return Cost(bare + kernels + chunks * copies, host, chunks * ring.waiting)


class _Clocks:
    """When each sampled rank's GPU is free again, and the host time so far."""

    def __init__(self, hardware: Hardware, count: int) -> None:
        self._hardware, self._clocks = hardware, [0.0] * count
        self._host, self._waiting = hardware.host_pass_seconds, 0.0

    def spend(self, seconds: Sequence[float]) -> None:
        self._clocks = [clock + more for clock, more in zip(self._clocks, seconds, strict=True)]

    def overlap(self, seconds: Sequence[float], stage: Stage, exchange: _Price) -> None:
        """Run kernels of so many `seconds` beside an exchange, which starts with the last rank."""
        hardware, blocks = self._hardware, exchange.blocks
        slower = blocks / (hardware.multiprocessors - blocks)
        over = max(self._clocks) + exchange.seconds if exchange.seconds else 0.0
        done = [
            clock + kernel + slower * hardware.work_beside(kernel, exchange.seconds, blocks)
            for clock, kernel in zip(self._clocks, seconds, strict=True)
        ]
        self._waiting += max(over - min(done), 0.0)
        self._clocks = [max(clock, over) for clock in done]
        launches = max(work.launches for work in stage.work)
        self._host += exchange.host + launches * hardware.host_launch_seconds

    def cost(self) -> Cost:
        return Cost(max(self._clocks), self._host, self._waiting)
