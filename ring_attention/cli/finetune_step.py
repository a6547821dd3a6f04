"""What a fine-tuning run computes on its rows: the losses of a step, and the held-out loss."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from ring_attention import hf
from ring_attention.groups import Group
from ring_attention.hf.batch import FILLER
from ring_attention.hf.batch.reading import boundaries
from ring_attention.launch import World
from ring_attention.text import Corpus
from ring_attention.text.corpus import IGNORE, Batch

_EQUAL_SHARDS = 64  # If this many tokens a rank divide a row, all layouts give equal shards.


@dataclass(frozen=True)
class Share:
    """This rank's part in each step: its ring takes some of the rows, in `passes` passes."""

    world: World
    batch_size: int
    passes: int = 1
    group: Group = None
    ring: int = 0
    rings: int = 1
    peer_memory: bool = False
    is_compiled: bool = False
    has_router_loss: bool = False  # It counts tokens without labels too, so padding is then masked.

    @property
    def ring_size(self) -> int:
        return self.world.size // self.rings

    def batches(self, rows: Corpus, step: int) -> list[Batch]:
        place = self.ring, self.rings, self.passes
        batches = rows.batches(step, self.batch_size, *place, mask_padding=self.has_router_loss)
        if self.is_compiled and self.ring_size > 1:  # Each new length of a shard needs a new graph.
            batches = [_padded(batch, _EQUAL_SHARDS * self.ring_size) for batch in batches]
        return [_for_routers(batch) for batch in batches] if self.has_router_loss else batches

    def losses(self, model: Any, batches: list[Batch]) -> Iterator[Tensor]:
        """A loss for each pass. They add up to the mean over all labels of the step."""
        device = self.world.device
        batches = [{name: x.to(device) for name, x in batch.items()} for batch in batches]
        for shard in hf.shard_batches(batches, self.group, peer_memory=self.peer_memory):
            # The cache would keep a copy in bf16 of every weight that FSDP2 has gathered.
            with torch.autocast(
                device.type, torch.bfloat16, enabled=device.type == "cuda", cache_enabled=False
            ):
                loss = hf.loss(model, shard)
            yield loss

    @torch.no_grad()
    def mean_loss(self, model: Any, rows: Corpus) -> float:
        """The mean over all labels of `rows`, without dropout."""
        model.eval()
        total, world = 0.0, self.world
        for step in range(1, rows.steps_per_epoch(self.batch_size) + 1):
            batches = self.batches(rows, step)
            loss = sum(x.item() for x in self.losses(model, batches))
            count = sum(int((batch["labels"] != IGNORE).sum()) for batch in batches)
            losses, counts = zip(*world.gather([loss, count]), strict=True)
            total += (sum(losses) / world.size) * (sum(counts) / self.ring_size)
        if isinstance(model, FSDPModule):
            model.reshard()  # The outermost weights stay whole for a backward pass.
        model.train()
        return total / rows.counts.labels


def _padded(batch: Batch, multiple: int) -> Batch:
    """Longer rows, in which each new token is a document with no label."""
    extra = -batch["input_ids"].shape[1] % multiple
    return {
        name: F.pad(x, (0, extra), value=IGNORE * (name == "labels")) for name, x in batch.items()
    }


def _for_routers(batch: Batch) -> Batch:
    """Beside a mask, positions alone do not mark documents. Mere padding has no router loss."""
    if not batch["attention_mask"].any():
        return {x: batch[x] for x in batch if x != "attention_mask"} | {FILLER: torch.tensor(True)}
    starts = (batch["position_ids"] == 0).view(1, -1)
    return batch | {"cu_seq_lens_q": boundaries(starts)[0]}


def make_optimizer(model: Any, fused: bool = True) -> torch.optim.AdamW:
    """Unless it is fused, a step on a GPU holds one more copy of the weights."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.optim.AdamW(trained, weight_decay=0.0, fused=fused or None)
