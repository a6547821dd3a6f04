"""`hf.save_memory` changes what is kept, and no result."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

pytest.importorskip("transformers")

from gradients import assert_same, gradients
from ring_attention import hf
from ring_attention.runtime import offload
from tiny_models import make_model, padded, plain, step


def _model(family, lora):
    model = make_model(family)
    if lora:
        import peft

        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    return model.train()


def _one_step(family, kind, lora, options, device="cpu"):
    batch = {name: x.to(device) for name, x in padded().items()}
    expected = step(_model(family, lora).to(device), batch)
    wrapped = model = _model(family, lora).to(device)
    hf.enable(model)
    hf.save_memory(model, **options)
    if kind == "ddp":
        wrapped = DistributedDataParallel(model)
    else:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        units = ("DecoderLayer", "MLP") if kind == "fsdp by MLP" else ("DecoderLayer",)
        for part in reversed(list(model.modules())):
            if part is model or type(part).__name__.endswith(units):
                fully_shard(part, mesh=mesh)
    for _ in range(2):  # DDP finds a gradient that it missed only in the next step.
        model.zero_grad()
        loss = wrapped(**hf.shard_batch(batch)).loss
        assert (offload._thread.latest and offload._thread.latest()) or "offload" in options
        loss.backward()
    dist.all_reduce(loss := loss.detach() / dist.get_world_size())
    assert_same({"loss": loss, **gradients(model)}, expected, 1e-5 if device == "cpu" else 1e-2)


@pytest.mark.parametrize(
    ("family", "kind", "lora", "options"),
    [
        ("qwen3", "ddp", False, {"mlp_tiles": 3}),
        ("qwen3", "fsdp", False, {"mlp_tiles": 3}),
        ("llama", "ddp", True, {"mlp_tiles": 12}),  # One rank has fewer tokens than that.
        ("llama", "fsdp", True, {"mlp_tiles": 2, "keep_attention": False}),
        ("gemma2", "fsdp by MLP", False, {"mlp_tiles": 2}),
        ("llama", "fsdp", False, {"mlp_tiles": 2, "offload": False}),
        ("gpt_oss", "fsdp", False, {}),
    ],
)
def test_two_ranks_give_the_gradients_of_one_process(ranks, family, kind, lora, options):
    if lora:
        pytest.importorskip("peft")
    ranks.run(2, _one_step, family, kind, lora, options)


@pytest.mark.gpu
def test_two_nccl_ranks_give_the_gradients_of_one_process(nccl_ranks):
    nccl_ranks.run(2, _one_step, "llama", "fsdp", False, {"mlp_tiles": 3}, "cuda")


def test_a_norm_keeps_nothing_in_fp32():
    def kept(**options):
        model, saved = make_model().bfloat16(), []
        hf.save_memory(model, **options)
        hidden = torch.randn(1, 23, model.config.hidden_size).bfloat16().requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
            model.model.layers[0].post_attention_layernorm(hidden)
        return {x.dtype for x in saved if x.numel()}  # PyTorch 2.11 also saves an empty one.

    assert torch.float32 in kept()
    assert kept(mlp_tiles=4) == {torch.bfloat16}


def test_an_mlp_sees_one_tile_at_a_time_until_that_is_undone():
    def lengths(model):
        seen = set()
        projection = model.model.layers[0].mlp.up_proj
        with projection.register_forward_pre_hook(lambda _, args: seen.add(args[0].shape[1])):
            step(model, plain(23))
        return seen

    model = make_model().train()
    hf.save_memory(model, mlp_tiles=4)
    assert lengths(model) == lengths(copy.deepcopy(model)) == {5, 6}
    hf.save_memory(model)
    assert lengths(model) == {23}


def test_what_cannot_be_done_is_refused():
    with pytest.raises(ValueError, match="no dense MLP"):
        hf.save_memory(make_model("gpt_oss"), mlp_tiles=2)
    with pytest.raises(ValueError, match="mlp_tiles is 0"):
        hf.save_memory(make_model(), mlp_tiles=0)
    with pytest.raises(TypeError, match="offloaded"):
        hf.save_memory(torch.nn.Linear(2, 2))
