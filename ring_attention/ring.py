"""`Ring`: which rank holds which token of one sequence."""

import dataclasses
import hashlib
import operator
import uuid
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ring_attention.masks.boundaries import (
    Boundaries,
    boundary_tensor,
    check_end,
    read_documents,
)
from ring_attention.masks.handles import make_handle
from ring_attention.masks.mask import checked_length, make_mask
from ring_attention.masks.pattern import Pattern, check_pattern
from ring_attention.masks.rules import bind, has_window
from ring_attention.planning.layouts import deal, deal_for
from ring_attention.planning.schedule import STRATEGIES
from ring_attention.runtime import lockstep
from ring_attention.runtime.callers import callers_of
from ring_attention.runtime.ring_state import Sharding
from ring_attention.runtime.unshard import Unshard, upload
from ring_attention.torch_internals import group_named
from ring_attention.transport import Alone, Group, Transport, connect
from ring_attention.transport.peer import SharesMemory

# So that a ring that returns from another process, as from a `DataLoader` worker, is found again.
_rings: "weakref.WeakValueDictionary[uuid.UUID, Ring]" = weakref.WeakValueDictionary()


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
            fetches them straight from their owners, up to eight shards at a time. `"auto"` chooses
            for each mask and shape from the bytes and the work of both.
        head_split: Groups of this many neighbouring ranks trade tokens for heads, as in
            Ulysses, and the ring runs across the groups. It must divide the number of ranks and of
            K/V heads.
        check: Before each pass and each `unshard`, make sure over the host that all ranks make the
            same call, and raise on all of them if they do not.
        peer_memory: Let the GPUs of a node copy into each other's memory, which takes no
            multiprocessor and less host time than NCCL. Other nodes are still reached by NCCL. The
            first call tests it, and raises on all ranks if any cannot use it.
    """

    def __init__(
        self,
        seq_len: int,
        group: Group | Transport = None,
        *,
        layout: str | Tensor = "auto",
        mask: Pattern | None = None,
        cu_seqlens: Boundaries | None = None,
        strategy: str = "auto",
        head_split: int = 1,
        check: bool = True,
        peer_memory: bool = False,
    ) -> None:
        transport = connect(group)
        check = bool(check) and transport.size > 1
        try:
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
        except Exception as error:
            if check:
                lockstep.tell_peers(transport, error)
            raise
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
        )
        self._adopt(sharding, on_default_group=group is None)

    def _adopt(self, sharding: Sharding, on_default_group: bool) -> None:
        callers_of(
            sharding.transport
        )  # Now, so that a child that is forked later knows what it is.
        self._sharding, self._on_default_group = sharding, on_default_group
        self._handle = make_handle(sharding)
        with torch.inference_mode(False):  # Autograd could not save an inference tensor.
            self._positions = sharding.positions[sharding.transport.rank]
        self._mask = None if sharding.mask is None else Pattern(sharding.mask)
        self._id = uuid.uuid4()
        _rings[self._id] = self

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
        return self._positions.clone()

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens of `x`, which holds the whole sequence along `dim`. Differentiable."""
        try:
            if x.shape[dim] != self.seq_len:
                raise ValueError(
                    f"x has {x.shape[dim]} tokens along dim {dim}, but the ring's seq_len is "
                    f"{self.seq_len}. Pass the whole sequence, or another dim."
                )
        except Exception as error:
            refuse_on_all_ranks(self, error)
            raise
        return x.index_select(dim, upload(self._positions, x.device))

    def unshard(self, x: Tensor, dim: int = 1) -> Tensor:
        """The whole sequence, on every rank, from each rank's shard `x`.

        Its backward sums over ranks, as that of a differentiable all-gather does.
        """
        try:
            if x.shape[dim] != len(self._positions):
                raise ValueError(
                    f"x has {x.shape[dim]} tokens along dim {dim}, but rank {self.rank} holds "
                    f"{len(self._positions)}. Pass this rank's shard, or another dim."
                )
            tokens_first = x.movedim(dim, 0)
        except Exception as error:
            refuse_on_all_ranks(self, error)
            raise
        return Unshard.apply(tokens_first, self._sharding).movedim(0, dim)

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
        address = _address_of(fields.pop("transport"), self._on_default_group)
        return _load_ring, (self._id, address, fields)


def refuse_on_all_ranks(ring: object, error: Exception) -> None:
    """If `ring` is a `Ring` that checks, make its other ranks raise in this call too."""
    if isinstance(ring, Ring) and ring._sharding.check:
        tell_peers = lockstep.tell_peers
        if torch.compiler.is_compiling():  # The message must be sent, and not traced.
            tell_peers = torch.compiler.disable(tell_peers)
        tell_peers(ring._sharding.transport, error)


class _GroupAddress(NamedTuple):
    """How another process finds the group of a pickled ring."""

    size: int
    is_default: bool = False
    name: str | None = None  # Of any other process group, as are its `members`.
    members: list[int] | None = None


def _address_of(transport: Transport, on_default_group: bool) -> _GroupAddress:
    group = getattr(transport, "group", None)
    if on_default_group or (group is not None and group is dist.group.WORLD):
        return _GroupAddress(transport.size, is_default=True)
    if group is None or group_named(group.group_name) is not group:  # A stand-in, or destroyed.
        return _GroupAddress(transport.size)
    members = dist.get_process_group_ranks(group)
    return _GroupAddress(transport.size, name=group.group_name, members=members)


def _find_group(address: _GroupAddress) -> Transport:
    if address.is_default:
        transport = connect(None)
        if transport.size == address.size:
            return transport
        wanted = f"a world of {address.size}, but this process is in a world of {transport.size}"
    elif address.size == 1:
        return Alone()
    else:
        group = None if address.name is None else group_named(address.name)
        if group is not None and dist.get_process_group_ranks(group) == address.members:
            return connect(group)
        wanted = f"a group of {address.size} ranks that this process cannot find"
    raise RuntimeError(
        f"This Ring was made in another process, for {wanted}. Send its seq_len and cu_seqlens "
        "instead, and make the Ring in the process that calls attention()."
    )


def _load_ring(ring_id: uuid.UUID, address: _GroupAddress, fields: dict[str, Any]) -> Ring:
    ring = _rings.get(ring_id)
    if ring is None:
        ring = Ring.__new__(Ring)
        ring._adopt(Sharding(_find_group(address), **fields), address.is_default)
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
    if peer_memory and not isinstance(transport, SharesMemory):
        raise ValueError(
            f"peer_memory is True, but a {type(transport).__name__} has none. Pass a ProcessGroup "
            "as the group, or peer_memory=False."
        )
    return peer_memory


def _checked_head_split(head_split: int, size: int) -> int:
    try:
        split = operator.index(head_split)
    except TypeError:
        raise TypeError(f"head_split is {head_split!r}. Pass an integer.") from None
    if split < 1 or size % split:
        raise ValueError(f"head_split is {split}. Pass a divisor of the group's {size} ranks.")
    return split
