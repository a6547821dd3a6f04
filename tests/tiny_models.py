"""Tiny random transformers models, and batches for them."""

import functools
import gc
import os
from contextlib import contextmanager
from unittest import mock

import tokenizers
import torch
import torch.distributed as dist
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.distributed import DistributedConfig

from gradients import gradients

HAS_TENSOR_PARALLELISM = hasattr(DistributedConfig, "efsdp_size")  # Beside FSDP, that is.
VOCABULARY = 50
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,  # Sharp enough attention for a wrong mask or scale to show.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "qwen3": {**_MIXED, "use_sliding_window": True},
    "mistral": {"sliding_window": 5},
    "gemma2": {**_MIXED, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 5},
    "gemma3_text": {**_MIXED, "query_pre_attn_scalar": 5},
    "gpt_oss": {**_MIXED, "num_local_experts": 4, "num_experts_per_tok": 2},
}


def make_model(family="llama", auto="CausalLM", **changes):
    settings = {**_SIZES, **FAMILIES.get(family, {}), **changes}
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    maker = getattr(transformers, f"AutoModelFor{auto}" if auto else "AutoModel")
    return maker.from_config(config, attn_implementation="eager")


def make_tokenizer():
    """Its words are the numbers below the vocabulary's size."""
    vocabulary = {"<pad>": 0, "<end>": 1} | {str(i): i for i in range(2, VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")


def tokens(rows, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, (rows, length), generator=generator)


def plain(length=23, seed=0):
    ids = tokens(2, length, seed)
    return {"input_ids": ids, "labels": ids}


def padded(length=23, seed=0):
    """Left padding, right padding and none. What is predicted from padding has no label."""
    ids, index = tokens(3, length, seed), torch.arange(length)
    mask = torch.stack([index >= length // 3, index < length // 2 - seed, index >= 0])
    labels = ids.masked_fill(~(mask & mask.roll(1, 1)), -100)
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}


def packed(rows=((7, 1, 15), (12, 11)), seed=0):
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    ids = tokens(*positions.shape, seed)
    labels = ids.masked_fill(positions == 0, -100)
    return {"input_ids": ids, "position_ids": positions, "labels": labels}


def unpacked(batch):
    """Each document in a row of its own: what packing must equal."""
    if "position_ids" not in batch:
        return batch
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()[1:]
    return {
        name: pad_sequence(batch[name].flatten().tensor_split(starts), True, padding)
        for name, padding in (("input_ids", 0), ("labels", -100))
    }


def step(model, batch):
    """The loss and every gradient of one pass."""
    model.zero_grad()
    loss = model(
        **{"use_cache": False, **batch}
    ).loss  # With a cache, transformers ignores packing.
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


@functools.cache
def _freeze_imports():
    """accelerate collects garbage for each trainer, which need not search all imported modules."""
    gc.collect()
    gc.freeze()


def as_under_torchrun(function, *args):
    """Call `function` on a rank of the pool, in the environment that `Trainer` looks for."""
    import accelerate

    _freeze_imports()
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
    if dist.get_backend() == "nccl":  # Ranks may share a GPU.
        variables["LOCAL_RANK"] = str(torch.cuda.current_device())
    with mock.patch.dict(os.environ, variables, OMP_NUM_THREADS="1"):
        try:
            return function(*args)
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def as_lightning_finds_torchrun():
    """Otherwise, it would start ranks of its own."""
    return mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID="none")


@contextmanager
def tensor_parallelism_on_the_cpu():
    """transformers would take a GPU if PyTorch was built for one, and accelerate demands one."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    _clear_sharding_prop_cache()  # It may hold an equal mesh from the pool's earlier groups.
    with (
        mock.patch("torch._C._get_accelerator", return_value=torch.device("cpu")),
        mock.patch("accelerate.ParallelismConfig._validate_accelerator"),
    ):
        yield


def load_spread(folder, dtype=None, **sizes):
    """A model that transformers spreads over the ranks."""
    with tensor_parallelism_on_the_cpu():
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, distributed_config=DistributedConfig(**sizes), dtype=dtype
        )


def fsdp_on_the_cpu():
    """accelerate turns FSDP on for accelerators alone, so this does that for it."""
    import accelerate

    stock = accelerate.state.AcceleratorState.__init__

    def start(state, *args, fsdp_plugin=None, **options):
        stock(state, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None and state.device.type == "cpu":
            state.fsdp_plugin = fsdp_plugin
            for shared in (state, accelerate.PartialState()):
                shared.distributed_type = accelerate.DistributedType.FSDP

    return mock.patch.object(accelerate.state.AcceleratorState, "__init__", start)
