"""One block of Wan 1.3B's shape: stock diffusers, a ring of one, and an emulated ring.

    python scripts/bench_diffusion.py

The default is a video of 81 frames at 480 x 832, which is 32,760 tokens. An emulated ring's time is
the longer of its host's and of the critical path through all ranks' kernels and transfers, as in
`bench_ring.py`.
"""

import copy
import math
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ring_attention import diffusion
from ring_attention.transport import Alone
from ring_attention.transport.check.agreement import Wait
from support.emulation import Emulated, checking_peers
from support.ring_measures import LOOPBACK_SHARDS, Bench, emulate_calls
from support.runner import Run, benchmark, count, seconds_option, switch

LEAST_SPEEDUP = 1.0  # Of a ring of one, over stock diffusers on its fastest backend.
LEAST_KEPT = 0.85  # Of a ring of one's speed for each GPU, on the emulated ring.
MOST_ERROR = 1.5  # Times the stock attention layer's error in bf16.
TEXT_TOKENS = 512
Step = Callable[[], Any]


class Block:
    """A model of one block, and that block's inputs."""

    def __init__(self, bench: Bench, frames: int, picture: tuple[int, int], ffn_dim: int) -> None:
        # Imported here, since each peer of the ranks' check would otherwise spend seconds on it.
        from diffusers import WanTransformer3DModel

        self.bench = bench
        self.tokens = frames * picture[0] * picture[1] // 4
        width = bench.heads * bench.head_size
        torch.manual_seed(0)
        with bench.device:
            model: Any = WanTransformer3DModel(
                num_attention_heads=bench.heads,
                attention_head_dim=bench.head_size,
                ffn_dim=ffn_dim,
                num_layers=1,
            )
            self.latents = torch.empty(1, 16, frames, *picture)
            self.hidden = torch.randn(1, self.tokens, width, dtype=bench.dtype)
            self.text = torch.randn(1, TEXT_TOKENS, width, dtype=bench.dtype)
            self.time = 0.1 * torch.randn(1, 6, width, dtype=bench.dtype)
        # As `from_pretrained` does, leave the norms and the modulation in fp32.
        for layer in ("attn1", "attn2", "ffn"):
            getattr(model.blocks[0], layer).to(bench.dtype)
        self.model = model

    def step(self, training: bool, group: Any = None, **options: Any) -> Step:
        """A call of the stock block, or of one that is enabled on `group`."""
        model = copy.deepcopy(self.model)
        if group is not None:
            diffusion.enable(model, group, **options)
        block, rope = model.blocks[0], model.rope(self.latents)
        with torch.no_grad():  # The first block cuts the tokens. Every later one gets its shard.
            hidden = block(self.hidden, self.text, self.time, rope).requires_grad_(training)
        hidden.detach().copy_(self.hidden[:, : hidden.shape[1]])

        def run() -> Any:
            with torch.set_grad_enabled(training):
                out = block.forward(hidden, self.text, self.time, rope)
            if training:
                torch.autograd.grad(out, [hidden, *block.parameters()], hidden.detach())
            return out.detach()

        return run


def error(run: Run, block: Block) -> None:
    """Compare self-attention with fp32. The whole block's rounding would hide its error."""

    @torch.no_grad()
    def attend(model: Any, dtype: torch.dtype) -> torch.Tensor:
        hidden, text, time = (x.to(dtype) for x in (block.hidden, block.text, block.time))
        layer, rope = model.blocks[0], model.rope(block.latents)
        layer(hidden, text, time, rope)  # This tells an enabled model its number of tokens.
        return layer.attn1(hidden, rotary_emb=rope)

    true = attend(copy.deepcopy(block.model).float(), torch.float32)
    ours, stock = (
        float((attend(model, block.bench.dtype) - true).norm() / true.norm())
        for model in (diffusion.enable(copy.deepcopy(block.model), Alone()), block.model)
    )
    run.row(stock_error=stock)
    run.require("our error", ours, at_most=MOST_ERROR * stock)


def against_stock(run: Run, block: Block, training: bool) -> None:
    stock, steps = block.step(training), {"a ring of one": block.step(training, Alone())}
    steps["stock, flash"] = sdpa_kernel(SDPBackend.FLASH_ATTENTION)(stock)
    if run.on_gpu:
        steps["stock, cuDNN"] = sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(stock)
    seconds = run.time(steps, block.bench.seconds)
    for name, found in seconds.items():
        run.row(name, ms=found * 1e3)
    ours = seconds.pop("a ring of one")
    run.require("speed-up", min(seconds.values()) / ours, at_least=LEAST_SPEEDUP)


def on_a_ring(run: Run, block: Block, training: bool, size: int, check: Wait) -> None:
    setups = {"NCCL": False, "peer memory": True} if run.on_gpu else {"the group": False}
    whole, kept = block.step(training, Alone()), []
    with closing(
        block.bench.loopback(math.ceil(block.tokens / size) * LOOPBACK_SHARDS)
    ) as loopback:
        for name, peer_memory in setups.items():
            ranks = [Emulated(rank, size, loopback, check) for rank in range(size)]
            calls = [block.step(training, rank, peer_memory=peer_memory) for rank in ranks]
            found = emulate_calls(block.bench, ranks, calls, whole)
            run.row(f"ring of {size}, {name}", **found.figures())
            kept.append(found.ideal / found.ring)
    run.require("best efficiency", max(kept), at_least=LEAST_KEPT)


@benchmark(__doc__, ("error", "forward", "training"))
@count("--ranks", default=8, least=2, help="The emulated ring's size.")
@count("--frames", default=21, help="Latent frames.")
@switch("--small", help="Use a tiny block, to try the script on a CPU.")
@seconds_option(0.25)
def main(run: Run, ranks: int, frames: int, small: bool, seconds: float) -> None:
    heads, head_size, picture = (2, 16, (4, 8)) if small else (12, 128, (60, 104))
    bench = Bench(heads, heads, head_size, torch.bfloat16, run.device, "auto", seconds)
    block = Block(bench, frames, picture, ffn_dim=32 if small else 8960)
    run.say(f"{block.tokens:,} tokens in bf16.")

    def measure(name: str) -> None:
        if name == "error":
            error(run, block)
        else:
            against_stock(run, block, name == "training")
            on_a_ring(run, block, name == "training", ranks, check)

    with checking_peers(ranks) as check:
        run.each(measure)


if __name__ == "__main__":
    main()
