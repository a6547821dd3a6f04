"""The familiar one-device interfaces. The four uses run small on the CPU and in full on a GPU."""

import inspect
import math
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from einops import rearrange
from torch.nn.attention import SDPBackend, sdpa_kernel

from oracle import dense, draw, error
from ring_attention import FlashAttention, Ring, compat, scaled_dot_product_attention
from ring_attention.compat import flash_attn_func, flash_attn_varlen_func

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def _derive(function, tensors, upstream=None, dtype=None):
    """The output and gradients of `function`, by default under a seeded upstream gradient."""
    leaves = [x.detach().to(dtype).requires_grad_() for x in tensors]
    out = function(*leaves)
    if upstream is None:
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    return out.detach(), *torch.autograd.grad(out, leaves, upstream.to(out))


def _assert_same(function, true_function, tensors):
    found, expected = _derive(function, tensors), _derive(true_function, tensors)
    assert max(map(error, found, expected)) < 1e-12


@on_each_device
def test_adam_steps_on_the_inputs(device):
    shape = (2, 8, 128, 64) if device == "cuda" else (2, 2, 32, 16)
    tensors = [x.requires_grad_() for x in draw(*shape, device=device)]
    attn, optimizer = FlashAttention(shape[-1]), torch.optim.Adam(tensors, lr=0.01)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        out = attn(*tensors)
        out.sum().backward()
        true = _derive(F.scaled_dot_product_attention, tensors, torch.ones(shape), torch.float64)
        assert max(map(error, [out, *(x.grad for x in tensors)], true)) < 1e-5
        optimizer.step()
        losses.append(out.sum().item())
    assert losses[0] > losses[1] > losses[2]


@on_each_device
def test_views_of_a_fused_projection(device):
    n = 1024 if device == "cuda" else 50
    fused = torch.randn(2, n, 3 * 8 * 8, generator=torch.Generator().manual_seed(0)).to(device)

    def heads(x):
        return rearrange(x, "b n (three h d) -> three b h n d", three=3, d=8)

    found = _derive(lambda x: FlashAttention(causal=True)(*heads(x)), [fused])
    true = _derive(
        lambda x: F.scaled_dot_product_attention(*heads(x), is_causal=True), [fused.double()]
    )
    assert max(map(error, [found[0], *heads(found[1])], [true[0], *heads(true[1])])) < 1e-5


@on_each_device
@pytest.mark.parametrize("heads_first", [True, False])
def test_odd_sizes_and_inputs_not_centred_on_zero(device, heads_first):
    batch, heads, n, m = (3, 7, 1537, 1234) if device == "cuda" else (1, 3, 77, 61)
    generator = torch.Generator().manual_seed(0)
    *tensors, upstream = (
        torch.rand(batch, heads, tokens, 111, generator=generator).to(device, torch.bfloat16)
        for tokens in (n, m, m, n)
    )

    def ours(*tensors):
        if heads_first:
            return FlashAttention()(*tensors)
        tensors = [x.transpose(1, 2).contiguous() for x in tensors]
        return FlashAttention(heads_first=False)(*tensors).transpose(1, 2)

    true = _derive(F.scaled_dot_product_attention, tensors, upstream, torch.float64)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        fused = _derive(F.scaled_dot_product_attention, tensors, upstream)
    for x, peer, ref in zip(_derive(ours, tensors, upstream), fused, true, strict=True):
        # Two kernels' roundings differ, so "no worse than PyTorch" needs a little room.
        assert error(x, ref) <= min(1.1 * error(peer, ref), 0.9)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_given_scale_and_repeated_backward(device, dtype):
    shape = (8, 1024, 32, 64) if device == "cuda" else (2, 40, 4, 64)
    tensors = [x.requires_grad_() for x in draw(*shape, device=device, dtype=dtype)]
    upstream = draw(*shape, seed=1, device=device, dtype=dtype)[0]
    by_sample = [  # The whole batch's scores would fill much of a GPU.
        _derive(lambda *x: dense(*x, scale=0.2)[0], inputs, dout, torch.float64)
        for *inputs, dout in zip(*(x.split(1) for x in (*tensors, upstream)), strict=True)
    ]
    true = [torch.cat(parts) for parts in zip(*by_sample, strict=True)]
    out = FlashAttention(heads_first=False)(*tensors, 0.2)
    for _ in range(3):
        found = out, *torch.autograd.grad(out, tensors, upstream, retain_graph=True)
        assert max(map(error, found, true)) < (1e-5 if dtype == torch.float32 else 1e-3)
        if dtype == torch.float32:
            torch.testing.assert_close([x.double() for x in found], true, atol=5e-4, rtol=1e-4)


