"""Check a `RingAttention` across ranks against a plain one in float64."""

from types import SimpleNamespace

import torch

from ring_attention.compat import RingAttention
from ring_attention.launch import World
from support import harness


def check(options: SimpleNamespace, world: World) -> harness.Comparison:
    """Check the output and every gradient of an attention layer that runs across rings."""
    model, plain = (
        RingAttention(rotary_embed=True, **settings)
        for settings in harness.model_settings(options, world)
    )
    x = torch.randn(harness.own_batch_size(options, world), options.seq_len, options.model_dim)
    return harness.compare_models(model, plain, x.to(world.device, options.dtype), options.dtype)


main = harness.command(check, *harness.RING_OPTIONS, slack=harness.MODEL_SLACK)

if __name__ == "__main__":
    main()
