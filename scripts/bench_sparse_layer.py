"""One sparse layer of DeepSeek V3.2 and of Qwen4, at its default size, random and in bf16.

It gives the peak memory of the forward and the backward pass, and their times. The layer is whole,
with its dense MLP, and runs under `hf.save_memory(offload=False, mlp_tiles=8)`. So the backward
pass recomputes all but selection and attention. The forward pass's time excludes the selection's.

The rank is one of eight, and is emulated: it sends its messages to itself, so their time on real
links is not included, and the other ranks' keys are noise. The allocator may reserve 60 GB, and the
emulation's buffers do not count.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig, AutoModel

from ring_attention import hf
from ring_attention.hf.batch import FOR_LOSS
from ring_attention.hf.sparse.layer import ShardLayer
from ring_attention.hf.verify.tiny_models import shrunk
from support.emulation import ByteLoopback, Emulated, Moment
from support.runner import Run, benchmark, count, switch

MOST_GB = 60
RANKS, MLP_TILES = 8, 8
VOCABULARY = 32768  # The embedding is no part of the layer.
CASES = {"deepseek_v32": "deepseek_v32", "qwen4": "qwen4_text"}


def make_model(name: str, device: torch.device, small: bool) -> Any:
    layer = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"]}
    config = AutoConfig.for_model(CASES[name], vocab_size=VOCABULARY, **layer)
    if small:
        config = type(config).from_dict(shrunk(config))
    with device:
        model = AutoModel.from_config(config, dtype=torch.bfloat16).train()
    hf.enable(model, require_ring=True)
    hf.save_memory(model, offload=False, mlp_tiles=MLP_TILES)
    return model


@contextmanager
def selections(device: torch.device) -> Iterator[list[Moment]]:
    """When each selection starts and ends."""
    moments, stock = [], ShardLayer.select

    def select(*arguments: Any) -> Any:
        moments.append(Moment(device))
        selected = stock(*arguments)
        moments.append(Moment(device))
        return selected

    with mock.patch.object(ShardLayer, "select", select):
        yield moments


def take_step(model: Any, tokens: int, rank: Any) -> dict[str, float]:
    """The seconds of each part of one step."""
    device = model.device
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=device)
    shard = hf.shard_batch({"input_ids": ids}, rank, loss_group=rank)
    inputs = {name: x for name, x in shard.items() if name not in FOR_LOSS}
    model.zero_grad()
    start = Moment(device)
    with selections(device) as moments:
        hidden = model(**inputs).last_hidden_state
    middle = Moment(device)
    hidden.backward(torch.randn_like(hidden))
    end = Moment(device)
    torch.get_device_module(device).synchronize()
    selection = moments[1].since(moments[0])
    return {
        "selection_seconds": selection,
        "forward_seconds": middle.since(start) - selection,
        "backward_seconds": end.since(middle),
    }


@contextmanager
def limited_memory(nbytes: float) -> Iterator[None]:
    """With more room, the allocator would keep blocks that a smaller GPU makes it give back."""
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(nbytes / torch.cuda.mem_get_info()[1], 1.0))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def measure(run: Run, model: Any, tokens: int) -> None:
    # One exchange brings at most all tokens' keys and values, which are 1,024 wide in Qwen4.
    noise = torch.randn(1024 * tokens, dtype=torch.bfloat16, device=run.device)
    emulation = 2 * noise.nbytes  # With the buffer that takes what this rank sends.
    limit = limited_memory(MOST_GB * 1e9 + emulation) if run.on_gpu else nullcontext()
    with closing(ByteLoopback(noise)) as loopback, limit:
        rank = Emulated(RANKS // 2, RANKS, loopback)
        take_step(model, tokens, rank)  # This plans, and compiles the kernels.
        if run.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        run.row(tokens=tokens, **take_step(model, tokens, rank))
    if run.on_gpu:
        peak = torch.cuda.max_memory_allocated() - emulation
        run.require("GB allocated", peak / 1e9, at_most=MOST_GB)
    gradient = model.layers[0].self_attn.o_proj.weight.grad
    if not (gradient.isfinite().all() and gradient.any()):
        run.fail("attention's output is zero, or not finite")


@benchmark(__doc__, CASES, autograd_thread=True)
@count("--tokens", default=2**20, least=RANKS, help="Of the whole sequence.")
@switch("--small", help="Use tiny sizes, to try the script on a CPU.")
def main(run: Run, tokens: int, small: bool) -> None:
    run.refuse_cpu_unless(small)
    run.each(lambda name: measure(run, make_model(name, run.device, small), tokens))


if __name__ == "__main__":
    main()