def test_the_module_passes_options_on_and_owns_its_sinks():
    q, k, v = draw(n=9, dtype=torch.float64)
    mask = (torch.arange(9) > 1).expand(2, -1)
    options = {"window": (3, 1), "scale": 0.3, "sinks": torch.nn.Parameter(torch.arange(4.0))}
    attn = FlashAttention(16, heads_first=False, return_lse=True, **options)
    assert (
        max(map(error, attn(q, k, v, key_mask=mask), dense(q, k, v, key_mask=mask, **options)))
        < 1e-12
    )
    assert list(dict(attn.named_parameters())) == ["sinks"]
    with pytest.raises(TypeError, match="dropout_p"):
        FlashAttention(dropout_p=0.1)
    with pytest.raises(ValueError, match="head_dim=8"):
        FlashAttention(8)(q, k, v)


_KEEP = torch.tensor([[1, 1, 0, 1, 1, 0, 0], [0, 0, 0, 0, 0, 0, 0]]).bool()
_ADDITIVE = torch.where(_KEEP, 0, -math.inf).double()


@pytest.mark.parametrize(
    ("q_shape", "kv_shape", "options"),
    [
        ((2, 3, 5), (2, 3, 7), {"is_causal": True, "scale": 0.7}),
        ((2, 3, 9), (2, 3, 7), {"is_causal": True}),
        ((2, 4, 5), (2, 2, 7), {"enable_gqa": True, "attn_mask": _KEEP[:, None, None]}),
        ((2, 4, 5), (1, 1, 7), {"attn_mask": _ADDITIVE[:, None, None]}),
        ((2, 1, 5), (2, 3, 7), {"attn_mask": _KEEP[:, None, None].expand(2, 3, 5, 7)}),
        ((3, 2, 2, 5), (2, 2, 7), {"attn_mask": _KEEP[:, None, None]}),
        ((2, 5), (2, 7), {"attn_mask": _KEEP[:, None]}),
        ((4, 5), (2, 7), {"enable_gqa": True}),
        ((5,), (7,), {"attn_mask": _KEEP[:1]}),
    ],
)
def test_sdpa_means_what_pytorch_means(q_shape, kv_shape, options):
    torch.manual_seed(0)
    shapes = (*q_shape, 8), (*kv_shape, 8), (*kv_shape, 6)
    _assert_same(
        lambda *x: scaled_dot_product_attention(*x, **options),
        lambda *x: F.scaled_dot_product_attention(*x, **options),
        [torch.randn(shape, dtype=torch.float64) for shape in shapes],
    )


def _pytorch_sdpa(q, k, v, attn_mask=None, is_causal=False, **options):
    """PyTorch's own definition, which takes a mask and causality only as one dense mask."""
    if is_causal and attn_mask is not None:
        hidden = -math.inf if attn_mask.is_floating_point() else False
        later = torch.arange(k.shape[-2]) > torch.arange(q.shape[-2])[:, None]
        attn_mask, is_causal = torch.where(later, hidden, attn_mask), False
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, attn_mask, is_causal=is_causal, **options)


