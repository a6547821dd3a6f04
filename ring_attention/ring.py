"""`Ring`: which rank holds which token of one sequence, and the way to reach the other ranks.

Layers and adapters use nothing below it: not the runtime, the transport or the planner.
"""

import dataclasses
import functools
import hashlib
import operator
import os
import uuid
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from ring_attention.groups import Group
from ring_attention.masks.boundaries import (
    Boundaries,
    boundary_tensor,
    check_end,
    read_documents,
)
from ring_attention.masks.continuity import unbranched_documents
from ring_attention.masks.handles import make_handle
from ring_attention.masks.mask import checked_length, make_mask
from ring_attention.masks.pattern import Pattern, check_pattern
from ring_attention.masks.rules import bind, has_window
from ring_attention.planning.layouts import deal, deal_for
from ring_attention.planning.schedule import STRATEGIES, Schedule
from ring_attention.planning.shards import Shards
from ring_attention.runtime import expectations
from ring_attention.runtime.collectives import Pieces, Unshard, exchange_pieces
from ring_attention.runtime.ring_state import Sharding
from ring_attention.torch_helpers import upload
from ring_attention.torch_internals import base_of
from ring_attention.transport import Alone, Transport, connect
from ring_attention.transport.check.calls import Checked, take_fingerprints
from ring_attention.transport.check.comparison import read_now
from ring_attention.transport.check.fingerprints import COPIED
from ring_attention.transport.distributed import GroupAddress, address_of, find_group, world_ranks
from ring_attention.transport.dtensors import is_dtensor, ranks_in_common

RingGroup = Group | Transport  # What names the ranks of a ring. `Ring.group` is one.


class Sized(Protocol):
    """A value that knows how much memory it holds."""

    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=Sized)

# So that a ring that returns from another process, as from a `DataLoader` worker, is found again.
_rings: "weakref.WeakValueDictionary[uuid.UUID, Ring]" = weakref.WeakValueDictionary()
# Attributes of the tensors that `Ring.shard` returns. Only the first, which is always true, may be
# read in a compiled graph, since the second would make a new graph of each new layout.
_SHARD_MARK, _LAYOUT_MARK = "_is_ring_shard", "_ring_landmarks"


