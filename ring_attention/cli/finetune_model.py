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
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GradientCheckpointingLayer,
)
from transformers.utils import find_adapter_config_file

from ring_attention import hf
from ring_attention.checkpoint import base_model
from ring_attention.checkpoint.export import Original
from ring_attention.checkpoint.stored_weights import StoredWeights, load_stored
from ring_attention.hf.compiling import compilable_layers, compile_layers, compiler_problem
from ring_attention.launch import World

Result = TypeVar("Result")

_REPORT_SECONDS = 5.0


class Loaded(NamedTuple):
    model: Any  # With ring attention, activation checkpointing and, on several ranks, FSDP2.
    base: dict[str, Any]  # What tells a checkpoint that it is the same model.
    original: Original | None  # What rank 0 exports the weights in.
    is_compiled: bool


def read_config(name: str) -> Any:
    if find_adapter_config_file(name):
        raise ValueError(
            f"'{name}' holds adapters. Merge them first, with peft's merge_and_unload. To "
            "resume their run, repeat its command with more --steps."
        )
    return AutoConfig.from_pretrained(name)


def read_tokenizer(name: str, model: Any) -> Any:
    """Where its files are missing, transformers may make one of special tokens alone."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    is_blank = tokenizer.vocab_size <= len(tokenizer.all_special_ids) + 1  # One may be the blank.
    if is_blank and len(tokenizer) < vocabulary(model) / 2:
        raise ValueError(
            f"'{name}' lacks its tokenizer's vocabulary, so no text could be read. Save the "
            "tokenizer there with save_pretrained."
        )
    return tokenizer


def vocabulary(model: Any) -> int:
    """How many tokens the model can embed."""
    return len(model.get_input_embeddings().weight)


def untunable_reason(config: Any) -> str | None:
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    return (
        f"finetune cannot tune a {config.model_type}, which AutoModelForCausalLM does not load. If "
        "it holds a language model that this loads, save that alone and pass it. Otherwise, train "
        "it with hf.enable and hf.shard_batch."
    )


def build(name: str, config: Any) -> Any:
    """The model in fp32, with its weights on the meta device and its buffers on the host."""
    if reason := untunable_reason(config):
        raise ValueError(reason)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32)
    for part in model.modules():
        for key, buffer in list(part.named_buffers(recurse=False, remove_duplicate=False)):
            is_stored = key in part.state_dict()
            part.register_buffer(key, torch.empty_like(buffer, device="cpu"), is_stored)
    model.initialize_weights()  # This is how `from_pretrained` fills the buffers too.
    model.name_or_path = name  # peft writes this into its export.
    return model.train()


def compiled_layers(
    model: Any, device: torch.device, mlp_tiles: int, wanted: bool | None = None
) -> list[nn.Module]:
    """The layers to compile. The compiler may reorder an MLP's tiles, and so undo their saving."""
    if wanted is None:
        wanted = device.type == "cuda" and mlp_tiles == 1
    return compilable_layers(model) if wanted else []


def load(world: World, model: Any, args: SimpleNamespace, config: Any = None) -> Loaded:
    """Give `model`, which is from `build`, its weights and all else that a run needs.

    With a `config`, rank 0 also gets the `Original` to export, which then has that configuration.
    """
    compiled = compiled_layers(model, world.device, args.mlp_tiles, args.compile)
    if compiled and not args.compile and not _all_can_compile(world):
        compiled = []
    with world.together():
        hf.enable(model, require_ring=True)
        hf.save_memory(model, offload=args.save_memory, mlp_tiles=args.mlp_tiles)
        if compiled:
            compile_layers(compiled)
        configuration = base_model.configuration(args.name)
    world.agree(**configuration)

    stored = _on_rank_0(world, lambda: _load_matching(args.name, model))
    tensors = stored.tensors if stored else {}
    digest = world.gather(_on_rank_0(world, lambda: base_model.digest(tensors)))[0]
    original = config and _on_rank_0(world, lambda: Original(args.name, model, config))
    _put_placeholders(model, ties=world.gather(stored and stored.ties)[0])
    empty = {x: key for key, x in model.state_dict(keep_vars=True).items()}
    if args.lora_rank:
        model = with_lora(model, args.lora_rank, args.seed)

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
    return Loaded(model, {"weights": digest, "config": configuration}, original, bool(compiled))


def whole_weights(model: Any, only_trained: bool) -> Iterator[tuple[str, Tensor]]:
    """Each weight in turn, whole and on the device. Every rank must go through all of them."""
    options = StateDictOptions(ignore_frozen_params=only_trained)
    for key, x in get_model_state_dict(model, options=options).items():
        assert isinstance(x, Tensor)
        yield key, x.full_tensor() if isinstance(x, DTensor) else x


def _all_can_compile(world: World) -> bool:
    """Many images of containers have no C compiler. All ranks must pad their rows alike."""
    if problem := next(filter(None, world.gather(compiler_problem(world.device))), None):
        world.say(f"The layers are not compiled, which is slower. The compiler fails: {problem}")
    return not problem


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


def _put_placeholders(model: nn.Module, ties: dict[str, str]) -> None:
    """Make each weight one zero, expanded. On the meta device, peft's adapters would be empty."""
    weights = {
        key: nn.Parameter(torch.zeros((), dtype=x.dtype).expand(x.shape), x.requires_grad)
        for key, x in model.named_parameters(remove_duplicate=False)
    }
    for key in weights:
        owner, _, name = key.rpartition(".")
        model.get_submodule(owner).register_parameter(name, weights[ties.get(key, key)])


def with_lora(model: Any, rank: int, seed: int = 0) -> Any:
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise ValueError("--lora-rank needs peft. Run: pip install peft") from None
    # No loss reaches an indexer, and peft takes DeepSeek V4's grouped layers for plain ones.
    excluded = [
        name
        for name, part in model.named_modules()
        if ".indexer." in name or type(part).__name__.endswith("GroupedLinear")
    ]
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        exclude_modules=excluded or None,
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]):  # All ranks must draw the same adapters.
        torch.default_generator.manual_seed(seed)
        return get_peft_model(model, config)
