"""A hybrid of Qwen3.5's shape on a ring: the cost of its linear layers, and its accuracy.

    python scripts/bench_hybrid.py --emulate 8           # one rank of eight against one device
    torchrun --nproc-per-node 2 scripts/bench_hybrid.py  # real ranks against one

Install flash-linear-attention first, or the scans are transformers' slow ones. Its first run
spends minutes on tuning. An emulated rank sends its messages to itself, so their time on real links
is not included. It exits with 1 if a target is missed.
"""

import sys
from typing import Any

import click
import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.utils.benchmark import Timer

from ring_attention import Ring, hf
from ring_attention.hf import hybrids
from ring_attention.hf.miniatures import miniature
from ring_attention.hf.running import ShardRun, within
from ring_attention.launch import DEVICES, World, launch
from ring_attention.transport.base import Messages, Wait
from support.emulation import Emulated, Loopback, checking_peers

MOST_TIME = 1.5  # Of an emulated rank, over one device's on as many tokens.
MOST_DRIFT = 1e-2  # Of a ring's loss from one rank's, relative, in bf16.
MOST_ERROR = 5e-2  # Of any weight's first gradient on a ring from one rank's, likewise.
FIRST_FALL = 0.05  # Of the loss in the first step. It sets a rate that is stable at any width.


@click.command(help=__doc__)
@click.option("--emulate", type=click.IntRange(2), help="The ranks of which one is emulated.")
@click.option("--tokens", type=click.IntRange(8), default=16384, help="Tokens of each rank.")
@click.option("--width", type=click.IntRange(8), default=4096, help="The model's hidden size.")
@click.option("--steps", type=click.IntRange(2), default=6, help="Training steps to compare.")
@click.option("--trade-heads", is_flag=True, help="Scan by heads, in place of passing states.")
@click.option("--small", is_flag=True, help="Use a tiny model, to try the script on a CPU.")
@click.option("--device", type=click.Choice(DEVICES), default="auto", help="Where to compute.")
def main(
    emulate: int | None,
    tokens: int,
    width: int,
    steps: int,
    trade_heads: bool,
    small: bool,
    device: str,
) -> None:
    if trade_heads:
        hybrids.suits_states = lambda ring: False
    with launch(device) as world:
        if (emulate is None) == (world.size == 1):
            raise click.UsageError("Either run this under torchrun, or pass --emulate N.")
        name = torch.cuda.get_device_name() if world.device.type == "cuda" else "CPU"
        model = make_model(width, small, world.device).to(world.device)
        has_kernels = "fla.ops.gated_delta_rule" in sys.modules  # Its import may fail silently.
        world.say(f"On {name}, with{'out' * (not has_kernels)} flash-linear-attention.")
        hf.enable(model)
        if emulate:
            met = time_linear_layers(model.bfloat16(), emulate, tokens, world)
        else:
            met = compare_losses(model, tokens, steps, world)
    sys.exit(0 if met else 1)


def make_model(width: int, small: bool, device: torch.device) -> Any:
    """Three linear layers and one of attention. The vocabulary is small, to keep logits small."""
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 4096}
    config = transformers.AutoConfig.for_model("qwen3_5_text", num_hidden_layers=4, **sizes)
    torch.manual_seed(0)
    with torch.device("cpu") if small else device:  # A CPU takes many seconds to draw all weights.
        model = (miniature if small else transformers.AutoModelForCausalLM.from_config)(config)
    # As drawn, every head forgets within a few tokens, which would hide a fault between shards.
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.detach().copy_(torch.linspace(-9, 0, len(weight)))
    return model


class ByteLoopback(Loopback):
    """A `Loopback` for messages of any shape and dtype, some of them empty."""

    def exchange(self, sends: Messages, receives: Messages, blocks: int) -> Wait:
        sends, receives = (
            [(peer, x.view(-1).view(torch.uint8)) for peer, x in side if x.numel()]
            for side in (sends, receives)
        )
        return super().exchange(sends, receives, blocks)


