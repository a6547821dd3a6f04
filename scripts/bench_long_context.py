"""The memory and time of long training steps, with random bf16 weights in Qwen3's shapes.

\b
loss    Qwen3-0.6B at 32k tokens, checkpointed: hf.loss beside whole logits.
saving  The same with hf.loss, and one more of hf.save_memory's steps in each row.
probe   Predicts "step" from three layers at a quarter and at half of its length.
step    Qwen3-0.6B at 512k tokens on one GPU. It takes minutes, and pins 85 GiB of host memory.
ring    Qwen3-8B at 1M tokens: three layers on one emulated rank of 8, extrapolated to 36.

It exits with 1 if a target is missed.
"""

import gc
import math
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import click
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from ring_attention import hf
from ring_attention.launch import DEVICES, launch
from ring_attention.runtime.offload import PIECE_BYTES
from support.emulation import Emulated, Loopback, Moment

GIB, GB = 2**30, 10**9
MOST_LOSS_BYTES, MOST_STEP_BYTES = 8 * GIB, 78 * GIB
MOST_RING_BYTES, MOST_RING_SECONDS = 56 * GB, 280
# These limits are relative to whole logits.
LOSS_LIMIT, GRADIENT_LIMIT = 1e-3, 0.1

RANKS = 8
FEW_LAYERS = 3  # The one in the middle has a neighbour's copies on both sides, as in a deep model.
WARM_UP_TOKENS = 4096


class Shape(NamedTuple):
    """A Qwen3's configuration."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    tie_word_embeddings: bool
    num_key_value_heads: int = 8
    head_dim: int = 128
    vocab_size: int = 151936


QWEN3_06B = Shape(1024, 3072, 28, 16, tie_word_embeddings=True)
QWEN3_8B = Shape(4096, 12288, 36, 32, tie_word_embeddings=False)
TINY = Shape(32, 64, 4, 4, False, num_key_value_heads=2, head_dim=8, vocab_size=64)


class Step(NamedTuple):
    """What one step measured. On a CPU, its peaks are 0."""

    seconds: float
    allocated: int
    reserved: int
    loss: float
    gradient: Tensor  # Of the first layer's key projection.

    @property
    def is_sound(self) -> bool:
        return math.isfinite(self.loss) and 0 < self.gradient.norm() < math.inf

    def gap_to(self, other: "Step") -> float:
        return float((self.gradient - other.gradient).norm() / other.gradient.norm())

    def __str__(self) -> str:
        return (
            f"{self.seconds:.3f} s, {self.allocated / GIB:.2f} GiB allocated, "
            f"{self.reserved / GIB:.2f} reserved, loss {self.loss:.4f}, "
            f"gradient's norm {self.gradient.norm():.3e}"
        )


class Bench(NamedTuple):
    """What all parts share."""

    device: torch.device
    small: bool
    keep_attention: bool
    mlp_tiles: int

    def shape(self, shape: Shape) -> Shape:
        return TINY if self.small else shape

    def model(self, shape: Shape, layers: int | None = None, offload: bool = True) -> Any:
        sizes = shape._replace(num_hidden_layers=layers or shape.num_hidden_layers)._asdict()
        config = AutoConfig.for_model("qwen3", max_position_embeddings=2**20, **sizes)
        torch.manual_seed(0)
        with self.device:
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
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

    def step(
        self,
        model: Any,
        shard: dict[str, Any],
        take_loss: Callable[..., Tensor] = hf.loss,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> Step:
        cuda = self.device.type == "cuda"
        model.zero_grad()
        if cuda:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        loss = take_loss(model, shard)
        loss.backward()
        if optimizer is not None:
            optimizer.step()
        value = loss.item()  # This waits for the device.
        seconds = time.perf_counter() - began
        return Step(
            seconds,
            torch.cuda.max_memory_allocated() if cuda else 0,
            torch.cuda.max_memory_reserved() if cuda else 0,
            value,
            model.model.layers[0].self_attn.k_proj.weight.grad.float().cpu(),
        )

    def pinned_bytes(self, shape: Shape, tokens: int) -> int:
        """What one layer offloads."""
        attention = shape.num_attention_heads * (2 * shape.head_dim + 4)
        return tokens * (2 * shape.hidden_size + self.keep_attention * attention)


def whole_logits(model: Any, shard: dict[str, Any]) -> Tensor:
    return model(**shard).loss


def compare_losses(bench: Bench) -> bool:
    model = bench.model(bench.shape(QWEN3_06B), offload=False)
    shard, found = bench.shard(model, 2**15), []
    click.echo(f"Qwen3-0.6B, {shard['ring'].seq_len:,} tokens, checkpointed, forward and backward")
    for name, take_loss in (("hf.loss", hf.loss), ("whole logits", whole_logits)):
        steps = [bench.step(model, shard, take_loss) for _ in range(3)]
        found.append(min(steps[1:], key=lambda step: step.seconds))
        click.echo(f"  {name:<13} {found[-1]}")
    ours, whole = found
    gap = ours.gap_to(whole)
    click.echo(
        f"  => {ours.allocated / GIB:.2f} GiB (at most {MOST_LOSS_BYTES // GIB}), "
        f"{ours.seconds / whole.seconds:.3f} of the time (at most 1), gradient within {gap:.1e}"
    )
    agrees = gap < GRADIENT_LIMIT and abs(ours.loss / whole.loss - 1) < LOSS_LIMIT
    return agrees and ours.allocated <= MOST_LOSS_BYTES and ours.seconds <= whole.seconds


def compare_savings(bench: Bench) -> bool:
    model = bench.model(bench.shape(QWEN3_06B), offload=False)
    shard, found = bench.shard(model, 2**15), []
    click.echo(f"Qwen3-0.6B, {shard['ring'].seq_len:,} tokens, hf.loss, forward and backward")
    for name, offload, tiles in (
        ("checkpointed", False, 1),
        ("offloaded", True, 1),
        ("and tiled", True, bench.mlp_tiles),
    ):
        hf.save_memory(model, offload=offload, keep_attention=bench.keep_attention, mlp_tiles=tiles)
        bench.step(model, shard)  # The first step pins the host's memory.
        found.append(bench.step(model, shard))
        click.echo(f"  {name:<13} {found[-1]}")
    gap = max(step.gap_to(found[0]) for step in found[1:])
    click.echo(f"  => gradients within {gap:.1e}")
    return gap < GRADIENT_LIMIT and found[1].allocated <= found[0].allocated


def train(bench: Bench, model: Any, lengths: Sequence[int]) -> list[Step]:
    """A step with AdamW at each length, after a short one has made the optimiser's state."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    bench.step(model, bench.shard(model, WARM_UP_TOKENS), optimizer=optimizer)
    steps = []
    for tokens in lengths:
        torch.cuda.empty_cache()
        shard = bench.shard(model, tokens)
        steps.append(bench.step(model, shard, optimizer=optimizer))
        click.echo(
            f"  {len(model.model.layers)} layers, {shard['ring'].seq_len:,} tokens: {steps[-1]}"
        )
    return steps


