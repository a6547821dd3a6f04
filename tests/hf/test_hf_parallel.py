"""Enabled transformers models under DDP and FSDP2."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

pytest.importorskip("transformers")

from gradients import assert_same, gradients
from ring_attention import hf
from ring_attention.checkpointing import keep_attention
from tiny_models import make_model, packed, padded, step


def _sharded(model, mesh, **options):
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh, **options)
    return model


def _accumulate_on_a_mesh(kind):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "ring"))
    batches = [padded(seed=seed) for seed in range(4)]  # With unequal numbers of labels.
    expected = step(make_model(), {key: torch.cat([b[key] for b in batches]) for key in batches[0]})

    model = make_model()
    wrapped = DistributedDataParallel(model) if kind == "ddp" else _sharded(model, mesh)
    hf.enable(wrapped)
    total = torch.zeros(())
    own = batches[mesh["data"].get_local_rank() :: 2]
    for shard in hf.shard_batches(own, mesh["ring"], loss_group=mesh):
        loss = wrapped(**shard).loss
        loss.backward()
        total += loss.detach() / 4
    dist.all_reduce(total)
    assert_same({"loss": total, **gradients(model)}, expected)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_accumulated_gradients_need_no_correction(ranks, kind):
    ranks.run(4, _accumulate_on_a_mesh, kind)


def _train(device):
    """The losses and gradient norms of four steps in bf16. Plain SGD hides no constant factor."""
    model = make_model(head_dim=128, initializer_range=0.05).to(device)
    hf.enable(model, require_ring=True)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": keep_attention})
    precision = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    _sharded(model, init_device_mesh(device, (dist.get_world_size(),)), mp_policy=precision)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batch = packed([(296, 3, 112), (411,)])
    history = []
    for _ in range(4):
        loss = model(**hf.shard_batch({key: x.to(device) for key, x in batch.items()})).loss
        loss.backward()
        squares = sum(p.grad.to_local().square().sum() for p in model.parameters())
        history.append(torch.stack([loss.detach() / dist.get_world_size(), squares]).cpu())
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(history)


def _follows_one_rank(ranks, device):
    one, two = (sum(ranks.run(size, _train, device)) for size in (1, 2))
    print("loss and squared gradient norm, on one rank and on two:", one, two, sep="\n")
    assert one[-1, 0] < 0.99 * one[0, 0]
    torch.testing.assert_close(two[:, 0], one[:, 0], rtol=1e-3, atol=0)
    torch.testing.assert_close(two[:, 1], one[:, 1], rtol=3e-2, atol=0)


def test_two_ranks_follow_one_in_mixed_precision(ranks):
    _follows_one_rank(ranks, "cpu")


@pytest.mark.gpu
def test_two_nccl_ranks_follow_one(nccl_ranks):
    _follows_one_rank(nccl_ranks, "cuda")
