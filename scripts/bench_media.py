"""Long video on a ring: Qwen3-VL-8B's whole encoder and four of its layers, random and in bf16.

\b
encoder  The forward and backward passes over one rank's frames, against an eighth of one
         device's. That takes the frames in eight equal parts, since all at once would not fit.
step     The time and the peak memory of a training step.

The rank is one of eight, and is emulated: it sends its messages to itself, so their time on real
links is not included. The pixels start on the host, and the layers of both parts are checkpointed.
"""

import statistics
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, cast
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.modeling_outputs import BaseModelOutputWithPast

from ring_attention import Ring, hf
from ring_attention.hf.batch import FOR_LOSS
from support.emulation import ByteLoopback, Emulated
from support.model_steps import QWEN3_8B, TINY, time_step
from support.runner import Run, benchmark, count, switch

MOST_TIME = 1.15  # Of a rank's encoding, over an eighth of one device's.
MOST_GB = 60
RANKS, LAYERS = 8, 4
VIDEO, TEXT = 1, 2  # The ids of a placeholder, and of any other token.
STAMP = 8  # The tokens of text before each frame, as many as a time stamp and its marks take.

_ENCODER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
_TINY_ENCODER = {"depth": 3, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


class Bench(NamedTuple):
    """What both cases share."""

    model: Any
    batch: dict[str, Tensor]
    rank: Any  # An `Emulated` one, in place of a process group.
    rounds: int

    def shard(self) -> dict[str, Any]:
        return hf.shard_batch(self.batch, self.rank, loss_group=self.rank)


def make_model(device: torch.device, small: bool) -> Any:
    shape = (TINY if small else QWEN3_8B)._replace(num_hidden_layers=LAYERS)
    sections = [2, 1, 1] if small else [24, 20, 20]
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections}
    vision = (_TINY_ENCODER if small else _ENCODER) | {
        "out_hidden_size": shape.hidden_size,
        "deepstack_visual_indexes": [0, 1] if small else [8, 16, 24],
    }
    text = shape._asdict() | {"rope_parameters": rope, "max_position_embeddings": 2**20}
    config = AutoConfig.for_model(
        "qwen3_vl", text_config=text, vision_config=vision, video_token_id=VIDEO
    )
    with device:
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).train()
    hf.enable(model, require_ring=True)
    hf.save_memory(model, offload=False)
    return model


def make_batch(model: Any, frames: int, side: int) -> dict[str, Tensor]:
    """One video, as the processor gives it. A frame has `side` by `side` tokens."""
    vision = model.config.vision_config
    patches = side * vision.spatial_merge_size
    ids = torch.tensor([[TEXT] * STAMP + [VIDEO] * side**2], device=model.device).repeat(1, frames)
    width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    return {
        "input_ids": ids,
        "mm_token_type_ids": 2 * (ids == VIDEO).long(),
        "labels": ids.masked_fill(ids == VIDEO, -100),
        "pixel_values_videos": torch.randn(patches**2, width).repeat(frames, 1),
        "video_grid_thw": torch.tensor([[frames, patches, patches]]),
    }


@contextmanager
def with_true_tokens(batch: dict[str, Tensor]) -> Iterator[None]:
    """An emulated rank's peers send noise, in which it would find no video. So it gets the rows."""
    stock = Ring.unshard
    rows = batch["input_ids"], batch["mm_token_type_ids"], torch.ones_like(batch["input_ids"])

    def unshard(ring: Ring, x: Tensor, dim: int = 1) -> Tensor:
        noise, own = stock(ring, x, dim), ring.positions.to(x.device)
        return next((row for row in rows if torch.equal(row[:, own], x)), noise)

    with mock.patch.object(Ring, "unshard", unshard):
        yield


def _with_backward(loss: Tensor) -> Tensor:
    loss.backward()
    return loss


def time_encoder(run: Run, bench: Bench) -> None:
    """A rank's time includes its positions, and sending the features and their gradients."""
    backbone, pixels = bench.model.model, bench.batch["pixel_values_videos"]
    shard = {name: x for name, x in bench.shard().items() if name not in FOR_LOSS}
    eighth = (bench.batch["video_grid_thw"] // torch.tensor([RANKS, 1, 1])).to(run.device)

    def no_layers(inputs_embeds: Tensor, deepstack_visual_embeds: list[Tensor], **_: Any) -> Any:
        sums = [x.sum() for x in (inputs_embeds, *deepstack_visual_embeds)]
        return BaseModelOutputWithPast(cast(torch.FloatTensor, torch.stack(sums)))

    def on_a_rank() -> Tensor:
        with mock.patch.object(backbone.language_model, "forward", no_layers):
            return backbone(**shard).last_hidden_state.sum()

    def an_eighth() -> Tensor:
        found = backbone.visual(pixels.chunk(RANKS)[0].to(run.device).to(backbone.dtype), eighth)
        return torch.stack([found.pooler_output, *found.deepstack_features]).sum()

    def timed(forward: Callable[[], Tensor]) -> float:
        return time_step(bench.model, lambda: _with_backward(forward())).seconds

    # The first round compiles the kernels.
    _, *rounds = ((timed(on_a_rank), timed(an_eighth)) for _ in range(1 + bench.rounds))
    rank, stock = map(statistics.median, zip(*rounds, strict=True))
    run.row(rank_seconds=rank, eighth_seconds=stock)
    ratio = rank / stock
    if run.on_gpu:  # With tiny sizes, the host's own work outweighs the encoder's.
        run.require("time over an eighth", ratio, at_most=MOST_TIME)


def take_step(run: Run, bench: Bench) -> None:
    shard = bench.shard()

    def passes() -> Tensor:
        return _with_backward(hf.loss(bench.model, shard))

    time_step(bench.model, passes)  # This compiles the kernels.
    step = time_step(bench.model, passes)
    run.row(tokens=shard["ring"].seq_len, seconds=step.seconds, reserved_GB=step.reserved / 1e9)
    run.require("GB allocated", step.allocated / 1e9, at_most=MOST_GB)
    if not bench.model.model.visual.patch_embed.proj.weight.grad.nan_to_num().any():
        run.fail("the encoder has no gradient")


CASES = {"encoder": time_encoder, "step": take_step}


@benchmark(__doc__, CASES, autograd_thread=True)
@count("--frames", default=128, help="Frames of each rank. One has 256 tokens, and two pictures.")
@count("--rounds", default=2, help="Timed runs of the encoder.")
@switch("--small", help="Use tiny sizes, to try the script on a CPU.")
def main(run: Run, frames: int, rounds: int, small: bool) -> None:
    run.refuse_cpu_unless(small)
    model = make_model(run.device, small)
    batch = make_batch(model, RANKS * frames, 2 if small else 16)
    # No message is larger than a shard's hidden states in fp32.
    numbers = 2 * batch["input_ids"].numel() // RANKS * model.config.text_config.hidden_size
    noise = torch.randn(numbers, dtype=torch.bfloat16, device=run.device)
    with closing(ByteLoopback(noise)) as loopback, with_true_tokens(batch):
        bench = Bench(model, batch, Emulated(RANKS // 2, RANKS, loopback), rounds)
        run.each(lambda name: CASES[name](run, bench))


if __name__ == "__main__":
    main()