def predict_step(bench: Bench) -> bool:
    """With offloading, more layers add only their weights, gradients and two moments, in bf16."""
    click.echo("Qwen3-0.6B, offloaded, with AdamW: a probe")
    shape = bench.shape(QWEN3_06B)
    model = bench.model(shape, FEW_LAYERS)
    quarter, half = train(bench, model, [2**17, 2**18])
    others = 8 * (shape.num_hidden_layers - FEW_LAYERS) * count(model.model.layers[0])
    allocated = half.allocated + 2 * (half.allocated - quarter.allocated) + others
    reserved = half.reserved + 2 * (half.reserved - quarter.reserved) + others
    pinned = shape.num_hidden_layers * bench.pinned_bytes(shape, 2**19)
    click.echo(
        f"  => predicted for the step: {allocated / GIB:.1f} GiB allocated, {reserved / GIB:.1f} "
        f"reserved (at most {MOST_STEP_BYTES // GIB}), and {pinned / GIB:.0f} pinned on the host"
    )
    return quarter.is_sound and half.is_sound and reserved <= MOST_STEP_BYTES


def longest_step(bench: Bench) -> bool:
    click.echo("Qwen3-0.6B, offloaded, with AdamW: one step, which also pins its host memory")
    (step,) = train(bench, bench.model(bench.shape(QWEN3_06B)), [2**19])
    click.echo(f"  => {step.reserved / GIB:.1f} GiB reserved (at most {MOST_STEP_BYTES // GIB})")
    return step.is_sound and step.reserved <= MOST_STEP_BYTES


