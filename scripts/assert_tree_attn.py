"""Check `tree_attn_decode` across ranks against dense attention in float64."""

from types import SimpleNamespace

import torch

from ring_attention.compat import tree_attn_decode
from ring_attention.launch import World
from support import harness
from support.runner import count


def check(options: SimpleNamespace, world: World) -> harness.Comparison:
    """Check one query's attention over keys that are spread over ranks."""
    q, k, v = (
        torch.randn(options.batch, options.heads, n, options.dim).to(world.device, options.dtype)
        for n in (1, options.seq_len, options.seq_len)
    )
    true = ((q.double() @ k.double().mT) * options.dim**-0.5).softmax(-1) @ v.double()
    out = tree_attn_decode(q, k, v, backend=options.backend)
    return harness.Comparison(found={"out": out}, expected={"out": true})


main = harness.command(
    check,
    *harness.RANK_OPTIONS,
    count("--dim", default=64, help="The head size."),
    count("--batch", default=1, help="The number of samples."),
)

if __name__ == "__main__":
    main()
