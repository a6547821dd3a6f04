"""Comparing the gradients of whole models."""

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from oracle import error


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {n: x.full_tensor() if isinstance(x, DTensor) else x for n, x in found.items()}


def weights(model):
    """Copies on the CPU, under the names that they have without a checkpoint's wrapper."""
    found = {n.replace("_checkpoint_wrapped_module.", ""): x for n, x in model.named_parameters()}
    return {name: _whole_copy(x) for name, x in found.items()}


def _whole_copy(weight):
    if hasattr(weight, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters(weight):
            return weight.detach().cpu().clone()
    return (weight.full_tensor() if isinstance(weight, DTensor) else weight).detach().cpu().clone()


def mean_over_ranks(results):
    for x in results.values():
        dist.all_reduce(x.div_(dist.get_world_size()))
    return results


def assert_same(found, expected, limit=1e-5):
    assert found.keys() == expected.keys()
    assert any(x.any() for x in expected.values())
    errors = {name: error(found[name], ref) for name, ref in expected.items()}
    wrong = {name: value for name, value in errors.items() if not value <= limit}
    assert not wrong, wrong
