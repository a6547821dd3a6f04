"""The gather strategy's plan: one block with all the keys that a rank reads, its own included.

Each owner sends each reader one message, and gets its gradients back in the same shape. The block
must form a band, so its keys lie in order of position, or in any order that no query can tell from
that. Most messages then land right where they are read. The others land behind the block, and are
copied into it. So a slot of the workspace has these rows:

    K and V:    | the block | messages that are copied in  | own keys, packed for their readers |
    dK and dV:  | the block | messages that are copied out | gradients that come home           |

Chunks of heads all use this one block. Chunks of keys each have their own, with a share of every
message, or with own keys alone. Those are read where they lie.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.masks.mask import band, band_of_runs
from ring_attention.masks.viewpoint import Viewpoint
from ring_attention.planning.demand import Demand
from ring_attention.planning.machine import KEY_TILE
from ring_attention.planning.plan import Message, OwnedKeys, Plan, parts_of
from ring_attention.planning.schedule import ALL, NONE, Chunk, Schedule, Share
from ring_attention.planning.shards import RunShards, Shards, join_runs, positions_in
from ring_kernels.band import Band
from ring_kernels.tables import DeviceTable

MOST_SHARED_MESSAGES = 8  # In more chunks than this, each takes whole messages from a few peers.

Spans = tuple[range, ...]
Rows = range | Tensor  # Of a slot. A range stands for consecutive ones.


class GatherPlan(Plan["Gathered"]):
    """The plan of `shard`, where rank `peers[s]` of the group holds shard `s`.

    If queries are `selective`, they name keys by position. A block then keeps that order, and has
    one launch, whose band has the rows of every band of the mask.
    """

    def __init__(
        self,
        demand: Demand,
        schedule: Schedule,
        shard: int,
        peers: Sequence[int],
        selective: bool = False,
    ) -> None:
        chunks = (*schedule.chunks("forward"), *schedule.chunks("backward"))
        self._shares = list(dict.fromkeys((chunk.own, chunk.messages) for chunk in chunks))
        intervals = demand.mask.intervals(demand.queries[shard])
        blocks = [
            Gathered(demand, shard, peers, intervals, *shares, selective) for shares in self._shares
        ]
        own = demand.keys.counts[shard]
        tables = sum(16 * block.keys + 4 * own * (4 + len(block.serves)) for block in blocks)
        super().__init__(blocks, 8 * demand.mask.rows * intervals.shape[2], tables)
        forward = set(map(self.number, schedule.chunks("forward")))
        self.pairs = sum(part.pairs for number in forward for part in blocks[number].parts)

    def number(self, chunk: Chunk) -> int:
        """Which of the blocks `chunk` has."""
        return self._shares.index((chunk.own, chunk.messages))


def _keys_of(
    demand: Demand, shard: int, own: Share, messages: Share
) -> tuple[dict[int, Spans], dict[int, Spans]]:
    """The keys that a chunk reads from each owner, and that it serves to each reader."""
    size, hops = demand.size, sorted(demand.hops)
    if messages.of > MOST_SHARED_MESSAGES:
        hops, own = hops[messages.start :: messages.of], ALL if own.start == 0 else NONE
        messages = ALL
    read, served = {shard: _share(demand.spans(shard, shard), own)}, {}
    for hop in hops if messages.fraction else ():
        owner, reader = (shard - hop) % size, (shard + hop) % size
        read[owner] = _share(demand.spans(owner, shard), messages)
        served[reader] = _share(demand.spans(shard, reader), messages)
    return {x: y for x, y in read.items() if y}, {x: y for x, y in served.items() if y}


def _share(spans: Spans, share: Share) -> Spans:
    if share == ALL:
        return spans
    keys = sum(map(len, spans))
    tile = KEY_TILE if keys >= share.of * KEY_TILE else 1
    start, stop = (-(-keys * x // (share.of * tile)) * tile for x in (share.start, share.stop))
    passed = accumulate(map(len, spans), initial=0)
    cut = (x[max(start - n, 0) : max(stop - n, 0)] for x, n in zip(spans, passed, strict=False))
    return tuple(filter(None, cut))


class Gathered:
    """A block with these shares of `shard`'s `own` keys and of its `messages`.

    Its tables are those of a backend's `sum_rows`: target rows, and under them source rows.
    """

    def __init__(
        self,
        demand: Demand,
        shard: int,
        peers: Sequence[int],
        intervals: Tensor,
        own: Share,
        messages: Share,
        selective: bool,
    ) -> None:
        shards, (read, served) = demand.keys, _keys_of(demand, shard, own, messages)
        if isinstance(shards, RunShards) and read:
            self.cuts, placed, whole = _in_runs(shards, read, intervals, selective)
        else:
            self.cuts, placed, whole = _by_position(shards, read, intervals)
        self.keys = whole.keys
        self.parts = parts_of(whole, len(intervals) if selective else demand.mask.rows)
        self._own = read.get(shard, ()), placed.pop(shard, range(0))
        self.own_keys, self._served = shards.counts[shard], served
        spans, rows = self._own
        lies_in_place = len(spans) == 1 and isinstance(rows, range) and not messages.fraction
        self.in_place = spans[0] if lies_in_place else None  # The own keys that are all of it.

        self.fetches: list[Message] = []  # Their gradients leave from the same rows.
        self._staged: list[Rows] = []
        row = self.keys
        for owner, rows in placed.items():
            if not isinstance(rows, range):
                self._staged.append(rows)
                rows, row = range(row, row + len(rows)), row + len(rows)
            self.fetches.append(Message(peers[owner], rows))
        self._first_free = row

        # Messages of one span are all cut from one copy of the keys that any of them has.
        single = [spans[0] for spans in served.values() if len(spans) == 1]
        hull = range(min((x.start for x in single), default=0), max([0, *(x.stop for x in single)]))
        self._packed, self.key_rows = [hull], 0 if self.in_place else row + len(hull)
        starts: dict[Spans, int] = {(span,): row + span.start - hull.start for span in single}
        self.serves: list[Message] = []
        self.returns: list[Message] = []
        for reader, spans in served.items():
            count = sum(map(len, spans))
            if spans not in starts:
                starts[spans], self.key_rows = self.key_rows, self.key_rows + count
                self._packed += spans
            self.serves.append(Message(peers[reader], range(starts[spans], starts[spans] + count)))
            self.returns.append(Message(peers[reader], range(row, row + count)))
            row += count
        self.gradient_rows = row

    @cached_property
    def packing(self) -> DeviceTable | None:
        """From own keys to the messages that leave."""
        return _copying(range(self.key_rows)[self._first_free :], positions_in(self._packed))

    @cached_property
    def placing(self) -> DeviceTable | None:
        """From own keys to the block."""
        spans, rows = self._own
        return None if self.in_place else _copying(rows, positions_in(spans))

    @cached_property
    def filling(self) -> DeviceTable | None:
        """Both of those at once."""
        tables = [x.table for x in (self.packing, self.placing) if x is not None]
        return DeviceTable(torch.cat(tables, 1)) if tables else None

    @cached_property
    def copying_in(self) -> DeviceTable | None:
        """From the messages that landed behind the block to their places in it."""
        return _copying(_joined(self._staged), range(self.keys, self._first_free))

    @cached_property
    def copying_out(self) -> DeviceTable | None:
        """The reverse, for their gradients."""
        return None if self.copying_in is None else DeviceTable(self.copying_in.table.flip(0))

    def gradient_shares(self) -> dict[int | None, tuple[Spans, Rows]]:
        """By their reader, some own keys and the rows of their gradients. `None` is this rank."""
        returned = zip(self._served.items(), self.returns, strict=True)
        return {None: self._own} | {reader: (spans, x.span) for (reader, spans), x in returned}


def summing(blocks: Sequence[Gathered]) -> DeviceTable:
    """From the gradients of `blocks`, whose slots lie end to end, to the sums of each own key."""
    shares = [block.gradient_shares() for block in blocks]
    readers = dict.fromkeys(x for each in shares for x, (spans, _) in each.items() if spans)
    table = torch.full((1 + len(readers), blocks[0].own_keys), -1, dtype=torch.int32, device="cpu")
    table[0] = _tensor(range(blocks[0].own_keys))
    firsts = accumulate((block.gradient_rows for block in blocks), initial=0)
    for each, first in zip(shares, firsts, strict=False):
        for line, reader in zip(table[1:], readers, strict=True):
            spans, rows = each.get(reader, ((), range(0)))
            if spans:
                sources = (_tensor(rows) + first).split([len(span) for span in spans])
                for span, source in zip(spans, sources, strict=True):
                    line[span.start : span.stop] = source
    return DeviceTable(table)


class _Arrangement(NamedTuple):
    """Where the keys of a block lie."""

    cuts: list[OwnedKeys]
    rows: dict[int, Rows]  # By owner, in the order of its message.
    band: Band  # With the rows of every band of the mask.


def _in_runs(
    shards: RunShards, read: Mapping[int, Spans], intervals: Tensor, in_order: bool
) -> _Arrangement:
    """Runs of keys in order of position, but with each owner's together where they look alike."""
    runs = [
        (run, owner) for owner in read for span in read[owner] for run in shards.cut(owner, span)
    ]
    if in_order or len(runs) == len(read):
        runs.sort(key=lambda entry: entry[0].start)
    else:
        at = Viewpoint(intervals).probe(key for run, _ in runs for key in (run[0], run[-1]))
        runs.sort(key=lambda x: (at[x[0][0]].level, at[x[0][-1]].level, x[1], x[0].start))
    cuts, pieces, row = [], {owner: list[range]() for owner in read}, 0
    for run, owner in runs:
        first = shards.before(owner, run.start)
        cuts.append(OwnedKeys(owner, range(first, first + len(run))))
        pieces[owner].append(range(row, row + len(run)))
        row += len(run)
    joined = {owner: join_runs(own) for owner, own in pieces.items()}
    rows = {owner: own[0] if len(own) == 1 else positions_in(own) for owner, own in joined.items()}
    return _Arrangement(cuts, rows, band_of_runs(intervals, join_runs(run for run, _ in runs)))


def _by_position(shards: Shards, read: Mapping[int, Spans], intervals: Tensor) -> _Arrangement:
    """The keys of interleaved shards, sorted one by one. Each message has one span."""
    cuts = [OwnedKeys(owner, span) for owner, (span,) in read.items()]
    positions, order = _joined(shards.positions(*cut) for cut in cuts).sort()
    rows = order.argsort().split([len(cut.span) for cut in cuts] or [0])
    return _Arrangement(cuts, dict(zip(read, rows, strict=False)), band(intervals, positions))


def _copying(targets: Rows, sources: Rows) -> DeviceTable | None:
    return DeviceTable(torch.stack([_tensor(targets), _tensor(sources)])) if len(targets) else None


def _joined(pieces: Iterable[Rows]) -> Tensor:
    return torch.cat([_tensor(rows) for rows in chain([range(0)], pieces)])


def _tensor(rows: Rows) -> Tensor:
    return positions_in([rows]) if isinstance(rows, range) else rows
