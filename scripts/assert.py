"""Check a `RingTransformer` across ranks against a plain one in float64."""

from types import SimpleNamespace

import torch

from ring_attention.compat import RingTransformer
from ring_attention.launch import World
from support import harness

NUM_TOKENS = 256


def check(options: SimpleNamespace, world: World) -> harness.Comparison:
    """Check the logits and every gradient of a transformer that runs across rings."""
    model, plain = (
        RingTransformer(num_tokens=NUM_TOKENS, depth=2, **settings)
        for settings in harness.model_settings(options, world)
    )
    tokens = torch.randint(NUM_TOKENS, (harness.own_batch_size(options, world), options.seq_len))
    return harness.compare_models(model, plain, tokens.to(world.device), options.dtype)


main = harness.command(check, *harness.RING_OPTIONS, slack=harness.MODEL_SLACK)

if __name__ == "__main__":
    main()