class Ring:
    """Which rank holds which token of one sequence.

    A ring is immutable and cheap: make one for each batch and give it to every layer. The layers
    then share its plans, and the ranks can tell that batch from the next. Any `seq_len` works
    without padding; shards may be uneven or empty. A copy is the ring itself, and a pickle loads in
    any process that belongs to its group.

    Args:
        seq_len: The length of the whole sequence.
        group: A `ProcessGroup` or a 1-D `DeviceMesh`. The default is the world, or a ring of one
            when there is no process group.
        layout: `"contiguous"`; `"striped"` (token `i` on rank `i % size`); `"zigzag"` (`2 * size`
            chunks, rank `r` holding chunks `r` and `2 * size - 1 - r`); `"balanced"` (equal tokens
            and equal work under `mask`, or else equal causal work for the given documents);
            `"auto"` (contiguous if `mask` spreads its work evenly, as a window does, zigzag for a
            causal mask or none, else balanced); or a `(seq_len,)` tensor that names each token's
            rank. What `"auto"` and `"balanced"` pick may change between releases: `positions` is
            the promise.
        mask: A mask from `ring_attention.masks`. It is `attention()`'s default.
        cu_seqlens: The boundaries of packed documents, `[0, ..., seq_len]`, or one such for each
            batch row. They are `attention()`'s default.
        strategy: `"ring"` passes keys from neighbour to neighbour, one shard at a time. `"gather"`
            fetches them straight from their owners, a few K/V heads at a time. `"auto"` chooses for
            each mask and shape from the bytes and the work of both.
        head_split: Groups of this many neighbouring ranks exchange tokens for heads, as in Ulysses,
            and the ring runs across the groups. It must divide the number of ranks and of query
            heads. `"auto"` chooses for each call from its heads and the nodes.
        check: Before each pass and each `unshard`, make sure over the host that all ranks make the
            same call on the same data, and raise on all of them if they do not.
        peer_memory: Let the GPUs of a node copy into each other's memory, which takes no
            multiprocessor and less host time than NCCL. Other nodes are still reached by NCCL. The
            first call tests it, and raises on all ranks if any cannot use it.
    """

    def __init__(
        self,
        seq_len: int,
        group: RingGroup = None,
        *,
        layout: str | Tensor = "auto",
        mask: Pattern | None = None,
        cu_seqlens: Boundaries | None = None,
        strategy: str = "auto",
        head_split: int | str = "auto",
        check: bool = True,
        peer_memory: bool = False,
    ) -> None:
        transport = connect(group)
        check = bool(check) and transport.size > 1
        with Checked(transport if check else None):
            length = checked_length("seq_len", seq_len)
            if strategy not in STRATEGIES:
                raise ValueError(f"strategy={strategy!r} is unknown. Use one of {STRATEGIES}.")
            documents = None
            if cu_seqlens is not None:
                documents = read_documents("cu_seqlens", boundary_tensor("cu_seqlens", cu_seqlens))
                check_end("cu_seqlens", documents, length)
            head_split = _checked_head_split(head_split, transport.size)
            peer_memory = _checked_peer_memory(peer_memory, transport)
            if mask is None:
                positions = deal(layout, length, transport.size, documents)
            else:
                check_pattern(mask)
                packing = make_mask(length, length, False, (None, None), documents, None)
                bound, windowed = bind(mask._rule, packing), has_window(mask._rule)
                positions = deal_for(layout, bound, transport.size, windowed)
        sharding = Sharding(
            transport=transport,
            length=length,
            positions=positions,
            documents=documents,
            strategy=strategy,
            head_split=head_split,
            layout=_layout_name(layout),
            check=check,
            mask=None if mask is None else mask._rule,
            peer_memory=peer_memory,
            layout_is_known=not check or isinstance(layout, Tensor) or layout != "auto",
        )
        self._adopt(sharding, on_default_group=group is None)

    @staticmethod
    def alone(seq_len: int) -> "Ring":
        """A ring of this process alone, whatever world it is in."""
        return Ring(seq_len, Alone())

    def _adopt(self, sharding: Sharding, on_default_group: bool) -> None:
        self._sharding, self._on_default_group = sharding, on_default_group
        self._handle = make_handle(sharding)
        with torch.inference_mode(False):  # Autograd could not save an inference tensor.
            self._positions = sharding.positions[sharding.transport.rank]
        self._mask = None if sharding.mask is None else Pattern(sharding.mask)
        self._id = uuid.uuid4()
        _rings[self._id] = self
        # A compiled graph reads these two, and never looks into `sharding`.
        self._checks, self._world_ranks = sharding.check, world_ranks(sharding.transport)
        if not sharding.layout_is_known:
            _watch_forks()

    @property
    def rank(self) -> int:
        """This process's rank within the group."""
        return self._sharding.transport.rank

    @property
    def size(self) -> int:
        """The number of ranks in the group."""
        return self._sharding.transport.size

    @property
    def seq_len(self) -> int:
        """The length of the whole sequence."""
        return self._sharding.length

    @property
    def mask(self) -> Pattern | None:
        """The mask that the ring was made with."""
        return self._mask

    @property
    def positions(self) -> Tensor:
        """This rank's whole-sequence token indices: a new int64 CPU tensor, ascending."""
        if not self._checks:
            return self._positions.clone()
        return expectations.asked_positions(self._handle, self._positions)

    def peek_positions(self) -> Tensor:
        """`positions`, for a layer that is handed shards and did not cut them.

        A ring that chose its own layout refuses shards until someone has asked for `positions` or
        called `shard`. This does not count as asking, and neither does `shards`.
        """
        return self._positions.clone()

    @property
    def shards(self) -> Shards:
        """Every rank's `positions`. `shards.counts` has their lengths."""
        return self._sharding.positions

    @property
    def documents(self) -> tuple[tuple[int, ...], ...]:
        """The boundaries of the documents: one row for all of a batch, or one for each."""
        return self._sharding.documents or ((0, self.seq_len),)

    def unbranched_documents(self) -> tuple[tuple[int, ...], ...]:
        """`documents`, and those that the mask keeps apart: what a convolution or a scan runs over.

        It raises if the mask has a token continue another than the one before it, as a tree does.
        """
        if self._sharding.mask is None or not self.seq_len:
            return self.documents
        length, documents = self.seq_len, self._sharding.documents
        packing = make_mask(length, length, False, (None, None), documents, None)
        return unbranched_documents(self._sharding.mask, packing)

    @property
    def group(self) -> RingGroup:
        """The ring's ranks, as the `group` of another ring or of `decode()`."""
        return self._sharding.transport

    @property
    def schedules(self) -> tuple[Schedule, ...]:
        """What the planner chose for the calls so far: each strategy, head split and chunks."""
        return tuple(self._sharding.schedules)

    @property
    def notes(self) -> dict[str, Any]:
        """What an adapter knows of the ring's batch, by its name. It is pickled with the ring."""
        return self._sharding.notes

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens of `x`, which holds the whole sequence along `dim`. Differentiable.

        All ranks must pass the same `x`, which the next check on this ring compares. One rank may
        shard further tensors of its own. The result is refused by a call that lacks its ring.
        """
        with self.checked():
            if x.shape[dim] != self.seq_len:
                raise ValueError(
                    f"x has {x.shape[dim]} tokens along dim {dim}, but the ring's seq_len is "
                    f"{self.seq_len}. Pass the whole sequence, or another dim."
                )
        if not self._checks:
            return x.index_select(dim, upload(self._positions, x.device))
        positions = expectations.asked_positions(self._handle, self._positions, x)
        shard = x.index_select(dim, upload(positions, x.device))
        self.mark_shard(shard)
        return shard

    def mark_shard(self, x: Tensor) -> None:
        """Make `is_shard(x)` true, as `shard` does. For a shard that was then moved or copied."""
        if self._checks and not torch.compiler.is_compiling():
            vars(x).update({_SHARD_MARK: True, _LAYOUT_MARK: self._sharding.landmarks})

    def check_own_shard(self, name: str, x: Tensor) -> None:
        """Raise if `x` is a shard of this ring's length that a ring of another layout has cut."""
        if self._checks and not torch.compiler.is_compiling():
            marked = getattr(x, _LAYOUT_MARK, None) or getattr(base_of(x), _LAYOUT_MARK, None)
            if marked and marked != (own := self._sharding.landmarks) and marked[:2] == own[:2]:
                raise ValueError(
                    f"{name} was cut by a Ring of another layout than this call's, which is "
                    f"{self._sharding.layout}. Cut it with this call's ring, or with an equal one. "
                    "Keys may have a ring of their own, as kv_ring."
                )

    def check_layout_is_known(self) -> None:
        """Raise if no shard can have been cut for this ring: see `peek_positions`."""
        self._sharding.check_layout_is_known()

    def unshard(self, x: Tensor, dim: int = 1) -> Tensor:
        """The whole sequence, on every rank, from each rank's shard `x`.

        Its backward sums over ranks, as that of a differentiable all-gather does.
        """
        with self.checked():
            if x.shape[dim] != len(self._positions):
                raise ValueError(
                    f"x has {x.shape[dim]} tokens along dim {dim}, but rank {self.rank} holds "
                    f"{len(self._positions)}. Pass this rank's shard, or another dim."
                )
            self._sharding.check_layout_is_known()
            tokens_first = x.movedim(dim, 0)
        return Unshard.apply(tokens_first, self._sharding).movedim(0, dim)

    def all_to_all(
        self,
        *exchanges: tuple[Sequence[Tensor], Sequence[Sequence[int]]],
        operation: str = "all_to_all()",
        compared: Mapping[str, object] | None = None,
    ) -> list[Sequence[Tensor]]:
        """For each of `exchanges`, the tensor that each rank sent here. Gradients travel back.

        Args:
            exchanges: Each has the tensor to send to each rank, and the shape of the one from each.
            operation: What an error calls it.
            compared: Values by name that all ranks must share. They must decide all the shapes.
        """
        pieces = [Pieces(*exchange) for exchange in exchanges]
        return exchange_pieces(self._sharding, operation, compared or {}, pieces)

    def send_and_receive(self, x: Tensor, receiver: int, buffer: Tensor, sender: int) -> None:
        """Send `x` to one rank, and fill a contiguous `buffer` from another. Nothing is checked."""
        self._sharding.transport.exchange([(receiver, x)], [(sender, buffer)])()

    def gather(self, value: Any, operation: str = "gather()") -> list[Any]:
        """Every rank's `value`, which must suit JSON. It does not wait for the device."""
        return self._sharding.transport.gather(operation, value)

    def agree(self, operation: str, compared: Mapping[str, object]) -> None:
        """Raise on every rank unless all are in `operation`, with the same `compared` values."""
        sharding = self._sharding
        sharding.transport.agree(
            operation, compared, take_fingerprints(sharding.transport, sharding)
        )

    def expect_same(
        self,
        name: str,
        value: object,
        advice: str = expectations.SAME_BATCH,
        *,
        slack: float | None = None,
        every_layer: bool = False,
    ) -> None:
        """Have all ranks raise a `ValueError` if their `value`s differ. It sends nothing itself.

        A fingerprint rides on the next check on this ring: that of a pass of `attention()`,
        `unshard`, `all_to_all` or `agree`. It raises there, or for a GPU tensor at the first check
        of the group by which the GPU has got this far. Nothing waits for the GPU. Ranks that do not
        call this are not compared. It works in compiled graphs, under checkpointing and in a
        `DataLoader` worker that makes the ring. With `check=False` or one rank it does nothing.

        `Ring(0, group)` stands for its group: what it is given rides on the group's next check, on
        any ring or in `decode()`.

        Args:
            name: What follows "The ranks of a ring disagree on" in the error.
            value: Tensors, numbers, strings and `None`, in any lists, tuples and dicts. Integers
                must be equal. Of a tensor of floats, a sample may differ by rounding. DTensors and
                other objects are passed over, and so are plain numbers in a compiled graph.
            advice: The error's last sentences, which give the fix.
            slack: By what share of its norm that sample may differ. The default goes by the dtype.
            every_layer: Every layer calls this, so on a GPU only some of the calls are compared.
        """
        if self._checks:
            expectations.expect_same(
                self._handle, name, advice, value, slack=slack, every_layer=every_layer
            )

    def expect_same_weights(self, weights: Iterable[Tensor], *, every_layer: bool = False) -> None:
        """`expect_same` for a few matrices among `weights`, such as `model.parameters()`.

        Call it in each forward pass, since ranks that do not average gradients drift apart. It
        passes over DTensors that are spread over this ring's ranks, as FSDP2's are outside their
        forward pass. Leave out plain tensors that are meant to differ, such as each rank's experts.
        """
        if not self._checks:
            return
        local = [self._own_copy(x) if is_dtensor(x) else x for x in weights]
        sample = expectations.sample_weights([x for x in local if x is not None])
        advice = expectations.SAME_WEIGHTS
        expectations.expect_same(
            self._handle, "the weights", advice, sample, rounding=COPIED, every_layer=every_layer
        )

    def _own_copy(self, x: Any) -> Tensor | None:
        """The local part of a DTensor, if the ring's other ranks should hold the same."""
        return None if ranks_in_common(x.device_mesh, self._world_ranks) else x.to_local()

    def check_apart_from(self, mesh: Any, what: str) -> None:
        """Raise if another rank of this ring shares a dimension of `mesh` with this one.

        The ranks of a tensor-parallel `DeviceMesh` must hold the same tokens, and those of a ring
        hold different ones. `what` says what is spread over `mesh`, such as "to_qkv.weight".
        """
        if common := ranks_in_common(mesh, self._world_ranks):
            with self.checked():
                raise ValueError(
                    f"Ranks {common} are in one ring, and so hold different tokens, but {what} is "
                    "spread over them as if they held the same. Give each its own dimension: mesh "
                    "= init_device_mesh(device, (ring_size, tp_size), mesh_dim_names=('ring', "
                    "'tp')), with mesh['ring'] as the ring's group and mesh['tp'] for tensor "
                    "parallelism."
                )

    def checked(self) -> AbstractContextManager[None]:
        """A block in which an error on one rank becomes an error on all.

        The others raise in their next call on the group, which must follow the block, and the group
        stays usable. Blocks may be nested, and may hold such calls. With `check=False` no rank is
        told.
        """
        sharding = self._sharding
        return Checked(sharding.transport if sharding.check else None)

    def in_step(self, operation: str) -> AbstractContextManager[object]:
        """A block in which the ranks exchange tensors. An error in it ends the use of the group."""
        return self._sharding.transport.taking_part(operation, None)

    def memo(self, make: Callable[..., Value], *args: Hashable) -> Value:
        """`make(self, *args)`, which is kept with the ring's plans. The value has `nbytes`."""
        value = self._sharding.plans.get((make, args))
        if value is None:
            with torch.inference_mode(False):  # It serves later calls in any mode.
                value = make(self, *args)
            self._sharding.plans.put((make, args), value, value.nbytes)
        return value

    def __repr__(self) -> str:
        return f"Ring(seq_len={self.seq_len}, rank={self.rank}, size={self.size})"

    def __copy__(self) -> "Ring":
        return self

    def __deepcopy__(self, memo: object) -> "Ring":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # This never raises, since an error while a worker pickles a batch hangs its `DataLoader`.
        names = [field.name for field in dataclasses.fields(Sharding) if field.init]
        fields = {name: getattr(self._sharding, name) for name in names}
        fields["fingerprints"] = list(filter(None, map(read_now, fields["fingerprints"])))
        address = address_of(fields.pop("transport"), self._on_default_group)
        return _load_ring, (self._id, address, fields)


