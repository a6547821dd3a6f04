"""Check the zig-zag functions, and a plain causal `RingAttention`, against float64."""

import copy
from types import SimpleNamespace

import torch
from einops import rearrange
from torch import Tensor

from ring_attention.compat import RingAttention, apply_rotary_pos_emb
from ring_attention.compat.zig_zag_attention import zig_zag_attn, zig_zag_pad_seq, zig_zag_shard
from ring_attention.launch import World
from support import harness
from support.runner import switch


class ZigZagAttention(RingAttention):
    """A `RingAttention` whose forward pass uses the zig-zag functions."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        x, unpad = zig_zag_pad_seq(x)
        (x, positions, key_positions), unshard = zig_zag_shard(x, all_gather_batch=True)
        qkv = rearrange(self.to_qkv(x), "b n (h d) -> b h n d", d=self.dim_head)
        q, k, v = qkv.split(self.qkv_head_breakdown, dim=1)
        if self.rotary_embed is not None:
            angles = self.rotary_embed(positions)
            q, k = (apply_rotary_pos_emb(angles, t, head_dim_first=True) for t in (q, k))
        out = zig_zag_attn(q, k, v, attn_mask=positions[:, None] >= key_positions)
        return unpad(unshard(self.to_out(rearrange(out, "b h n d -> b n (h d)"))))


def check(options: SimpleNamespace, world: World) -> harness.Comparison:
    """Check the output and every gradient of causal attention over zig-zag shards."""
    settings = {
        "dim": options.model_dim,
        "causal": True,
        "heads": options.heads,
        "dim_head": options.dim_head,
        "num_grouped_query_heads": options.num_grouped_query_heads,
        "rotary_embed": options.rotary,
    }
    models = {
        "zig-zag": ZigZagAttention(**settings),
        "plain": RingAttention(**settings, backend=options.backend),
    }
    dense = RingAttention(**settings, force_regular_attn=True)
    x = torch.randn(harness.own_batch_size(options, world), options.seq_len, options.model_dim)
    x = x.to(world.device, options.dtype)
    found, expected = {}, {}
    for label, model in models.items():
        ours, true = harness.compare_models(model, copy.deepcopy(dense), x, options.dtype)
        for name in true:
            found[f"{label}: {name}"], expected[f"{label}: {name}"] = ours[name], true[name]
    return harness.Comparison(found, expected)


main = harness.command(
    check,
    *harness.MODEL_OPTIONS,
    switch("--rotary", help="Use rotary positions."),
    slack=harness.MODEL_SLACK,
)

if __name__ == "__main__":
    main()