def emulate_ring(bench: Bench) -> bool:
    """FSDP2 does not run: its memory is added. Its transfers and the optimiser are not timed."""
    click.echo(f"Qwen3-8B, offloaded, as one EMULATED rank of {RANKS}, forward and backward")
    shape, tokens = bench.shape(QWEN3_8B), 2**20
    model = bench.model(shape, FEW_LAYERS)
    # The largest message is a shard's dK and dV in fp32.
    numbers = 4 * tokens // RANKS * shape.num_key_value_heads * shape.head_dim
    noise = torch.randn(numbers, dtype=torch.bfloat16, device=bench.device)
    with closing(Loopback(noise)) as loopback:
        rank = Emulated(RANKS // 2, RANKS, loopback)
        bench.step(model, bench.shard(model, RANKS * WARM_UP_TOKENS, rank))
        pin(bench, FEW_LAYERS * bench.pinned_bytes(shape, tokens // RANKS))
        shard, starts = bench.shard(model, tokens, rank), []
        for layer in model.model.layers:
            first = layer.input_layernorm
            first.register_forward_pre_hook(lambda *_: starts.append(Moment(bench.device)))
        step = bench.step(model, shard)
    click.echo(f"  {FEW_LAYERS} layers, {shard['ring'].seq_len:,} tokens: {step}")

    # Each layer starts once in the forward pass, and once more when it is recomputed.
    _, middle, last, _, middle_again, first_again = starts
    forward, backward = last.since(middle), first_again.since(middle_again)
    others = shape.num_hidden_layers - FEW_LAYERS
    seconds = step.seconds + others * (forward + backward)
    # The whole weights and gradients that were measured stand for those that FSDP2 gathers. It also
    # has a share of the fp32 weights, gradients and two moments, and for one layer each a buffer to
    # gather in bf16 and one to reduce in fp32.
    layer_size = count(model.model.layers[0])
    fsdp = 16 * (count(model) + others * layer_size) // RANKS + 6 * layer_size
    added = fsdp - 2 * noise.nbytes * noise.is_cuda  # A real rank has no loopback's two buffers.
    click.echo(
        f"  the middle layer: {forward:.3f} s forward, {backward:.3f} s backward\n"
        f"  => EXTRAPOLATED to {shape.num_hidden_layers} layers: {seconds:.1f} s (at most "
        f"{MOST_RING_SECONDS}); with {fsdp / GB:.1f} GB for FSDP2, "
        f"{(step.allocated + added) / GB:.1f} GB allocated (at most {MOST_RING_BYTES // GB}) and "
        f"{(step.reserved + added) / GB:.1f} reserved"
    )
    fits = step.allocated + added <= MOST_RING_BYTES
    return step.is_sound and fits and seconds <= MOST_RING_SECONDS


def pin(bench: Bench, nbytes: int) -> None:
    """Leave pinned memory in PyTorch's cache, where any step but the first finds it."""
    if bench.device.type == "cuda":
        pieces = range(math.ceil(nbytes / PIECE_BYTES))
        held = [torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=True) for _ in pieces]
        del held


def count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


PARTS = {
    "loss": compare_losses,
    "saving": compare_savings,
    "probe": predict_step,
    "step": longest_step,
    "ring": emulate_ring,
}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--only",
    type=click.Choice(list(PARTS)),
    multiple=True,
    default=[part for part in PARTS if part != "step"],
)
@click.option("--keep-attention/--no-keep-attention", default=True, help="Of hf.save_memory.")
@click.option("--mlp-tiles", type=click.IntRange(1), default=8, help="Of hf.save_memory.")
@click.option("--small", is_flag=True, help="Use tiny sizes, to try the script on a CPU.")
@click.option("--device", type=click.Choice(DEVICES), default="auto", help="Where to compute.")
def main(
    only: Sequence[str], keep_attention: bool, mlp_tiles: int, small: bool, device: str
) -> None:
    missed = []
    with launch(device) as world:
        if world.size > 1 or (world.device.type != "cuda" and not small):
            raise click.UsageError("Run this as one process on a GPU, or pass --small.")
        name = torch.cuda.get_device_name() if world.device.type == "cuda" else "CPU"
        click.echo(f"On {name}, with {keep_attention=} and {mlp_tiles=}{', tiny' * small}.")
        for part in only:
            gc.collect()
            torch.cuda.empty_cache()
            began = time.perf_counter()
            try:
                met = PARTS[part](Bench(world.device, small, keep_attention, mlp_tiles))
            except Exception:
                traceback.print_exc()
                met = False
            click.echo(f"  ({'met' if met else 'MISSED'}, {time.perf_counter() - began:.1f} s)")
            missed += [] if met else [part]
    if missed:
        sys.exit(f"Missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
