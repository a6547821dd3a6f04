"""Next-token labels, and a loss that does not depend on how tokens are spread over ranks."""

import logging
import threading

import torch
import torch.distributed as dist
from einops import rearrange
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

from ring_attention.groups import Group, groups_of
from ring_attention.ring import Ring, is_shard
from ring_kernels.contract import accumulator_dtype

_OPERATION = "nn.cross_entropy()"
_PATIENCE = 10.0  # Seconds.
_ALONE = (
    "Every rank of its group must call it. For a loss on one rank alone, as in validation, call "
    "torch.nn.functional.cross_entropy."
)


def next_token_labels(tokens: Tensor, ignore_index: int = -100) -> Tensor:
    """Label each token of `(batch, seq_len)` with the next, and the last with `ignore_index`.

    It takes the whole sequence, and refuses a shard, whose neighbours are not the sequence's.
    """
    if is_shard(tokens):
        raise ValueError(
            "tokens is a shard, in which the next token is not the sequence's. Shift first, and "
            "then shard: ring.shard(next_token_labels(tokens))."
        )
    labels = torch.full_like(tokens, ignore_index, dtype=torch.int64)
    labels[..., :-1] = tokens[..., 1:]
    return labels


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    group: Group = None,
    ignore_index: int = -100,
    *,
    check: bool = True,
) -> Tensor:
    """The mean loss over the labelled tokens of all ranks, with the gradient of this rank's share.

    Its value is the same on every rank. DDP and FSDP average gradients over ranks, so with this
    loss they give those of one process, however unevenly the labels fall. Every rank of `group`
    must call it.

    Args:
        logits: `(batch, n, vocabulary)`.
        labels: `(batch, n)`, already shifted: see `next_token_labels`.
        group: All the ranks over which gradients are averaged, in every ring: a `ProcessGroup` or
            a `DeviceMesh`. The default is the world, if there is one.
        ignore_index: The label of tokens that the loss leaves out.
        check: As for `Ring`: first make sure over the host that all ranks have come to this call.
            A compiled graph leaves that out.

    Returns:
        A scalar in fp32 (fp64 for fp64 logits).
    """
    groups = _process_groups(group)
    if groups and check and not torch.compiler.is_compiling():
        _check_on_all_ranks(logits, labels, [Ring(0, peers) for peers in groups])
    else:
        _check_labels(logits, labels)
    labels = labels.flatten().long()
    logits = logits.to(accumulator_dtype(logits.dtype))
    total = functional.cross_entropy(
        rearrange(logits, "b n v -> (b n) v"), labels, ignore_index=ignore_index, reduction="sum"
    )
    count = (labels != ignore_index).sum()
    if not groups:
        return total / count.clamp(min=1)
    sums, ranks = torch.stack([total.detach().double(), count.double()]), 1
    for peers in groups:
        dist.all_reduce(sums, group=peers)
        ranks *= dist.get_world_size(peers)
    whole, count = sums.to(total.dtype).unbind()
    return (whole + (total - total.detach()) * ranks) / count.clamp(min=1)


def _check_on_all_ranks(logits: Tensor, labels: Tensor, rings: list[Ring]) -> None:
    """A rank that hears of an error along one dimension of a mesh passes it on along the rest."""
    if not rings:
        _check_labels(logits, labels)
        return
    with rings[-1].checked():
        _check_on_all_ranks(logits, labels, rings[:-1])
    _meet(rings[-1])


def _check_labels(logits: Tensor, labels: Tensor) -> None:
    if logits.dim() != 3 or labels.shape != logits.shape[:2]:
        raise ValueError(
            f"logits and labels have shapes {tuple(logits.shape)} and {tuple(labels.shape)}. Pass "
            "(batch, n, vocabulary) and (batch, n): in a ring, shard the labels like the tokens."
        )
    if labels.is_floating_point():
        raise TypeError(f"labels has dtype {labels.dtype}. Pass token indices as integers.")


def _meet(ring: Ring) -> None:
    """Raise if the other ranks are in another call of ours, and say so if they are long in coming.

    They may only be slow, so there is no error before the group's timeout.
    """
    warning = f"After {_PATIENCE:g} s, this rank is still waiting for the others in {_OPERATION}."
    timer = threading.Timer(_PATIENCE, logging.getLogger(__name__).warning, [f"{warning} {_ALONE}"])
    timer.start()
    try:
        ring.agree(_OPERATION, {})
    except (ValueError, RuntimeError) as error:
        if _OPERATION in str(error):
            error.args = (f"{error} {_ALONE}",)
        raise
    finally:
        timer.cancel()


def _process_groups(group: Group) -> list[dist.ProcessGroup | None]:
    """The groups to reduce over in turn. `None` is the world, if there is one."""
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return []
    if not isinstance(group, dist.ProcessGroup | DeviceMesh | None):
        raise TypeError(
            f"group is {group!r}. Pass a ProcessGroup that this rank belongs to, or a DeviceMesh."
        )
    return groups_of(group)
