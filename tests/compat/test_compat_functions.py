"""The functions of `ring_attention.compat`, alone and on shards made by hand."""

import sys
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ring_attention
from oracle import dense, draw, error
from ring_attention import compat
from ring_attention.compat import (
    default_attention,
    distributed,
    ring_flash_attn,
    ring_flash_attn_cuda,
    tree_attn_decode,
)
from ring_attention.compat import ring as passing
from ring_attention.compat.zig_zag_attention import zig_zag_attn, zig_zag_pad_seq, zig_zag_shard
from ring_kernels.choice import choose


def _oracle(q, k, v, **options):
    """Dense attention in which query head `h` reads K/V head `h % kv_heads`."""
    paired = torch.arange(q.shape[2]) % k.shape[2]
    return dense(q, k[:, :, paired], v[:, :, paired], **options)[0]


def _with_gradients(function, tensors, upstream=1.0, **options):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves, **options)
    return out.detach(), *torch.autograd.grad((out * upstream).sum(), leaves)


def _holes(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(2)) < 0.6


def test_the_main_names_are_also_at_the_top_and_warn_of_the_head_order():
    functions = "default_attention", "ring_flash_attn", "ring_flash_attn_cuda", "tree_attn_decode"
    for name in (*functions, "RingAttention", "RingTransformer"):
        assert getattr(ring_attention, name) is getattr(compat, name)
        assert "h % kv_heads" in getattr(compat, name).__doc__