def test_sdpa_agrees_with_pytorch_on_random_calls():
    choose, compared = random.Random(0).choice, 0
    torch.manual_seed(0)
    for _ in range(300):
        leading, n, m = (
            choose([(), (2,), (2, 4), (3, 2, 4)]),
            choose([0, 1, 5]),
            choose([0, 1, 3, 6]),
        )
        kv_leading = [choose([size, size, 1, min(size, 2)]) for size in leading][
            choose([0, 0, 1]) :
        ]
        shapes = (*leading, n, 8), (*kv_leading, m, 8), (*kv_leading, m, 6)
        tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
        batch = [choose([size, 1]) for size in leading[:-1]] + [1] * bool(leading)
        values = torch.tensor([0, -math.inf, torch.finfo(torch.float64).min], dtype=torch.float64)
        mask = values[torch.randint(3, (*batch, 1, choose([m, m, 1])))]
        options = {
            "attn_mask": choose([None, mask, mask, mask == 0]),
            "is_causal": choose([False, True]),
            "scale": choose([None, 0.0, 0.7]),
            "enable_gqa": choose([False, True]),
        }
        try:
            # PyTorch checks no shapes when a tensor is empty.
            full = (torch.ones(*x.shape[:-2], 1, x.shape[-1]) for x in tensors)
            _pytorch_sdpa(*full, enable_gqa=options["enable_gqa"])
            true = _derive(partial(_pytorch_sdpa, **options), tensors)
        except (RuntimeError, IndexError):  # PyTorch refuses the call.
            continue
        found = _derive(partial(scaled_dot_product_attention, **options), tensors)
        assert max(map(error, found, true)) < 1e-12, (shapes, options)
        compared += 1
    assert compared > 200


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_sdpa_attends_to_keys_at_the_minimum_if_there_are_no_others(dtype, autocast):
    q, k, v = (torch.tensor(x, dtype=dtype)[None, None, :, None] for x in ([1], [0, 2], [1, 3]))
    mask = torch.full((1, 2), torch.finfo(dtype).min, dtype=dtype)
    # Autocast to bf16 turns fp32's minimum into -inf.
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        found = scaled_dot_product_attention(q, k, v, mask)
        true = F.scaled_dot_product_attention(q, k, v, mask)
    torch.testing.assert_close(found, true)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout_p": 1.1}, "dropout is 1.1"),
        ({"attn_mask": torch.ones(5, 5).tril().bool()}, "attn_mask.*dense"),
        ({"attn_mask": torch.ones(2, 4, 1, 5).bool()}, "attn_mask.*dense"),
        ({"attn_mask": torch.ones(2, 1, 1, 5)}, "attn_mask.*bias"),
        ({"enable_gqa": False}, "enable_gqa"),
    ],
)
def test_sdpa_refuses_by_name(options, message):
    tensors = [x.transpose(1, 2) for x in draw(n=5, kv_heads=2)]
    with pytest.raises(ValueError, match=message):
        scaled_dot_product_attention(*tensors, **{"enable_gqa": True, **options})


def _in_a_ring():
    ring, cuts = Ring(14), torch.tensor([0, 5, 14])
    q, k, v = draw(n=14, dtype=torch.float64)
    keep = (torch.arange(14) % 5 != 1).expand(2, -1)
    shards = [ring.shard(x) for x in (q, k, v)]
    out = scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in shards), ring.shard(keep)[:, None, None], 0, True, ring=ring
    )
    true, _ = dense(q, k, v, causal=True, key_mask=keep)
    assert error(out.transpose(1, 2), ring.shard(true)) < 1e-12
    padding = torch.full((2, 1, 1, 14), torch.finfo(q.dtype).min, dtype=q.dtype)
    padding[1, ..., 3:] = 0  # Only some ranks have queries that see nothing but padding.
    heads_first = [x.transpose(1, 2) for x in (q, k, v)]
    out = scaled_dot_product_attention(
        *(ring.shard(x, 2) for x in heads_first), ring.shard(padding, 3), 0, True, ring=ring
    )
    assert error(out, ring.shard(_pytorch_sdpa(*heads_first, padding, True), 2)) < 1e-12
    assert error(flash_attn_func(*shards, ring=ring), ring.shard(dense(q, k, v)[0])) < 1e-12
    out = flash_attn_varlen_func(*(x[0] for x in shards), cuts, cuts, 9, 9, ring=ring)
    assert error(out, ring.shard(dense(q, k, v, cu_seqlens=cuts)[0])[0]) < 1e-12


def test_they_take_a_ring(ranks):
    ranks.run(4, _in_a_ring)


def test_flash_attn_signatures():
    tensors = draw(1, 9, m=12, kv_heads=2, dtype=torch.float64)
    _assert_same(
        lambda *x: flash_attn_func(*x, 0.0, 0.3, False, (-1, 2), 4.0),
        lambda *x: dense(*x, scale=0.3, window=(None, 2), softcap=4.0)[0],
        tensors,
    )
    cuts, kv_cuts = torch.tensor([0, 4, 9]).int(), torch.tensor([0, 7, 12]).int()
    packed = [x[0] for x in tensors]
    *found, _ = flash_attn_varlen_func(
        *packed, cuts, kv_cuts, 5, 7, 0.0, None, True, (2, -1), return_attn_probs=True
    )
    true = dense(*tensors, causal=True, window=(2, None), cu_seqlens=cuts, kv_cu_seqlens=kv_cuts)
    assert max(map(error, found, (x[0] for x in true))) < 1e-12
    for name in ("alibi_slopes", "block_table"):
        with pytest.raises(ValueError, match=name):
            flash_attn_varlen_func(*packed, cuts, kv_cuts, 5, 7, **{name: torch.eye(2, 4)})


