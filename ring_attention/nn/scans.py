"""`scan_by_heads()`: a recurrence on a ring, whose ranks exchange tokens for heads around it."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention.nn.shards import check_shard, document_rows
from ring_attention.ring import Ring
from ring_attention.torch_helpers import upload


def scan_by_heads(scan: Callable[..., Tensor], inputs: Sequence[Tensor], ring: Ring) -> Tensor:
    """This rank's shard of `scan` of each whole document. Differentiable.

    Each rank scans the whole sequence for its share of the heads, so any layout will do. Ranks
    beyond the number of heads get none.

    Args:
        scan: It is called as `scan(heads, *inputs)` for each document, with the `slice` of the
            heads that the inputs now hold, by which it picks its own weights. It treats each head
            on its own, and returns the shape of its first input.
        inputs: This rank's shards, `(batch, n, heads, ...)`. Any but the first may have fewer
            heads, each shared by a group of neighbours. `scan` gets such groups too, of one size.
        ring: The tokens' ring, whose documents each start from an empty state.

    Returns:
        A tensor of the first input's shape and dtype.
    """
    with ring.checked():
        check_inputs(inputs, ring)
    sequence = Dealt(ring.shards, ring.shards.counts, document_rows(ring, len(inputs[0])))
    return scan_dealt(scan, inputs, ring, sequence, "scan_by_heads()")


class Dealt(NamedTuple):
    """A sequence whose elements a ring's ranks hold: its tokens, or something coarser."""

    shards: Sequence[Tensor]  # The positions of each rank's elements.
    counts: Sequence[int]
    documents: tuple[tuple[int, ...], ...]  # As `document_rows` gives them.


def scan_dealt(
    scan: Callable[..., Tensor], inputs: Sequence[Tensor], ring: Ring, dealt: Dealt, operation: str
) -> Tensor:
    """`scan_by_heads` of checked inputs, which hold this rank's elements of `dealt`."""
    first = inputs[0]
    batch, held, heads, *sizes = first.shape
    shares = [range(heads * r // ring.size, heads * (r + 1) // ring.size) for r in range(ring.size)]
    own = shares[ring.rank]
    compared = {"the other sizes": [(len(x), *x.shape[2:]) for x in inputs]}

    outward = [_by_heads(x, shares, dealt.counts, ring.rank) for x in inputs]
    order = upload(torch.cat(list(dealt.shards)), first.device)
    indices = torch.arange(len(order), device=order.device)
    ascending = torch.empty_like(order).scatter_(0, order, indices)
    whole = [
        _Reorder.apply(torch.cat(list(arrived), 1), ascending, order)
        for arrived in ring.all_to_all(*outward, operation=operation, compared=compared)
    ]
    if own and len(order):
        whole = [
            _even_groups(x, heads // y.shape[2], own) for x, y in zip(whole, inputs, strict=True)
        ]
        out = _scan_documents(scan, slice(own.start, own.stop), whole, dealt).to(first.dtype)
    else:  # Nothing is computed, but the backward pass must come this way on every rank.
        out = _nothing_from(scan, inputs, whole)

    back = (
        _Reorder.apply(out, order, ascending).split(list(dealt.counts), 1),
        [(batch, held, len(share), *sizes) for share in shares],
    )
    (arrived,) = ring.all_to_all(back, operation=f"the end of {operation}", compared=compared)
    return torch.cat(list(arrived), 2)


class _Reorder(torch.autograd.Function):
    """The tokens of `x` in another order. `index_select`'s own backward would add atomically."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return x.index_select(1, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(1, ctx.inverse), None, None


def check_inputs(inputs: Sequence[Tensor], ring: Ring) -> None:
    if isinstance(inputs, Tensor) or not inputs:
        raise TypeError("inputs is no list of tensors. Pass one or more, such as [v, q, k].")
    for index, x in enumerate(inputs):
        check_shard(f"inputs[{index}]", x, ring, 3)
        if len(x) != len(inputs[0]) or not x.shape[2] or inputs[0].shape[2] % x.shape[2]:
            raise ValueError(
                f"inputs[{index}] has shape {tuple(x.shape)}, and the first "
                f"{tuple(inputs[0].shape)}. Pass the same batch, and a divisor of its heads."
            )
    document_rows(ring, len(inputs[0]))


def _by_heads(
    x: Tensor, shares: list[range], counts: Sequence[int], rank: int
) -> tuple[Sequence[Tensor], list[tuple[int, ...]]]:
    """Each rank gets the groups of `x` that its share of the heads reads."""
    width = shares[-1].stop // x.shape[2]
    groups = [range(s.start // width, -(-s.stop // width)) if s else range(0) for s in shares]
    pieces: Sequence[Tensor]
    if width == 1:  # One split has a far cheaper backward pass than a slice for each rank.
        pieces = x.split([len(group) for group in groups], 2)
    else:
        pieces = [x[:, :, group.start : group.stop] for group in groups]
    return pieces, [(len(x), n, len(groups[rank]), *x.shape[3:]) for n in counts]


def _even_groups(x: Tensor, width: int, heads: range) -> Tensor:
    """`x`, repeated for each of `heads` if they would not read its groups equally."""
    if x.shape[2] == 1 or not (heads.start % width or heads.stop % width):
        return x
    return x[:, :, [head // width - heads.start // width for head in heads]]


def _scan_documents(
    scan: Callable[..., Tensor], heads: slice, whole: list[Tensor], dealt: Dealt
) -> Tensor:
    rows, results = dealt.documents, []
    by_row = (cut(x, [len(x) // len(rows)] * len(rows), 0) for x in whole)
    for boundaries, *row in zip(rows, *by_row, strict=True):
        lengths = [end - start for start, end in pairwise(boundaries) if end > start]
        documents = zip(*(cut(x, lengths, 1) for x in row), strict=True)
        results.append(joined([scan(heads, *document) for document in documents], 1))
    return joined(results, 0)


def cut(x: Tensor, sizes: list[int], dim: int) -> Sequence[Tensor]:
    """Even a split into one part would copy the gradient."""
    return [x] if len(sizes) == 1 else x.split(sizes, dim)


def joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _nothing_from(
    scan: Callable[..., Tensor], inputs: Sequence[Tensor], whole: list[Tensor]
) -> Tensor:
    """An empty result that depends on the inputs and on `scan`'s weights, as other ranks' do.

    DDP and FSDP2 expect a gradient for those weights from every rank, so one token is scanned.
    """
    token = [x.new_zeros(len(x), 1, 1, *x.shape[3:]) for x in inputs]
    zero = sum(x.sum() for x in [scan(slice(0, 1), *token)[:, :0], *whole])
    return (whole[0] + zero).to(whole[0].dtype)