@pytest.mark.parametrize(
    ("function", "device", "atol"),
    [
        (ring_flash_attn, "cpu", 1e-6),
        pytest.param(ring_flash_attn_cuda, "cuda", 1e-2, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(
    "options",
    [{"causal": True}, {"mask": _holes(2, 62)}, {"softclamp_qk_sim": True}],
    ids=["causal", "mask", "softclamp"],
)
def test_flash_agrees_with_dense_entry_by_entry(function, device, atol, options):
    options = {name: x.to(device) if name == "mask" else x for name, x in options.items()}
    for seed in (0, 1, 29, 205):  # The last two show if delta rounds unlike dP.
        tensors = draw(2, 62, 2, 16, seed=seed, device=device)
        found = _with_gradients(function, tensors, bucket_size=4, **options)
        for x, y in zip(found, _with_gradients(default_attention, tensors, **options), strict=True):
            assert torch.allclose(x, y, atol=atol)


@pytest.mark.parametrize("function", [default_attention, ring_flash_attn, ring_flash_attn_cuda])
@pytest.mark.parametrize(("n", "m"), [(11, 11), (5, 11), (11, 5)])
def test_causal_combines_with_a_mask_any_lengths_and_an_integer_clamp(function, n, m):
    tensors, mask = draw(2, n, 6, m=m, kv_heads=2, dtype=torch.float64), _holes(2, m)
    mask[1] = False  # These rows give zeros.
    options = {} if function is default_attention else {"bucket_size": 4}
    options.update(mask=mask, causal=True, softclamp_qk_sim=True, softclamp_value=2)
    true = _with_gradients(_oracle, tensors, causal=True, key_mask=mask, softcap=2)
    assert max(map(error, _with_gradients(function, tensors, **options), true)) < 1e-12


@pytest.mark.parametrize(
    ("dtype", "allowed"), [(torch.float64, 1e-12), (torch.float16, 5e-4), (torch.bfloat16, 4e-3)]
)
def test_the_dtype_is_honoured(dtype, allowed):
    tensors = draw(n=20, dtype=dtype)
    true = _with_gradients(_oracle, [x.double() for x in tensors])
    found = _with_gradients(ring_flash_attn, tensors)
    assert {x.dtype for x in found} == {dtype}
    assert max(map(error, found, true)) < allowed


def test_striping_means_nothing_without_a_ring():
    tensors = draw(n=8, dtype=torch.float64)
    out = ring_flash_attn(*tensors, causal=True, bucket_size=2, striped_ring_attn=True)
    assert error(out, _oracle(*tensors, causal=True)) < 1e-12


def test_what_cannot_be_done_is_refused():
    with pytest.raises(AssertionError, match="causal=True"):
        ring_flash_attn(*draw(), max_lookback_seq_len=4)
    with pytest.raises(ValueError, match="bucket_size that divides"):
        ring_flash_attn(*draw(n=7), None, True, 2, True, True)


def test_missing_triton_raises_instead_of_exiting():
    choose.cache_clear()
    with (
        mock.patch.dict(sys.modules, {"ring_kernels.triton": None}),
        pytest.raises(RuntimeError, match="failed to import"),
    ):
        tree_attn_decode(*draw(n=4), use_triton=True)


def _hand_made_shards():
    """Exact gradients, the window and untouched inputs, in one ring of four and two of two."""
    tokens = 6
    for size, order, lookback in product((4, 2), ("contiguous", "buckets", "cuda"), (None, 4)):
        ring, rank = divmod(dist.get_rank(), size)
        held = {
            "contiguous": [rank * tokens + i for i in range(tokens)],
            "buckets": [i * size * 3 + rank * 3 + b for b in range(3) for i in range(2)],
            "cuda": [i * size + rank for i in range(tokens)],
        }[order]
        tensors = draw(n=size * tokens, kv_heads=2, seed=ring, dtype=torch.float64)
        upstream, mask = tensors[0].flip(1), _holes(2, size * tokens)
        true = _with_gradients(
            _oracle, tensors, upstream, causal=True, key_mask=mask, window=(lookback, None)
        )
        function = compat.ring_flash_attn_cuda_ if order == "cuda" else compat.ring_flash_attn_
        own_mask, shards = mask[:, held], [x[:, held] for x in tensors]
        bucket_size = 2 if order == "buckets" else 4  # The second does not divide the shard.
        rest = own_mask, True, bucket_size, True, order != "contiguous", lookback, size, False, 50.0
        found = _with_gradients(lambda *x: function(*x, *rest), shards, upstream[:, held])  # noqa: B023
        assert max(map(error, found, (x[:, held] for x in true))) < 1e-12, (size, order, lookback)
        for own, whole in zip([own_mask, *shards], [mask, *tensors], strict=True):
            assert torch.equal(own, whole[:, held])


def test_hand_made_shards_in_each_token_order(ranks):
    ranks.run(4, _hand_made_shards)


def _tree():
    rank, size = distributed.get_rank(), distributed.get_world_size()
    q, k, v = draw(n=1, m=5, kv_heads=2, dv=7, dtype=torch.float64)
    true = _oracle(q, k, v).transpose(1, 2)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    assert error(tree_attn_decode(q, k, v), true) < 1e-12
    own = (k, v) if rank == size - 1 else (None, None) if rank else (k[:, :, :0], v[:, :, :0])
    assert error(tree_attn_decode(q, *own, shard_kv_seq=False), true) < 1e-12


def _zig_zag():
    rank, size = distributed.get_rank(), distributed.get_world_size()
    tensors = draw(n=13, kv_heads=2, dtype=torch.float64)

    def attend(*tensors):
        padded, unpads = zip(*(zig_zag_pad_seq(x.transpose(1, 2)) for x in tensors), strict=True)
        shards, inverses = zip(*map(zig_zag_shard, padded), strict=True)
        _, positions, keys = shards[0]
        chunks = torch.arange(padded[0].shape[2]).chunk(2 * size)
        assert torch.equal(positions, torch.cat([chunks[rank], chunks[-1 - rank]]))
        out = zig_zag_attn(
            *(x.local_sequence for x in shards), attn_mask=positions[:, None] >= keys
        )
        return unpads[0](inverses[0](out)).transpose(1, 2)

    out, *grads = _with_gradients(attend, tensors, tensors[0])
    means = [torch.stack(distributed.all_gather_same_dim(grad)).mean(0) for grad in grads]
    true = _with_gradients(_oracle, tensors, tensors[0], causal=True)
    assert max(map(error, [out, *means], true)) < 1e-12


def _gathering():
    rank, size = distributed.get_rank(), distributed.get_world_size()
    x = torch.full((2, rank + 1), float(rank), requires_grad=True)
    joined, sizes = distributed.AllGather(dim=1)(x)
    assert joined.tolist() == [[r for r in range(size) for _ in range(r + 1)]] * 2
    assert sizes.tolist() == distributed.gather_sizes(x, dim=1).tolist() == [*range(1, size + 1)]
    assert distributed.has_only_one_value(sizes) == (size == 1)
    (joined * (rank + 1)).sum().backward()
    assert (x.grad == sum(range(size + 1))).all()
    assert not distributed.all_gather_variable_dim(x, 1)[0].requires_grad
    if size > 1:
        with pytest.raises(ValueError, match="agree in every other dimension"):
            distributed.all_gather(x, 0)


def _passing():
    rank, world = distributed.get_rank(), distributed.get_world_size()
    for size in {world, min(world, 2)}:
        x, first = torch.tensor([rank]), rank - rank % size
        hops = list(passing.all_ring_pass(x, None, ring_size=size))
        assert [info.ring_rank for info, _ in hops] == [(rank - i) % size for i in range(size)]
        assert all(int(held[0]) == first + info.ring_rank for info, (held, _) in hops)
        assert [info.iter_info[1] for info, _ in hops] == [False] * (size - 1) + [True]
        received, sent = passing.ring_pass(3, x, ring_size=size)
        assert (int(received), int(sent)) == (first + (rank - 1) % size, rank)


@pytest.mark.parametrize("body", [_tree, _zig_zag, _gathering, _passing])
def test_with_and_without_a_process_group(ranks, body):
    body()
    ranks.run(4, body)


def _place():
    return passing.get_rank(), passing.get_world_size(), passing.is_distributed()


def test_rank_and_size_follow_the_process_group(ranks):
    assert _place() == (0, 1, False)
    for size in (2, 4):
        assert ranks.run(size, _place) == [(rank, size, True) for rank in range(size)]
