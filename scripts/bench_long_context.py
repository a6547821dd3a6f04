"""The memory and time of long training steps, with random bf16 weights in Qwen3's shapes.

\b
loss    Qwen3-0.6B at 32k tokens, checkpointed: hf.loss beside whole logits.
saving  The same with hf.loss, and one more of hf.save_memory's steps in each row.
step    Qwen3-0.6B at 512k tokens on one GPU. It takes minutes, and pins 85 GiB of host memory.
ring    Qwen3-8B at 1M tokens: three layers on one emulated rank of 8, extrapolated to 36.
"""

import math
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import click
import torch
from torch import Tensor, nn

from ring_attention import hf
from ring_attention.runtime.offload import PIECE_BYTES
from support.emulation import ByteLoopback, Emulated, Moment
from support.model_steps import (
    GIB,
    GRADIENT_LIMIT,
    QWEN3_06B,
    QWEN3_8B,
    TINY,
    Shape,
    Step,
    distance,
    time_step,
)
from support.runner import Run, benchmark, count, switch

MOST_LOSS_GIB, MOST_STEP_GIB = 8, 78
MOST_RING_GB, MOST_RING_SECONDS = 56, 280

RANKS = 8
FEW_LAYERS = 3  # The one in the middle has a neighbour's copies on both sides, as in a deep model.
WARM_UP_TOKENS = 4096


class Bench(NamedTuple):
    """What all cases share."""

    device: torch.device
    small: bool
    keep_attention: bool
    mlp_tiles: int

    def shape(self, shape: Shape) -> Shape:
        return TINY if self.small else shape

    def model(self, shape: Shape, layers: int | None = None, offload: bool = True) -> Any:
        shape = shape._replace(num_hidden_layers=layers or shape.num_hidden_layers)
        model = shape.model(self.device)
        hf.enable(model, require_ring=True)
        if offload:
            hf.save_memory(model, keep_attention=self.keep_attention, mlp_tiles=self.mlp_tiles)
        else:
            hf.save_memory(model, offload=False, keep_attention=False)  # Plain checkpoints.
        return model

    def shard(self, model: Any, tokens: int, group: Any = None) -> dict[str, Any]:
        shape = 1, tokens // 2048 if self.small else tokens
        ids = torch.randint(model.config.vocab_size, shape, device=self.device)
        return hf.shard_batch({"input_ids": ids}, group, loss_group=group)

    def pinned_bytes(self, shape: Shape, tokens: int) -> int:
        """What one layer offloads."""
        attention = shape.num_attention_heads * (2 * shape.head_dim + 4)
        return tokens * (2 * shape.hidden_size + self.keep_attention * attention)


def take_step(
    model: Any,
    shard: dict[str, Any],
    take_loss: Callable[..., Tensor] = hf.loss,
    optimizer: torch.optim.Optimizer | None = None,
) -> Step:
    def passes() -> Tensor:
        loss = take_loss(model, shard)
        loss.backward()
        if optimizer is not None:
            optimizer.step()
        return loss

    return time_step(model, passes)


def report(run: Run, label: str, shard: dict[str, Any], step: Step) -> Step:
    run.row(label, tokens=shard["ring"].seq_len, **step.figures())
    if not (step.output.isfinite() and 0 < step.gradient.norm() < math.inf):
        run.fail("a loss or a gradient is not finite, or the gradient is zero")
    return step


def whole_logits(model: Any, shard: dict[str, Any]) -> Tensor:
    return model(**shard).loss


def compare_losses(run: Run, bench: Bench) -> None:
    model = bench.model(bench.shape(QWEN3_06B), offload=False)
    shard, found = bench.shard(model, 2**15), []
    for name, take_loss in (("hf.loss", hf.loss), ("whole logits", whole_logits)):
        steps = [take_step(model, shard, take_loss) for _ in range(3)]
        found.append(report(run, name, shard, min(steps[1:], key=lambda step: step.seconds)))
    ours, whole = found
    ours.require_to_match(run, whole)
    run.require("GiB allocated", ours.allocated / GIB, at_most=MOST_LOSS_GIB)
    run.require("share of the time", ours.seconds / whole.seconds, at_most=1)


