"""What the sparse layers of one forward pass know of its tokens. They get it as their mask."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.masking_utils import create_causal_mask

from ring_attention import masks
from ring_attention.hf.context import ShardRun, Stock, within
from ring_attention.nn import Groups
from ring_attention.nn.shards import document_starts


class Tokens:
    """It is no dataclass, which FSDP2 would take apart and copy for each layer.

    Attributes:
        mask: The causal `LayerMask`.
        counts: `(batch, n + 1)`: the real tokens before each of these, and up to the last. That is
            the mask that transformers gives an indexer. In a shard, it counts only the shard's.
        groups: By their size, if the layers pool tokens and the pass is on a ring.
        all_counts: In `generate`, if the layers pool tokens: `counts`, from the prompt's start on.
        host_counts: After the prompt, likewise: `counts` on the host.
    """

    all_counts: Tensor
    host_counts: Tensor

    def __init__(self, run: ShardRun, config: Any, inputs_embeds: Tensor, mask: Any) -> None:
        self.mask = within(run, create_causal_mask, config, inputs_embeds, mask, None)
        ring, cache, sizes = run.ring, run.cache, group_sizes(config)
        real = self.mask.key_mask
        if real is None:
            real = inputs_embeds.new_ones(inputs_embeds.shape[:2], dtype=torch.bool)
        self.counts = F.pad(real.cumsum(1), (1, 0))
        self.groups: dict[int, Groups] = {}
        self._ring = ring
        self._last_blocks: masks.Pattern | None = None
        if cache is None or cache.place is None:
            self.groups = {size: Groups(ring, size, self.mask.key_mask) for size in sizes}
        if cache is None or not sizes:
            return
        if cache.place is None:
            whole = ring.unshard(real.byte())[:, : cache.prompt_length]
            self.all_counts = F.pad(whole.cumsum(1), (1, 0))
            cache.pools_tokens = True
        else:
            earlier = cache.state()[:, : cache.place + 1]
            self.counts = self.counts + earlier[:, -1:]
            self.all_counts = torch.cat([earlier, self.counts[:, 1:]], 1)
            self.host_counts = self.counts.cpu()
        cache.keep_state(self.all_counts)

    def last_blocks(self, count: int, block: int) -> masks.Pattern:
        """Each token's own block and those before it, as a mask that all layers share."""
        if self._last_blocks is None:
            index = torch.arange(self._ring.seq_len, device="cpu")
            starts = document_starts(self._ring.documents, index)
            firsts = starts + ((index - starts) // block - count + 1).clamp(min=0) * block
            self._last_blocks = masks.intervals(firsts, (index + 1).expand_as(firsts))
        return self._last_blocks


def describe_tokens(
    run: ShardRun, _: Stock, config: Any, inputs_embeds: Tensor, attention_mask: Any, **__: Any
) -> Tokens:
    """A model file's `create_compression_mask`, on a ring."""
    return Tokens(run, config, inputs_embeds, attention_mask)


def group_sizes(config: Any) -> list[int]:
    """How many tokens the layers of a language model pool."""
    if hasattr(config, "compress_rates"):
        return sorted(
            {x for kind, x in config.compress_rates.items() if kind in config.layer_types}
        )
    names = ("indexer_compress_ratio", "index_kpool")
    return [getattr(config, name) for name in names if hasattr(config, name)]
