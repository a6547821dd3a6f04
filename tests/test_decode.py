"""`decode()` against dense float64 attention: alone, split into chunks, and across ranks."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_backends import TUNED, require
from oracle import dense, draw, error
from ring_attention import decode
from ring_attention.runtime import split_kv
from ring_attention.transport.distributed import Distributed
from ring_kernels import reference

ALLOWED = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 4e-3}


def _cases(m, device):
    holes = torch.rand(2, m, generator=torch.Generator().manual_seed(0)).to(device) > 0.3
    holes[1, : m // 2] = False
    sinks = torch.linspace(-1, 5, 4, device=device)
    return [
        {},
        {"causal": True},
        {"causal": True, "window": (m // 3, None), "sinks": sinks},
        {"causal": True, "window": (5, -2), "scale": -0.2},
        {"causal": True, "window": (0, -1)},  # No query sees a key.
        {"key_mask": holes & holes.flip(1), "zero_padded": True},  # A row has no key.
        {"key_mask": holes, "softcap": 3, "sinks": sinks},
    ]


def _check(
    q, k, v, held=None, causal=False, backend="auto", group=None, zero_padded=False, **options
):
    """Decode the last queries of a sequence, of whose keys this rank holds those at `held`."""
    n, m = q.shape[1], k.shape[1]
    held = (torch.arange(m) if held is None else held).to(q.device)
    true, _ = dense(q.double(), k.double(), v.double(), causal=causal, **options)
    if causal:
        options.update(query_positions=torch.arange(m - n, m, device=q.device), key_positions=held)
    if "key_mask" in options:
        hidden = 0 if zero_padded else math.nan
        k, v = (x.masked_fill(~options["key_mask"][..., None, None], hidden) for x in (k, v))
        options["zero_padded"] = zero_padded
        options["key_mask"] = options["key_mask"][:, held]
    out = decode(q, k[:, held], v[:, held], backend=backend, group=group, **options)
    assert out.dtype == q.dtype
    assert error(out, true) <= ALLOWED[q.dtype], options
    return out


@pytest.mark.parametrize("dtype", ALLOWED)
@pytest.mark.parametrize("tiling", [(1, 6), (3, 128), (7, 128)])
def test_every_option_in_every_split(dtype, tiling):
    tensors = draw(n=3, m=600, kv_heads=2, dv=24, dtype=dtype)
    with mock.patch.object(split_kv, "_choose_split", return_value=split_kv.KvSplit(*tiling)):
        for options in _cases(600, "cpu"):
            _check(*tensors, **options)


@pytest.mark.parametrize(
    ("batch", "n", "most"), [(1, 1, 3), (16, 1, 48), (1, 20, 8), (1, 256, 100)]
)
def test_a_head_that_no_kernel_takes_goes_in_few_buckets_of_a_bounded_size(batch, n, most):
    """DeepSeek-V3's latents. Off the CPU, each bucket costs the host some thirty launches."""
    q, k = (torch.empty(batch, *x, 576, device="meta").bfloat16() for x in ((n, 128), (2**17, 1)))
    with mock.patch.object(reference, "_scores", wraps=reference._scores) as buckets:
        assert decode(q, k, k).shape == q.shape
    assert buckets.call_count <= most
    for queries, keys, _ in (call.args for call in buckets.call_args_list):
        assert 2 * keys.nbytes + 4 * queries[..., 0].numel() * keys.shape[2] <= 2**28


@settings(max_examples=50)
@given(st.integers(1, 2000), st.integers(1, 9), st.integers(1, 4), st.integers(0, 99))
def test_the_copies_form_a_band_and_see_each_key_once(keys, splits, n, seed):
    generator = torch.Generator().manual_seed(seed)
    ranges = torch.randint(keys + 1, (2, 2, n), generator=generator).sort(1)[0].sort(2)[0].int()
    band = split_kv._split_band(ranges, 3, keys, split_kv.KvSplit(splits, 16)).ranges
    assert band.dtype == torch.int32
    assert (band.diff(dim=2) >= 0).all()
    assert (band.diff(dim=1) >= 0).all()
    assert 0 <= band.min() <= band.max() <= keys
    index = torch.arange(keys)
    times = (band[:, 0, :, None] <= index) & (index < band[:, 1, :, None])
    wanted = (ranges[:, 0, :, None] <= index) & (index < ranges[:, 1, :, None])
    assert torch.equal(times.unflatten(1, (splits, 16)).sum(1)[:, : 3 * n : 3], wanted.long())


def test_positions_may_differ_by_row_and_be_large():
    q, k, v = draw(n=1, m=20, dtype=torch.float64)
    keys = torch.stack([torch.arange(20), 2**33 + 2 * torch.arange(20)])
    queries = torch.tensor([[7], [2**33 + 30]])
    out = decode(q, k, v, query_positions=queries, key_positions=keys, window=(6, None))
    for row, seen in enumerate([slice(1, 8), slice(12, 16)]):
        true, _ = dense(q[row, None], k[row, None, seen], v[row, None, seen])
        assert error(out[row, None], true) < 1e-12


