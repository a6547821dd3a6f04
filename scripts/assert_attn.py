"""Check a `RingAttention` across ranks against a plain one in float64."""

from types import SimpleNamespace
from typing import Any

import torch

from ring_attention.compat import RingAttention
from ring_attention.launch import World
from support import harness


def check(options: SimpleNamespace, world: World) -> harness.Comparison:
    model, plain = (
        RingAttention(rotary_embed=True, **settings)
        for settings in harness.model_settings(options, world)
    )
    x = torch.randn(harness.own_batch_size(options, world), options.seq_len, options.model_dim)
    return harness.compare_models(model, plain, x.to(world.device, options.dtype), options.dtype)


@harness.command(*harness.RING_OPTIONS)
def main(**arguments: Any) -> None:
    """Check the output and every gradient of an attention layer that runs across rings."""
    harness.run(check, arguments, harness.MODEL_SLACK)


if __name__ == "__main__":
    main()
