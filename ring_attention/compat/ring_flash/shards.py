"""ring-flash-attention's ways to shard a sequence, each as a `Ring` that later calls find again."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ring_attention.groups import per_group
from ring_attention.masks.boundaries import Boundaries, boundary_tensor, read_documents
from ring_attention.ring import Ring, RingGroup
from ring_attention.torch_helpers import untraced

_RINGS_KEPT = 16
Row = tuple[int, ...]  # The boundaries of packed documents.


@untraced
def rings_for_rows(q: Tensor, k: Tensor, layout: str, group: RingGroup) -> tuple[Ring, Ring | None]:
    """The rings of the queries and, if they have another length, of the keys."""
    ranks = _ranks_of(group)
    with ranks.checked():
        if not all(isinstance(x, Tensor) and x.dim() == 4 for x in (q, k)):
            raise ValueError("q or k is no tensor (batch, tokens, heads, head size). Pass one.")
        n, m = q.shape[1], k.shape[1]
        _check_halves(layout, n, m)
    ring = ranks.find_ring(n * ranks.size, layout)
    return ring, None if m == n else ranks.find_ring(m * ranks.size, layout)


@untraced
def ring_for_documents(cu_seqlens: Boundaries, layout: str, group: RingGroup) -> Ring:
    """The ring in which each document has `layout`. `cu_seqlens` are those within a shard."""
    ranks = _ranks_of(group)
    with ranks.checked():
        row = _read_row(cu_seqlens)
        _check_halves(layout, *row)
    whole = tuple(boundary * ranks.size for boundary in row)
    return ranks.find_ring(whole[-1], layout, whole, True)


@untraced
def ring_for_row(cu_seqlens: Boundaries, group: RingGroup) -> Ring:
    """The ring of a packed row with these whole-sequence boundaries, in contiguous shards."""
    ranks = _ranks_of(group)
    with ranks.checked():
        row = _read_row(cu_seqlens)
        _check_even(row[-1], ranks.size)
    return ranks.find_ring(row[-1], "contiguous", row)


class _FirstKey(int):
    """The start of a `local_k_slice`, which carries what a llama3 call is not otherwise told."""

    row: Row
    place: tuple[int, int]  # The rank and the ring's size.


def llama3_flash_attn_prepare_cu_seqlens(
    cu_seqlens: Tensor, causal: bool, rank: int, world_size: int
) -> tuple[Tensor, Tensor, int, int, slice]:
    """From a packed row's boundaries, the arguments of `llama3_flash_attn_varlen_func` on `rank`.

    Returns:
        `cu_seqlens_q` and `cu_seqlens_k`, the boundaries among this rank's queries and among the
        keys that they see; the longest document of each; and where those keys lie in the row.
    """
    row = _read_row(cu_seqlens)
    if not 0 <= rank < world_size:
        raise ValueError(f"rank is {rank}. Pass one from 0 to {world_size - 1}.")
    _check_even(row[-1], world_size)
    start, end = (row[-1] // world_size * place for place in (rank, rank + 1))
    inside = [boundary for boundary in row if start < boundary < end]
    first_key = _FirstKey(max(boundary for boundary in row if boundary <= start))
    first_key.row, first_key.place = row, (rank, world_size)
    end_key = end if causal else min(boundary for boundary in row if boundary >= end)
    queries = torch.tensor([start, *inside, end], device="cpu") - start
    keys = torch.tensor([first_key, *inside, end_key], device="cpu") - int(first_key)
    like = boundary_tensor("cu_seqlens", cu_seqlens)
    longest_q, longest_k = int(queries.diff().max()), int(keys.diff().max())
    return queries.to(like), keys.to(like), longest_q, longest_k, slice(first_key, end_key)


@untraced
def ring_for_prepared(local_k_slice: Any, group: RingGroup) -> Ring:
    """The ring of the row for which `llama3_flash_attn_prepare_cu_seqlens` made that slice."""
    ranks = _ranks_of(group)
    with ranks.checked():
        first_key, place = getattr(local_k_slice, "start", None), (ranks.rank, ranks.size)
        if not isinstance(first_key, _FirstKey):
            raise ValueError(
                f"local_k_slice is {local_k_slice!r}, which does not tell other ranks' documents. "
                "Pass the very one that this module's llama3_flash_attn_prepare_cu_seqlens returns."
            )
        if first_key.place != place:
            raise ValueError(
                f"local_k_slice was prepared for (rank, world_size) = {first_key.place}. Prepare "
                f"it for this rank's place in the group, {place}."
            )
    return ranks.find_ring(first_key.row[-1], "contiguous", first_key.row)


def _read_row(cu_seqlens: Boundaries) -> Row:
    rows = read_documents("cu_seqlens", boundary_tensor("cu_seqlens", cu_seqlens))
    if len(rows) != 1:
        raise ValueError(f"cu_seqlens has {len(rows)} rows. Pass one: [0, ..., tokens].")
    return rows[0]


def _check_halves(layout: str, *boundaries: int) -> None:
    if layout == "zigzag" and any(boundary % 2 for boundary in boundaries):
        raise ValueError(
            "A zigzag shard of a sequence or document has an odd number of tokens, so it is not "
            "two equal chunks. Pad each to a multiple of twice the ring's size."
        )


def _check_even(tokens: int, size: int) -> None:
    if tokens % size:
        raise ValueError(
            f"cu_seqlens ends at {tokens}, which {size} ranks cannot share equally. Pad the row by "
            f"{-tokens % size}."
        )


class _Ranks:
    """A group, and the rings that its recent calls made."""

    def __init__(self, group: RingGroup) -> None:
        empty = Ring(0, group)
        self.rank, self.size, self.checked = empty.rank, empty.size, empty.checked
        self.find_ring = functools.lru_cache(_RINGS_KEPT)(functools.partial(_make_ring, empty))


_of_process_group, _of_other = per_group(_Ranks), functools.lru_cache(_RINGS_KEPT)(_Ranks)


def _ranks_of(group: RingGroup) -> _Ranks:
    if isinstance(group, DeviceMesh) and group.ndim == 1:
        group = group.get_group()
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    return _of_process_group(group) if isinstance(group, dist.ProcessGroup) else _of_other(group)


def _make_ring(
    empty: Ring, length: int, layout: str, row: Row | None = None, each: bool = False
) -> Ring:
    """With `each`, `layout` applies to each document of `row`, and not to the sequence."""
    if not each:
        return Ring(length, empty.group, layout=layout, cu_seqlens=row)
    ranks = torch.arange(empty.size, device="cpu")
    owners = torch.cat([ranks, ranks.flip(0)]) if layout == "zigzag" else ranks
    chunks = torch.tensor(row, device="cpu").diff() // len(owners)
    owners = owners.repeat(len(chunks)).repeat_interleave(chunks.repeat_interleave(len(owners)))
    return Ring(length, empty.group, layout=owners, cu_seqlens=row)
