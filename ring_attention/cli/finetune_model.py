"""The model of a fine-tuning run: from its files onto the ranks a layer at a time, and back.

Only rank 0 opens the files. Every rank builds the model with no weights. Each layer's are then sent
to all devices in fp32 and sharded at once, so that no rank ever holds them all in fp32.
"""

import copy
from collections.abc import Callable, Iterator
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM, GradientCheckpointingLayer
from transformers.utils import find_adapter_config_file

from ring_attention import hf
from ring_attention.checkpoint import base_model
from ring_attention.checkpoint.export import Original
from ring_attention.checkpoint.stored_weights import StoredWeights, load_stored
from ring_attention.launch import World

Result = TypeVar("Result")

_REPORT_SECONDS = 5.0


class Loaded(NamedTuple):
    model: Any  # With ring attention, activation checkpointing and, on several ranks, FSDP2.
    base: dict[str, Any]  # What tells a checkpoint that it is the same model.
    original: Original | None  # What rank 0 exports the weights in.


def read_config(name: str) -> Any:
    if find_adapter_config_file(name):
        raise ValueError(
            f"'{name}' holds adapters. Merge them first, with peft's merge_and_unload. To "
            "resume their run, repeat its command with more --steps."
        )
    return AutoConfig.from_pretrained(name)


def build(name: str, config: Any) -> Any:
    """The model in fp32 with its buffers. Each weight is one zero, which stands for all of it."""
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32)
    for key, weight in list(model.named_parameters(remove_duplicate=False)):
        # On the meta device, peft would leave its adapters without values too.
        zero = torch.zeros((), dtype=weight.dtype).expand(weight.shape)
        _put(model, key, nn.Parameter(zero, weight.requires_grad))
    model.name_or_path = name  # peft writes this into its export.
    return model.train()


def load(world: World, model: Any, args: SimpleNamespace) -> Loaded:
    """Give `model`, which is from `build`, its weights and all else that a run needs."""
    with world.together():
        hf.enable(model, require_ring=True)
        hf.save_memory(model, offload=args.save_memory, mlp_tiles=args.mlp_tiles)
        configuration = base_model.configuration(args.name)
    world.agree(**configuration)

    stored = _on_rank_0(world, lambda: _load_matching(args.name, model))
    tensors = stored.tensors if stored else {}
    digest = world.gather(_on_rank_0(world, lambda: base_model.digest(tensors)))[0]
    original = None if args.lora_rank else _on_rank_0(world, lambda: Original(args.name, model))
    for key, first in world.gather(stored and stored.ties)[0].items():
        _put(model, key, model.get_parameter(first))
    empty = {x: key for key, x in model.state_dict(keep_vars=True).items()}
    if args.lora_rank:
        model = _with_lora(model, args.lora_rank)

    # FSDP shards over all ranks, within rings and across them.
    everyone = world.flat_mesh()
    layers = [part for part in model.modules() if isinstance(part, GradientCheckpointingLayer)]
    for part in (*layers, model):
        for x in (*part.parameters(), *part.buffers()):
            if x in empty:
                x.data = _from_rank_0(world, tensors.pop(empty.pop(x), None), like=x)
        if everyone is not None:
            fully_shard(part, mesh=everyone)
    model = model.to(world.device) if everyone is None else model
    return Loaded(model, {"weights": digest, "config": configuration}, original)


def whole_weights(model: Any, only_trained: bool) -> Iterator[tuple[str, Tensor]]:
    """Each weight in turn, whole and on the device. Every rank must go through all of them."""
    options = StateDictOptions(ignore_frozen_params=only_trained)
    for key, x in get_model_state_dict(model, options=options).items():
        assert isinstance(x, Tensor)
        yield key, x.full_tensor() if isinstance(x, DTensor) else x


def _load_matching(name: str, model: Any) -> StoredWeights:
    stored = load_stored(name)
    found, wanted = (
        {(key, x.shape, x.is_floating_point() and x.itemsize > 1) for key, x in tensors.items()}
        for tensors in (stored.tensors, model.state_dict())
    )
    if differing := found ^ wanted:
        raise ValueError(
            f"'{name}' holds {min(differing)[0]} otherwise than its configuration says, as a "
            "quantized model does. Pass the model as it was before it was quantized."
        )
    return stored


def _on_rank_0(world: World, work: Callable[[], Result]) -> Result | None:
    """Rank 0 keeps reporting while it works, since a download may outlast the group's timeout."""
    with ThreadPool(1) as pool:
        job = pool.apply_async(work if world.rank == 0 else lambda: None)
        while not world.gather(job.ready())[0]:
            job.wait(_REPORT_SECONDS)
        with world.together():
            try:
                return job.get()
            except OSError as error:
                raise ValueError(str(error)) from error


def _from_rank_0(world: World, stored: Tensor | None, like: Tensor) -> Tensor:
    x = torch.empty(like.shape, dtype=like.dtype, device=world.device)
    if stored is not None:
        x.copy_(stored.to(world.device))  # Converting on the host would take memory there.
    if world.size > 1:
        dist.broadcast(x, src=0)
    return x


def _put(model: nn.Module, key: str, weight: nn.Parameter) -> None:
    owner, _, name = key.rpartition(".")
    model.get_submodule(owner).register_parameter(name, weight)


def _with_lora(model: Any, rank: int) -> Any:
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise ValueError("--lora-rank needs peft. Run: pip install peft") from None
    config = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    with torch.random.fork_rng(devices=[]):  # All ranks must draw the same adapters.
        torch.default_generator.manual_seed(0)
        return get_peft_model(model, config)