def compare_savings(run: Run, bench: Bench) -> None:
    model = bench.model(bench.shape(QWEN3_06B), offload=False)
    shard, found = bench.shard(model, 2**15), []
    for name, offload, tiles in (
        ("checkpointed", False, 1),
        ("offloaded", True, 1),
        ("and tiled", True, bench.mlp_tiles),
    ):
        hf.save_memory(model, offload=offload, keep_attention=bench.keep_attention, mlp_tiles=tiles)
        take_step(model, shard)  # The first step pins the host's memory.
        found.append(report(run, name, shard, take_step(model, shard)))
    plain, offloaded, tiled = found
    gap = max(distance(step.gradient, plain.gradient) for step in (offloaded, tiled))
    run.require("gradient's error", gap, at_most=GRADIENT_LIMIT)
    run.require("GiB when offloaded", offloaded.allocated / GIB, at_most=plain.allocated / GIB)


def longest_step(run: Run, bench: Bench) -> None:
    """A step with AdamW, whose time includes pinning the host's memory."""
    model = bench.model(bench.shape(QWEN3_06B))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    take_step(model, bench.shard(model, WARM_UP_TOKENS), optimizer=optimizer)  # Makes its state.
    torch.cuda.empty_cache()
    shard = bench.shard(model, 2**19)
    step = report(run, "AdamW", shard, take_step(model, shard, optimizer=optimizer))
    run.require("GiB reserved", step.reserved / GIB, at_most=MOST_STEP_GIB)


def emulate_ring(run: Run, bench: Bench) -> None:
    """FSDP2 does not run: its memory is added. Its transfers and the optimiser are not timed."""
    shape, tokens = bench.shape(QWEN3_8B), 2**20
    model = bench.model(shape, FEW_LAYERS)
    # The largest message is a shard's dK and dV in fp32.
    numbers = 4 * tokens // RANKS * shape.num_key_value_heads * shape.head_dim
    noise = torch.randn(numbers, dtype=torch.bfloat16, device=bench.device)
    with closing(ByteLoopback(noise)) as loopback:
        rank = Emulated(RANKS // 2, RANKS, loopback)
        take_step(model, bench.shard(model, RANKS * WARM_UP_TOKENS, rank))
        pin(bench, FEW_LAYERS * bench.pinned_bytes(shape, tokens // RANKS))
        shard, starts = bench.shard(model, tokens, rank), []
        for layer in model.model.layers:
            first = layer.input_layernorm
            first.register_forward_pre_hook(lambda *_: starts.append(Moment(bench.device)))
        step = report(run, f"{FEW_LAYERS} layers, emulated", shard, take_step(model, shard))

    # Each layer starts once in the forward pass, and once more when it is recomputed.
    _, middle, last, _, middle_again, first_again = starts
    forward, backward = last.since(middle), first_again.since(middle_again)
    run.row("the middle layer", forward_seconds=forward, backward_seconds=backward)
    others = shape.num_hidden_layers - FEW_LAYERS
    # The whole weights and gradients that were measured stand for those that FSDP2 gathers. It also
    # has a share of the fp32 weights, gradients and two moments, and for one layer each a buffer to
    # gather in bf16 and one to reduce in fp32.
    layer_size = weights(model.model.layers[0])
    fsdp = 16 * (weights(model) + others * layer_size) // RANKS + 6 * layer_size
    added = fsdp - 2 * noise.nbytes * noise.is_cuda  # A real rank has no loopback's two buffers.
    label = f"extrapolated to {shape.num_hidden_layers} layers"
    run.row(label, FSDP2_GB=fsdp / 1e9, reserved_GB=(step.reserved + added) / 1e9)
    run.require("seconds", step.seconds + others * (forward + backward), at_most=MOST_RING_SECONDS)
    run.require("GB allocated", (step.allocated + added) / 1e9, at_most=MOST_RING_GB)


def pin(bench: Bench, nbytes: int) -> None:
    """Leave pinned memory in PyTorch's cache, where any step but the first finds it."""
    if bench.device.type == "cuda":
        pieces = range(math.ceil(nbytes / PIECE_BYTES))
        held = [torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=True) for _ in pieces]
        del held


def weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


CASES = {
    "loss": compare_losses,
    "saving": compare_savings,
    "step": longest_step,
    "ring": emulate_ring,
}


@benchmark(__doc__, CASES, default=[name for name in CASES if name != "step"], autograd_thread=True)
@click.option("--keep-attention/--no-keep-attention", default=True, help="Of hf.save_memory.")
@count("--mlp-tiles", default=8, help="Of hf.save_memory.")
@switch("--small", help="Use tiny sizes, to try the script on a CPU.")
def main(run: Run, keep_attention: bool, mlp_tiles: int, small: bool) -> None:
    run.refuse_cpu_unless(small)
    run.say(f"With {keep_attention=}, {mlp_tiles=} and {small=}.")
    run.each(lambda name: CASES[name](run, Bench(run.device, small, keep_attention, mlp_tiles)))


if __name__ == "__main__":
    main()