def time_linear_layers(model: Any, size: int, tokens: int, world: World) -> bool:
    """The forward and backward passes of the mixers alone, with their projections."""
    mixers = [layer.linear_attn for layer in model.model.layers if hasattr(layer, "linear_attn")]
    like = {"device": world.device, "dtype": model.dtype}
    x = torch.randn(1, tokens, model.config.hidden_size, **like).requires_grad_()

    def step(ring: Ring | None) -> None:
        for mixer in mixers:
            within(None if ring is None else ShardRun(ring, {}), mixer, x).backward(x.detach())
        model.zero_grad()

    # The noise that stands for the peers' messages includes decays, which must be negative.
    loopback = ByteLoopback(-torch.rand(2 * x.numel(), **like))
    with torch.autograd.set_multithreading_enabled(False), checking_peers(size) as check:
        ring = Ring(size * tokens, Emulated(size // 2, size, loopback, check), layout="zigzag")
        seconds = {}
        for name, where in (("alone", None), ("ring", ring)):
            step(where)  # This compiles the kernels.
            timer = Timer("step(where)", globals={"step": step, "where": where})
            seconds[name] = timer.blocked_autorange(min_run_time=2).median
    loopback.close()
    ratio = seconds["ring"] / seconds["alone"]
    world.say(
        f"{len(mixers)} linear layers on {tokens} tokens: {1e3 * seconds['alone']:.1f} ms alone, "
        f"{1e3 * seconds['ring']:.1f} ms as one emulated rank of {size}. The ratio is {ratio:.2f}; "
        f"the target is at most {MOST_TIME}."
    )
    return ratio <= MOST_TIME


def compare_losses(model: Any, tokens: int, steps: int, world: World) -> bool:
    """Each rank first trains on the whole sequence by itself. `model` comes in fp32."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(2, 64, (1, tokens * world.size), generator=generator).to(world.device)
    batch = {"input_ids": ids, "labels": ids}
    start = [weight.detach().clone() for weight in model.parameters()]
    hf.save_memory(model.bfloat16(), offload=False, keep_attention=False)

    # The ring takes one rank's learning rate, so a constant factor in its gradients would show.
    loss = _passes(model, batch, sharded=False)
    rate = FIRST_FALL * loss / sum(w.grad.float().square().sum() for w in model.parameters())
    dist.broadcast(rate, 0)
    exact = {name: weight.grad for name, weight in model.named_parameters()}
    _passes(model, batch, sharded=True)
    errors = {
        name: _error(weight.grad, exact.pop(name)) for name, weight in model.named_parameters()
    }
    worst = max(errors, key=errors.__getitem__)
    world.say(
        f"The worst gradient is off by {errors[worst]:.1e}, in {worst}; the target is at most "
        f"{MOST_ERROR}."
    )

    alone, shared = (_train(model, start, batch, float(rate), steps, x) for x in (False, True))
    drift = float((shared / alone - 1).abs().max())
    for title, losses in (("One rank", alone), (f"{world.size} ranks", shared)):
        world.say(f"{title:<10}{' '.join(f'{loss:.4f}' for loss in losses)}")
    world.say(f"They differ by at most {drift:.1e}; the target is at most {MOST_DRIFT}.")
    has_learned = bool(alone[-1] < (1 - MOST_DRIFT) * alone[0])
    return has_learned and drift <= MOST_DRIFT and all(x <= MOST_ERROR for x in errors.values())


def _error(found: Tensor, exact: Tensor) -> float:
    return float((found.float() - exact).norm() / exact.float().norm())


def _train(
    model: Any,
    start: list[Tensor],
    batch: dict[str, Tensor],
    rate: float,
    steps: int,
    sharded: bool,
) -> Tensor:
    """Plain SGD on weights in fp32, since most of a step would be lost to rounding in bf16."""
    masters, losses = [weight.clone() for weight in start], []
    for _ in range(steps):
        for weight, master in zip(model.parameters(), masters, strict=True):
            weight.detach().copy_(master)
        losses.append(_passes(model, batch, sharded))
        for weight, master in zip(model.parameters(), masters, strict=True):
            master.sub_(weight.grad, alpha=rate)
    return torch.stack(losses).cpu()


def _passes(model: Any, batch: dict[str, Tensor], sharded: bool) -> Tensor:
    """The whole batch's loss. Its gradients are left on the weights."""
    model.zero_grad()
    loss = model(**(hf.shard_batch(batch) if sharded else batch | {"use_cache": False})).loss
    loss.backward()
    loss = loss.detach()
    if sharded:
        for x in (loss, *(weight.grad for weight in model.parameters())):
            dist.all_reduce(x.div_(dist.get_world_size()))
    return loss


if __name__ == "__main__":
    main()
