"""A hybrid of Qwen3.5's shape on a ring: the cost of its linear layers, and its accuracy.

\b
    python scripts/bench_hybrid.py --emulate 8           # one rank of eight against one device
    torchrun --nproc-per-node 2 scripts/bench_hybrid.py  # real ranks against one

Install flash-linear-attention first, or the scans are transformers' slow ones. Its first run
spends minutes on tuning. An emulated rank sends its messages to itself, so their time on real links
is not included.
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
from ring_attention.hf.context import ShardRun, within
from ring_attention.hf.features import hybrids
from ring_attention.hf.verify.tiny_models import tiny_model
from support.emulation import ByteLoopback, Emulated, checking_peers
from support.model_steps import distance
from support.runner import Run, benchmark, count, switch

MOST_TIME = 1.5  # Of an emulated rank, over one device's on as many tokens.
MOST_DRIFT = 1e-2  # Of a ring's loss from one rank's, relative, in bf16.
MOST_ERROR = 5e-2  # Of any weight's first gradient on a ring from one rank's, likewise.
FIRST_FALL = 0.05  # Of the loss in the first step. It sets a rate that is stable at any width.


@benchmark(__doc__, ["qwen3.5"], distributed=True, autograd_thread=True)
@count("--emulate", default=None, least=2, help="The ranks of which one is emulated.")
@count("--tokens", default=16384, least=8, help="Tokens of each rank.")
@count("--width", default=4096, least=8, help="The model's hidden size.")
@count("--steps", default=6, least=2, help="Training steps to compare.")
@switch("--trade-heads", help="Scan by heads, in place of passing states.")
@switch("--small", help="Use a tiny model, to try the script on a CPU.")
def main(
    run: Run,
    emulate: int | None,
    tokens: int,
    width: int,
    steps: int,
    trade_heads: bool,
    small: bool,
) -> None:
    if (emulate is None) == (run.world.size == 1):
        raise click.UsageError("Either run this under torchrun, or pass --emulate N.")
    if trade_heads:
        hybrids.suits_states = lambda ring: False
    model = make_model(width, small, run.device).to(run.device)
    has_kernels = "fla.ops.gated_delta_rule" in sys.modules  # Its import may fail silently.
    run.say(f"With{'out' * (not has_kernels)} flash-linear-attention, {tokens} tokens a rank.")
    hf.enable(model)
    if emulate:
        run.each(lambda _: time_linear_layers(run, model.bfloat16(), emulate, tokens))
    else:
        run.each(lambda _: compare_losses(run, model, tokens, steps))


def make_model(width: int, small: bool, device: torch.device) -> Any:
    """Three linear layers and one of attention. The vocabulary is small, to keep logits small."""
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 4096}
    config = transformers.AutoConfig.for_model("qwen3_5_text", num_hidden_layers=4, **sizes)
    torch.manual_seed(0)
    with torch.device("cpu") if small else device:  # A CPU takes many seconds to draw all weights.
        model = (tiny_model if small else transformers.AutoModelForCausalLM.from_config)(config)
    # As drawn, every head forgets within a few tokens, which would hide a fault between shards.
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.detach().copy_(torch.linspace(-9, 0, len(weight)))
    return model


def time_linear_layers(run: Run, model: Any, size: int, tokens: int) -> None:
    """The forward and backward passes of the mixers alone, with their projections."""
    mixers = [layer.linear_attn for layer in model.model.layers if hasattr(layer, "linear_attn")]
    like = {"device": run.device, "dtype": model.dtype}
    x = torch.randn(1, tokens, model.config.hidden_size, **like).requires_grad_()

    def step(ring: Ring | None) -> None:
        for mixer in mixers:
            within(None if ring is None else ShardRun(ring), mixer, x).backward(x.detach())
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
    run.row(f"{len(mixers)} linear layers", **{f"{x}_ms": seconds[x] * 1e3 for x in seconds})
    run.require("ring over alone", seconds["ring"] / seconds["alone"], at_most=MOST_TIME)


def compare_losses(run: Run, model: Any, tokens: int, steps: int) -> None:
    """Each rank first trains on the whole sequence by itself. `model` comes in fp32."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(2, 64, (1, tokens * run.world.size), generator=generator).to(run.device)
    batch = {"input_ids": ids, "labels": ids}
    start = [weight.detach().clone() for weight in model.parameters()]
    hf.save_memory(model.bfloat16(), offload=False, keep_attention=False)

    # The ring takes one rank's learning rate, so a constant factor in its gradients would show.
    loss = _passes(model, batch, sharded=False)
    rate = FIRST_FALL * loss / sum(w.grad.float().square().sum() for w in model.parameters())
    dist.broadcast(rate, 0)
    exact = {name: weight.grad for name, weight in model.named_parameters()}
    _passes(model, batch, sharded=True)
    errors = {name: distance(w.grad, exact.pop(name)) for name, w in model.named_parameters()}
    worst = list(errors)[int(torch.tensor([*errors.values()]).argmax())]  # NaN is the largest.
    run.require(f"worst gradient's error, in {worst}", errors[worst], at_most=MOST_ERROR)

    alone, shared = (_train(model, start, batch, float(rate), steps, x) for x in (False, True))
    for step in range(steps):
        run.row(f"step {step}", loss_alone=float(alone[step]), loss_on_a_ring=float(shared[step]))
    run.require("loss's drift", float((shared / alone - 1).abs().max()), at_most=MOST_DRIFT)
    run.require("loss's fall", float(1 - alone[-1] / alone[0]), at_least=MOST_DRIFT)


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
