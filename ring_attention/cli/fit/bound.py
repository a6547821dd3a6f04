"""A lower bound on a run's memory, by which `finetune` refuses at once what cannot fit.

It counts only what must exist together, in the narrowest dtype that a run may use.
"""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn

from ring_attention.cli.fit.job import GIB, Job
from ring_attention.hf.structure import layers_of
from ring_attention.launch import World

_NARROW, _WIDE = 2, 4  # The bytes of bf16 and of fp32.


class Least(NamedTuple):
    """Bytes, of each rank."""

    device: int
    offloaded: int  # What waits on the host at the end of a forward pass.


def refuse_what_cannot_fit(world: World, model: Any, job: Job) -> None:
    """Raise a `ValueError` on every rank if some rank's GPU or host is surely too small.

    `model` is the transformers model without adapters or FSDP. It may be on the meta device.
    """
    least, neighbours = least_memory(model, job), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    host = psutil.virtual_memory().total
    with world.together():
        if world.device.type == "cuda":
            gpu = torch.cuda.get_device_properties(world.device).total_memory
            _require(least.device, gpu, "of each GPU's memory", _remedies(job), job)
            remedy = "Use more machines, lower --seq-len, or leave out --save-memory"
            _require(neighbours * least.offloaded, host, "of pinned host memory", remedy, job)
        else:
            # Offloading frees nothing here, and memory that is not pinned may be swapped out.
            needed = neighbours * least_memory(model, job._replace(save_memory=False)).device
            remedy = "Lower --seq-len" + ("" if job.lora_rank else ", or pass --lora-rank")
            _require(needed, host + psutil.swap_memory().total, "of host memory", remedy, job)


def least_memory(model: Any, job: Job) -> Least:
    """The larger of two moments: the end of a forward pass, and the optimiser's step."""
    layers = layers_of(model)
    kept = sum(map(_numbers_kept, layers)) + len(layers) * _width(model)
    kept *= _NARROW * job.tokens
    # A model without values may not have tied its weights yet.
    distinct = {x for key, x in model.named_parameters() if key not in model.all_tied_weights_keys}
    trained = () if job.lora_rank else distinct & _surely_trained(model)
    weights = sum(x.numel() for x in distinct) * (_NARROW if job.lora_rank else _WIDE)
    gradients = sum(x.numel() for x in trained) * _WIDE
    state = (weights + 2 * gradients) // job.ranks  # AdamW has two moments.
    if job.save_memory:
        return Least(state + gradients // job.ranks, kept)
    return Least(state + max(gradients // job.ranks, kept), 0)


def _width(model: Any) -> int:
    """Of a layer's input, which its checkpoint keeps."""
    return getattr(model.config.get_text_config(), "hidden_size", 0)


def _numbers_kept(layer: nn.Module) -> int:
    """Of attention's output, for each token. A mixer has a convolution, and keeps none."""
    return sum(
        getattr(getattr(part, "o_proj", None), "in_features", 0)
        for part in layer.children()
        if _is_attention(part) and not any(isinstance(x, nn.Conv1d) for x in part.modules())
    )


def _is_attention(part: nn.Module) -> bool:
    return "Attention" in type(part).__name__


def _surely_trained(model: Any) -> set[nn.Parameter]:
    """The weights that every step gives a gradient.

    Encoders of images get none. Nor may an expert that is a module of its own, or attention that
    shares another layer's keys.
    """

    def within(part: nn.Module) -> Iterator[nn.Parameter]:
        if not (_is_attention(part) or isinstance(part, nn.ModuleList | nn.ModuleDict)):
            yield from part.parameters(recurse=False)
            for child in part.children():
                yield from within(child)

    parts = model.get_input_embeddings(), model.get_output_embeddings(), *layers_of(model)
    return {x for part in parts if part is not None for x in within(part) if x.requires_grad}


def _remedies(job: Job) -> str:
    unused = {"--save-memory": not job.save_memory, "--lora-rank": not job.lora_rank}
    remedies = [f"pass {option}" for option, is_unused in unused.items() if is_unused]
    if job.ring_size < job.ranks:
        remedies.append("raise --ring-size")
    if job.rows > 1:
        remedies.append("lower --batch-size")
    return ", ".join(["Use more GPUs", *remedies, "or lower --seq-len"])


def _require(needed: int, there: int, what: str, remedy: str, job: Job) -> None:
    if needed > there:
        raise ValueError(
            f"This run needs at least {needed / GIB:,.1f} GiB {what}, and there are "
            f"{there / GIB:,.1f}. {remedy}. To find options that fit, run: ring-attention plan "
            f"--model NAME --seq-len {job.seq_len} --ranks {job.ranks}"
        )
