"""One call of a sparse attention layer on a shard.

The layer's own `forward` runs, with a `ShardLayer` as its cache. That is handed the indexer's keys
and DeepSeek V4's compressed entries. `hooks.py` sends it all else that would read other tokens.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention import Latent, Selection, attention, merge, select_keys
from ring_attention.hf.sparse.probe import Probe
from ring_attention.hf.sparse.tokens import Tokens
from ring_attention.ring import Ring


class Latents(NamedTuple):
    """What stands for a latent layer's K and V."""

    k: Tensor  # `(batch, n, 1, rank + rotary width)`.
    v: Latent


class ShardLayer:
    """A layer of a pass in training, or of any other that keeps no cache."""

    probe: Probe  # Of the indexer, once that has made its keys.

    def __init__(self, ring: Ring, tokens: Tokens, dtype: torch.dtype, by_blocks: bool) -> None:
        self.ring, self.tokens, self._dtype, self._by_blocks = ring, tokens, dtype, by_blocks
        self.key_mask = tokens.mask.key_mask
        self.latents: Latents | None = None
        self.selected: Selection | None = None
        self.entries: Tensor | None = None  # DeepSeek V4's, `(batch, groups, 1, d)`.
        self.group_size = 0  # Of those entries, or of the indexer's keys. 0 if they are tokens.
        self.checks_formula = False

    # What transformers asks of a cache.

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return k, v

    def get_compression_tail(self, *_: Any, **__: Any) -> Tensor | None:
        """The tokens of the group that earlier passes left unfinished."""
        return None

    def update_compressed_states(
        self, states: Tensor, *_: Any, group_size: int = 0, name: str = "", **options: Any
    ) -> Tensor | Probe:
        self.group_size = group_size
        if group_size:
            states = self.all_groups(states.to(self._dtype), options["tail"])
        if name == "compressor":  # With no entries, the layer's dense masks have no columns.
            self.entries = states[:, :, None]
            return states[:, :0].detach()
        self.probe = Probe(states, self._dtype, finds_weights=not self._by_blocks)
        return self.probe

    # Pooling.

    def all_groups(self, new: Tensor, tail: Tensor | None) -> Tensor:
        """What this rank holds of all groups, given `(batch, groups, d)` for those of this pass."""
        return new

    def gather(self, x: Tensor, size: int, overlap: int = 0) -> Tensor:
        """`(batch, own groups, overlap + size, ...)`, from this rank's tokens."""
        return self.tokens.groups[size].gather(x, overlap)

    def tokens_of(self, groups: Selection, unfinished: bool) -> Selection:
        return self.tokens.groups[self.group_size].tokens(groups, unfinished=unfinished)

    # Selecting and attending.

    def select(self, top_k: int, weights: Tensor) -> Selection:
        """The tokens, or the groups, with the largest weighted sums of ReLUs."""
        keys = self._of_groups() if self.group_size else self._of_tokens()
        q, k = self.probe.queries, self.probe.keys
        return select_keys(q, k, top_k, weights=weights, ring=self.ring, **keys)

    def select_blocks(self, top_k: int, block: int, last_blocks: int) -> Selection:
        """For each head, the blocks with the largest products, of which the last few are forced."""
        return select_keys(
            self.probe.queries,
            self.probe.keys,
            top_k,
            activation=None,
            block=block,
            per_head=True,
            always=self.tokens.last_blocks(last_blocks, block) if last_blocks else None,
            ring=self.ring,
            **self._of_tokens(),
        )

    def attend(self, arguments: dict[str, Any]) -> Tensor:
        """The layer's output, given the `arguments` of `attention()` for a dense layer."""
        if self.entries is None:
            latents = {} if self.latents is None else self.latents._asdict()
            return attention(**arguments | latents, selected=self.selected)
        # One softmax covers the window and the entries, which are each both K and V.
        in_window = attention(**arguments, return_lse=True)
        in_entries = attention(
            arguments["q"],
            self.entries,
            self.entries if self.selected is None else Latent(self.entries.shape[-1]),
            selected=self.selected,
            scale=arguments["scale"],
            ring=self.ring,
            return_lse=True,
            **self._of_groups(),
        )
        return merge(in_window, in_entries)[0]

    def _of_tokens(self) -> dict[str, Any]:
        key_mask = None if self.key_mask is None else self.key_mask.to(self.probe.device)
        return {"causal": True, "key_mask": key_mask}

    def _of_groups(self) -> dict[str, Any]:
        groups = self.tokens.groups[self.group_size]
        return {"mask": groups.mask, "key_mask": groups.key_mask, "kv_ring": groups.ring}
