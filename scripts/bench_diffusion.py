"""One block of Wan 1.3B's shape: stock diffusers, a ring of one, and an emulated ring.

    python scripts/bench_diffusion.py

The default is a video of 81 frames at 480 x 832, which is 32,760 tokens. An emulated ring's time is
the longer of its host's and of the critical path through all ranks' kernels and transfers, as in
`bench_ring.py`. It exits with 1 if a target is missed.
"""

import copy
import math
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

import click
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ring_attention import diffusion
from ring_attention.cli.ring_speed import mean_seconds
from ring_attention.launch import DEVICES, World, launch
from ring_attention.transport import Alone
from ring_attention.transport.base import Wait
from support.emulation import Emulated, checking_peers
from support.ring_measures import Bench, emulate_calls
from support.timing import measure

LEAST_SPEEDUP = 1.0  # Of a ring of one, over stock diffusers on its fastest backend.
LEAST_KEPT = 0.85  # Of a ring of one's speed for each GPU, on the emulated ring.
MOST_ERROR = 1.5  # Times the stock attention layer's error in bf16.
TEXT_TOKENS = 512
Step = Callable[[], Any]


@click.command(help=__doc__)
@click.option("--ranks", type=click.IntRange(2), default=8, help="The emulated ring's size.")
@click.option("--frames", type=click.IntRange(1), default=21, help="Latent frames.")
@click.option("--seconds", type=float, default=0.25, help="How long each timing lasts.")
@click.option("--small", is_flag=True, help="Use a tiny block, to try the script on a CPU.")
@click.option("--device", type=click.Choice(DEVICES), default="auto", help="Where to compute.")
def main(ranks: int, frames: int, seconds: float, small: bool, device: str) -> None:
    with (
        launch(device) as world,
        torch.autograd.set_multithreading_enabled(False),
        checking_peers(ranks) as check,
    ):
        heads, head_size, picture = (2, 16, (4, 8)) if small else (12, 128, (60, 104))
        bench = Bench(heads, heads, head_size, torch.bfloat16, world.device, "auto", seconds)
        block = Block(bench, frames, picture, ffn_dim=32 if small else 8960)
        name = torch.cuda.get_device_name() if world.device.type == "cuda" else "CPU"
        world.say(f"On {name}, {block.tokens:,} tokens in bf16.")
        setups: list[dict[str, Any]] = [{}, {"strategy": "gather"}]
        if block.tokens % ranks == 0:  # An emulated trade needs equal shards.
            setups.append({"head_split": math.gcd(heads, ranks)})
        if world.device.type == "cuda":
            setups += [options | {"peer_memory": True} for options in setups]
        met = [is_exact(block, world)]
        for training in (False, True):
            world.say("Forward and backward:" if training else "Forward:")
            met.append(against_stock(block, training, world))
            met.append(on_a_ring(block, training, ranks, check, world, setups))
    sys.exit(0 if all(met) else 1)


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


def against_stock(block: Block, training: bool, world: World) -> bool:
    stock, on_gpu = block.step(training), world.device.type == "cuda"
    steps = {"a ring of one": block.step(training, Alone())}
    steps["stock, flash"] = sdpa_kernel(SDPBackend.FLASH_ATTENTION)(stock)
    if on_gpu:
        steps["stock, cuDNN"] = sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(stock)
    if on_gpu:
        seconds = measure(steps, block.bench.seconds)
    else:
        seconds = {x: mean_seconds(world, step, block.bench.seconds) for x, step in steps.items()}
    for name, found in seconds.items():
        world.say(f"  {name:<26}{1e3 * found:7.2f} ms")
    ours = seconds.pop("a ring of one")
    speedup = min(seconds.values()) / ours
    world.say(f"  => {speedup:.2f} times as fast (target {LEAST_SPEEDUP})")
    return speedup >= LEAST_SPEEDUP


def is_exact(block: Block, world: World) -> bool:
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
    world.say(f"The error is {ours:.2e}, and the stock layer's is {stock:.2e}.")
    return ours <= MOST_ERROR * stock


def on_a_ring(
    block: Block, training: bool, size: int, check: Wait, world: World, setups: list[dict[str, Any]]
) -> bool:
    whole, kept = block.step(training, Alone()), []
    widest = max(options.get("head_split", 1) for options in setups)
    with closing(block.bench.loopback(math.ceil(block.tokens / size) * widest)) as loopback:
        for options in setups:
            ranks = [Emulated(rank, size, loopback, check) for rank in range(size)]
            calls = [block.step(training, rank, **options) for rank in ranks]
            found = emulate_calls(block.bench, ranks, calls, whole)
            kept.append(found.ideal / found.ring)
            world.say(
                f"  emulated {size} with {options}: {1e3 * found.ring:.2f} ms (device "
                f"{1e3 * found.device:.2f}, of which a rank alone {1e3 * found.alone:.2f}; host "
                f"{1e3 * found.host:.2f}; ideal {1e3 * found.ideal:.2f}), keeps {kept[-1]:.2f}"
            )
    world.say(f"  => keeps {max(kept):.2f} at best (target {LEAST_KEPT})")
    return max(kept) >= LEAST_KEPT


if __name__ == "__main__":
    main()
