"""The positions by which rotary embeddings turn tokens."""

import torch
from torch import Tensor

from ring_attention.masks import Pattern
from ring_attention.masks.pattern import check_distances, rule_of, tree_in
from ring_attention.ring import Ring, checked


def token_positions(
    x: Tensor, ring: Ring | None, mask: Pattern | None, reach: int | None, has_alibi: bool
) -> Tensor:
    """The positions of the tokens of `x`, `(batch or 1, n)`. In a tree, they count along paths.

    A layer's window of `reach` keys and its ALiBi cannot, so a tree refuses them.

    A shard or a mask that does not fit is left for `attention()`, which tells the other ranks.
    """
    batch, n = x.shape[:2]
    positions = None if ring is None else ring.peek_positions()
    if positions is None or len(positions) != n:
        positions = torch.arange(n, device=x.device if mask is None else "cpu")
    if isinstance(mask, Pattern):
        with checked(ring):  # A mask with several trees is refused.
            positions = torch.ops.ring_attention.along_paths(
                positions, mask._handle, batch, reach, has_alibi
            )
    return torch.atleast_2d(positions).to(x.device, non_blocking=True)


def _along_paths(
    positions: Tensor, mask: Tensor, batch: int, reach: int | None, has_alibi: bool
) -> Tensor:
    check_distances(rule_of(mask), reach, has_alibi)
    tree = tree_in(rule_of(mask))
    if tree is not None and len(found := tree.position_ids(positions)) in (1, batch):
        positions = found
    return positions.expand(batch, -1).clone(memory_format=torch.contiguous_format)


def _along_paths_shape(positions: Tensor, mask: Tensor, batch: int, *_: object) -> Tensor:
    return positions.new_empty(batch, positions.shape[0])


# As an operator, it lets a compiled graph take a new mask.
_library = torch.library.Library("ring_attention", "FRAGMENT")
_library.define(
    "along_paths(Tensor positions, Tensor mask, SymInt batch, SymInt? reach, bool has_alibi) "
    "-> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_library.impl("along_paths", _along_paths, "CompositeExplicitAutograd")
torch.library.register_fake("ring_attention::along_paths", _along_paths_shape, lib=_library)
# A layer without rotary embeddings calls it only for its refusal, which a compiler must keep.
torch.fx.node.has_side_effect(torch.ops.ring_attention.along_paths.default)