@pytest.mark.parametrize("spell", [torch.tensor, np.array, lambda x: torch.tensor(x)[..., None]])
def test_flash_attn_options_in_other_spellings(spell):
    q, k, v = draw(1, 9, dtype=torch.float64)
    options = {"dropout_p": 0, "softmax_scale": 0.25, "causal": False, "window_size": [3, 2]}
    spelled = {name: spell(value) for name, value in options.items()}
    for softcap, meant in ((4.0, 4.0), (-1.0, None)):
        found = flash_attn_func(q, k, v, softcap=spell(softcap), **spelled)
        assert error(found, dense(q, k, v, scale=0.25, window=(3, 2), softcap=meant)[0]) < 1e-12
    with pytest.raises(TypeError, match="window_size is"):
        flash_attn_func(q, k, v, window_size=spell(3))
    with pytest.raises(TypeError, match="scale is"):  # It would get no gradient.
        flash_attn_func(q, k, v, softmax_scale=torch.ones((), requires_grad=True))


def test_flash_attn_packed_forms():
    tensors, cuts = draw(1, 9, dtype=torch.float64), torch.tensor([0, 4, 9]).int()
    slopes = torch.rand(4, generator=torch.Generator().manual_seed(0))
    tail = 0.0, 0.3, True, (2, -1), 4.0, slopes
    options = {"scale": 0.3, "causal": True, "window": (2, 0), "softcap": 4.0}

    def stack(*tensors):
        return torch.stack(tensors, -3)

    def true(*tensors, **more):
        return dense(*tensors, alibi_slopes=slopes, **options, **more)[0]

    for function in (
        lambda *x: compat.flash_attn_qkvpacked_func(stack(*x), *tail),
        lambda q, *x: compat.flash_attn_kvpacked_func(q, stack(*x), *tail),
    ):
        _assert_same(function, true, tensors)
    tail = *tail[:-1], slopes.repeat(2, 1)  # flash-attn also takes a row for each document.
    for function in (
        lambda *x: compat.flash_attn_varlen_qkvpacked_func(stack(*x), cuts, 5, *tail),
        lambda q, *x: compat.flash_attn_varlen_kvpacked_func(q, stack(*x), cuts, cuts, 5, 5, *tail),
    ):
        _assert_same(
            function,
            lambda *x: true(*(y[None] for y in x), cu_seqlens=cuts)[0],
            [x[0] for x in tensors],
        )

    function = compat.flash_attn_varlen_qkvpacked_func
    assert function.__name__ == "flash_attn_varlen_qkvpacked_func"
    assert list(inspect.signature(function).parameters)[:3] == ["qkv", "cu_seqlens", "max_seqlen"]
    with pytest.raises(ValueError, match=r"qkv has shape \(1, 9, 2, 4, 16\)"):
        compat.flash_attn_qkvpacked_func(qkv=stack(*tensors[1:]))
    with pytest.raises(TypeError, match="missing a required argument: 'kv'"):
        compat.flash_attn_kvpacked_func(tensors[0])


def _module_in_a_ring():
    whole, attn = draw(n=12, dtype=torch.float64), FlashAttention(16, causal=True)
    for layout, cuts in (("zigzag", [0, 5, 12]), ("striped", [0, 8, 12])):
        ring = Ring(12, layout=layout)
        q, k, v = (ring.shard(x).transpose(1, 2) for x in whole)
        out = attn(q, k, v, ring=ring, cu_seqlens=cuts).transpose(1, 2)
        assert error(ring.unshard(out), dense(*whole, causal=True, cu_seqlens=cuts)[0]) < 1e-12

    # What an interface refuses on one rank raises on the other too.
    with pytest.raises(ValueError, match="q has head size 15"):
        attn(q[..., ring.rank :], k, v, ring=ring)
    with pytest.raises(ValueError, match=r"dropout \(0.0 on rank 0; 1.0 on rank 1"):
        scaled_dot_product_attention(q, k, v, dropout_p=ring.rank, ring=ring)
    with pytest.raises((TypeError, ValueError), match="window_size is 3"):
        flash_attn_func(*map(ring.shard, whole), window_size=3 if ring.rank else (3, 3), ring=ring)
    with pytest.raises(ValueError, match="dimensions"):
        scaled_dot_product_attention(q.flatten() if ring.rank else q, k, v, ring=ring)


def test_the_module_takes_a_ring_and_documents_for_each_call(ranks):
    ranks.run(2, _module_in_a_ring)
