"""A model's loss gets the whole batch's value on every rank, and keeps this rank's gradient."""

from collections.abc import MutableMapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ring_attention.hf.batch.notes import notes_of
from ring_attention.hf.context import ShardRun
from ring_attention.hf.features.feature import Feature, Forward
from ring_attention.nn import sum_over_ring
from ring_attention.ring import Ring
from ring_attention.torch_helpers import untraced
from ring_kernels.contract import accumulator_dtype

_ON_ALL = "A loss is averaged over the ranks, so pass labels on all of them or on none."


class WholeLoss(Feature):
    def check(self, model: Any, run: ShardRun) -> None:
        has_labels = run.inputs.get("labels") is not None
        run.ring.expect_same("whether the model gets labels", has_labels, _ON_ALL)

    def around_forward(self, model: Any, run: ShardRun, forward: Forward) -> Any:
        outputs = forward()
        loss = outputs.get("loss") if isinstance(outputs, MutableMapping) else None
        if isinstance(loss, Tensor) and loss.dim() == 0:
            own = loss.detach()
            if (mean := _mean_over_ranks(own, run.ring)) is not own:
                outputs["loss"] = mean.to(loss.dtype) + (loss - own)
        return outputs


def _mean_over_ranks(x: Tensor, ring: Ring) -> Tensor:
    """Nothing waits for a GPU. Where there are no other ranks, it is `x` itself."""
    groups, wide = notes_of(ring).loss_groups, accumulator_dtype(x.dtype)
    if groups is None:
        return x if ring.size == 1 else untraced(sum_over_ring)(x.to(wide), ring) / ring.size
    for group in groups:
        x = x.to(wide) / dist.get_world_size(group)
        dist.all_reduce(x, group=group)
    return x