def checked(ring: object) -> AbstractContextManager[None]:
    """`ring.checked()`, for an argument that may be `None`, or that has yet to be checked."""
    return ring.checked() if isinstance(ring, Ring) else Checked(None)


def is_shard(x: object) -> bool:
    """Whether `x` is what a ring of several ranks returned from `shard`, or a view of that."""
    if getattr(x, _SHARD_MARK, False):
        return True
    if torch.compiler.is_compiling() or not isinstance(x, Tensor):
        return False
    return getattr(base_of(x), _SHARD_MARK, False)


def refuse_shard(name: str, x: object) -> None:
    """Raise if the argument `name` of a call without a ring `is_shard`."""
    if is_shard(x):
        raise ValueError(
            f"{name} is a shard from ring.shard(), but the call has no ring, and would take it for "
            f"the whole sequence. Pass ring=ring. If the shard alone is meant, pass {name}.clone()."
        )


@functools.cache
def _watch_forks() -> None:
    """A forked `DataLoader` worker may ask any ring for its layout, unseen by this process."""

    def assume_asked() -> None:
        for ring in list(_rings.values()):
            ring._sharding.note_layout_asked()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_parent=assume_asked)


def _load_ring(ring_id: uuid.UUID, address: GroupAddress, fields: dict[str, Any]) -> Ring:
    ring = _rings.get(ring_id)
    if ring is None:
        ring = Ring.__new__(Ring)
        ring._adopt(Sharding(find_group(address), **fields), address.is_default)
    return ring


def _layout_name(layout: str | Tensor) -> str:
    if not isinstance(layout, Tensor):
        return layout
    data = bytearray(4 * len(layout))  # PyTorch gives a tensor's bytes only through NumPy.
    if data:
        torch.frombuffer(data, dtype=torch.int32).copy_(layout)
    return f"a tensor with checksum {hashlib.sha256(data).hexdigest()[:16]}"


def _checked_peer_memory(peer_memory: bool, transport: Transport) -> bool:
    if not isinstance(peer_memory, bool):
        raise TypeError(f"peer_memory is {peer_memory!r}. Pass True or False.")
    if transport.size == 1:  # Nothing travels.
        return False
    transport.check_network(peer_memory)
    return peer_memory


def _checked_head_split(head_split: Any, size: int) -> int | str:
    if isinstance(head_split, str) and head_split == "auto":
        return head_split
    try:
        split = operator.index(head_split)
    except TypeError:
        raise TypeError(f"head_split is {head_split!r}. Pass an integer, or 'auto'.") from None
    if split < 1 or size % split:
        raise ValueError(f"head_split is {split}. Pass a divisor of the group's {size} ranks.")
    return split
