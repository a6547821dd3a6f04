"""Next-token labels, and a loss that does not depend on how tokens are spread over ranks."""

import torch
import torch.distributed as dist
from einops import rearrange
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

from ring_attention.groups import Group


def next_token_labels(tokens: Tensor, ignore_index: int = -100) -> Tensor:
    """Label each token of `(batch, seq_len)` with the next, and the last with `ignore_index`.

    Call it on the whole sequence and shard the result: a shard's neighbours are not the sequence's.
    """
    labels = torch.full_like(tokens, ignore_index, dtype=torch.int64)
    labels[..., :-1] = tokens[..., 1:]
    return labels


def cross_entropy(
    logits: Tensor, labels: Tensor, group: Group = None, ignore_index: int = -100
) -> Tensor:
    """This rank's loss, scaled so that its mean over ranks is the mean over all labelled tokens.

    DDP and FSDP average gradients over ranks, so with this loss they give those of one process,
    however unevenly the labels fall. Every rank of `group` must call it. A rank without labels
    gets a loss of 0.

    Args:
        logits: `(batch, n, vocabulary)`.
        labels: `(batch, n)`, already shifted: see `next_token_labels`.
        group: All the ranks over which gradients are averaged, in every ring: a `ProcessGroup` or
            a `DeviceMesh`. The default is the world, if there is one.
        ignore_index: The label of tokens that the loss leaves out.

    Returns:
        A scalar in fp32 (fp64 for fp64 logits).
    """
    if logits.dim() != 3 or labels.shape != logits.shape[:2]:
        raise ValueError(
            f"logits and labels have shapes {tuple(logits.shape)} and {tuple(labels.shape)}. Pass "
            "(batch, n, vocabulary) and (batch, n): in a ring, shard the labels like the tokens."
        )
    if labels.is_floating_point():
        raise TypeError(f"labels has dtype {labels.dtype}. Pass token indices as integers.")
    labels = labels.flatten().long()
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    total = functional.cross_entropy(
        rearrange(logits, "b n v -> (b n) v"), labels, ignore_index=ignore_index, reduction="sum"
    )
    count, ranks = (labels != ignore_index).sum(), 1
    for peers in _process_groups(group):
        dist.all_reduce(count, group=peers)
        ranks *= dist.get_world_size(peers)
    return total * ranks / count.clamp(min=1)


def _process_groups(group: Group) -> list[dist.ProcessGroup | None]:
    """The groups to reduce over in turn: one for each dimension of a mesh. `None` is the world."""
    if isinstance(group, DeviceMesh):
        return [*group.get_all_groups()]
    if group is None:
        return [None] if dist.is_available() and dist.is_initialized() else []
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group is {group!r}. Pass a ProcessGroup that this rank belongs to, or a DeviceMesh."
        )
    return [group]