@pytest.mark.parametrize("shape", [{"batch": 0}, {"n": 0, "m": 5}, {"m": 0}])
def test_empty_input(shape):
    q, k, v = draw(**shape)
    positions = {"query_positions": torch.arange(q.shape[1])}
    for options in ({}, {**positions, "key_positions": torch.arange(k.shape[1])}):
        assert torch.equal(decode(q, k, v, **options), torch.zeros_like(q))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": (3, 0)}, "need both"),
        ({"query_positions": torch.arange(2)}, "need both"),
        ({"query_positions": torch.arange(2), "key_positions": torch.arange(5)}, "shape"),
        ({"query_positions": torch.arange(2), "key_positions": -torch.arange(6)}, "ascending"),
        ({"query_positions": torch.ones(2), "key_positions": torch.arange(6)}, "dtype"),
        ({"key_mask": torch.ones(2, 6)}, "key_mask"),
        ({"softcap": -1}, "softcap"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        decode(*draw(n=2, m=6), **options)


def test_backward_is_refused():
    q, k, v = draw(n=1, m=6)
    with pytest.raises(RuntimeError, match="no gradient"):
        (decode(q.requires_grad_(), k, v) + q).sum().backward()


def _across_ranks(device, dtype, d):
    rank, size, m = dist.get_rank(), dist.get_world_size(), 700
    tensors = draw(n=2, m=m, d=d, kv_heads=2, device=device, dtype=dtype)
    scattered = torch.randint(size, (m,), generator=torch.Generator().manual_seed(3))
    outs = []
    for owners in (scattered, scattered.clamp(min=1)):  # The second leaves rank 0 with nothing.
        for options in _cases(m, device)[: None if device == "cpu" else -1]:
            spy = mock.patch.object(
                Distributed, "exchange", autospec=True, side_effect=Distributed.exchange
            )
            with spy as exchange:
                outs.append(_check(*tensors, (owners == rank).nonzero()[:, 0], **options).cpu())
            assert exchange.call_count == 1
    return torch.stack(outs)


def test_ranks_agree_after_one_exchange(ranks):
    first, *others = ranks.run(4, _across_ranks, "cpu", torch.float64, 16)
    assert all(torch.equal(first, other) for other in others)


def _one_rank_errs():
    wrong = dist.get_rank() == 1
    with pytest.raises(ValueError, match="key_mask has shape"):
        decode(*draw(n=1, m=4), key_mask=torch.ones(2, 4 + wrong, dtype=torch.bool))
    with pytest.raises(ValueError, match=r"q's shape .*\(2, 2, 4, 16\) on rank 1"):
        decode(*draw(n=1 + wrong, m=4))
    with pytest.raises(ValueError, match=r"softcap \(None on ranks 0, 2, 3; 5"):
        decode(*draw(n=1, m=4), softcap=5 if wrong else None)
    tensors = draw(n=1, m=4)
    assert torch.equal(decode(*tensors), decode(*tensors, check=False))


def test_one_ranks_bad_or_different_input_raises_on_all(ranks):
    ranks.run(4, _one_rank_errs)


def _in_pairs():
    group, _ = dist.new_subgroups(2)
    tensors = draw(n=1, m=9, seed=dist.get_rank() // 2, dtype=torch.float64)
    _check(*tensors, torch.arange(group.rank(), 9, 2), causal=True, group=group)


def test_sub_groups(ranks):
    ranks.run(4, _in_pairs)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize(("d", "dv"), TUNED)
def test_gpu_backends(backend, d, dv):
    require(backend, d)
    for n, m in [(1, 20_001), (70, 3000), (2, 5)]:
        tensors = draw(n=n, m=m, d=d, dv=dv, kv_heads=2, device="cuda", dtype=torch.bfloat16)
        for options in _cases(m, "cuda"):
            _check(*tensors, backend=backend, **options)


@pytest.mark.gpu
def test_gpu_positions_need_no_synchronisation():
    q, k, v = draw(n=2, m=5000, d=128, kv_heads=2, device="cuda", dtype=torch.bfloat16)
    keys = torch.arange(5000, device="cuda")
    options = {"query_positions": keys[-2:], "key_positions": keys, "window": (999, None)}
    warm = decode(q, k, v, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = decode(q, k, v, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(again, warm)


@pytest.mark.gpu
def test_nccl_ranks_agree(nccl_ranks):
    first, second = nccl_ranks.run(2, _across_ranks, "cuda", torch.bfloat16, 128)
    assert torch.equal(first, second)
