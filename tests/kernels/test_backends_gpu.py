"""The GPU backends on one device, against float64. Most tests run on all of them."""

import math

import pytest
import torch
import torch.nn.functional as F

from cases import CASES, make_case
from gpu_backends import TUNED, require, require_for, within_reach
from oracle import assert_matches, check, dense, draw, error, expectations, results
from ring_attention import attention
from ring_kernels.band import Band
from ring_kernels.choice import STAND_INS, choose, unsupported_reason
from ring_kernels.contract import Block, Carry, Features, Partial, Settings

pytestmark = pytest.mark.gpu

BF16 = {"device": "cuda", "dtype": torch.bfloat16}
FP16 = {"device": "cuda", "dtype": torch.float16}
FP32 = {"device": "cuda", "dtype": torch.float32}


@pytest.fixture(params=["cuda", *STAND_INS, "cudnn", "triton"])
def backend(request):
    return require_for(request)


@pytest.fixture(autouse=True)
def poisoned_memory():
    """Deterministic mode would do this too, but it changes which kernels run."""
    torch.cuda.empty_cache()
    blocks = [torch.full((size,), math.nan, **BF16) for size in [2**27, *[2**18] * 64]]
    del blocks


@pytest.mark.parametrize(
    ("like", "d", "n", "kv_heads"),
    [(BF16, 128, 777, 2), (FP16, 64, 1100, 2), (BF16, 128, 450, 1)],
    ids=["bf16", "fp16", "group of four"],
)
@pytest.mark.parametrize("name", CASES)
def test_every_option(backend, name, like, d, n, kv_heads):
    tensors, options = make_case(name, n, d=d, kv_heads=kv_heads, **like)
    if (backend, name) == ("cudnn", "softcap"):
        with pytest.raises(RuntimeError, match="takes no softcap"):
            attention(*tensors, backend=backend, **options)
        return
    check(*tensors, backend=backend, **within_reach(backend, options))


@pytest.mark.parametrize(
    ("name", "d"), [("causal", 64), ("everything", 8), ("window", 111), ("padding", 256)]
)
def test_fp32_is_computed_to_fp32_accuracy(name, d):
    tensors, options = make_case(name, 333, d=d, **FP32)
    check(*tensors, backend="triton", **options)


def test_fp32_takes_tf32_only_when_allowed(monkeypatch):
    tensors, _ = make_case("causal", 333, d=64, **FP32)
    exact, _ = dense(*(x.double() for x in tensors))
    assert error(attention(*tensors), exact) < 1e-5
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert 1e-5 < error(attention(*tensors), exact) < 3e-3


@pytest.mark.parametrize(
    ("d", "dv"),
    [(1, 1), (8, 8), (32, 32), (96, 96), (111, 111), (192, 128), (130, 18), (40, 200), (256, 256)],
)
def test_head_sizes(backend, d, dv):
    for n in (1, 17, 129, 600):
        check(*draw(4, n, 4, d, dv=dv, kv_heads=2, **BF16), backend=backend, causal=True)


@pytest.mark.parametrize(("d", "dv"), [(192, 128), (256, 256)])
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_every_option_at_once_with_wide_heads(backend, d, dv, kv_heads):
    if (backend, d) == ("cudnn", 256):
        pytest.skip("cuDNN has no room for a key mask")
    tensors, options = make_case("everything", 700, d=d, dv=dv, kv_heads=kv_heads, **FP16)
    check(*tensors, backend=backend, **within_reach(backend, options))


@pytest.mark.parametrize(("d", "dv"), TUNED)
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (300, 0)}], ids=str)
def test_more_tiles_than_multiprocessors(backend, options, d, dv):
    check(*draw(8, 1000, 16, d, dv=dv, kv_heads=8, **BF16), backend=backend, **options)


@pytest.fixture(params=["cuda", *STAND_INS])
def few_multiprocessors(request, monkeypatch):
    """A backend whose small calls take the paths of large ones: a group to an item, and waves."""
    require(request.param)
    from ring_kernels.cuda.driver import context_of

    monkeypatch.setattr(context_of(0), "multiprocessors", 16)
    return request.param


@pytest.mark.parametrize(("d", "dv"), TUNED)
@pytest.mark.parametrize("name", ["full", "causal", "window", "documents", "padding"])
def test_whole_head_groups_in_one_item(few_multiprocessors, name, d, dv):
    tensors, options = make_case(name, 1001, d=d, dv=dv, heads=48, kv_heads=12, **BF16)
    check(*tensors, backend=few_multiprocessors, **options)


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("group", [1, 3, 5, 7])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (127, 0)}], ids=str)
@pytest.mark.parametrize("backend", ["cuda", "cuda:long"])
def test_items_that_straddle_odd_head_groups(backend, options, group, d):
    tensors = draw(2, 1473, 2 * group, d, kv_heads=2, **BF16)
    check(*tensors, backend=require(backend), **options)


@pytest.mark.parametrize("d", [33, 64, 128])
@pytest.mark.parametrize("kv_heads", [1, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"window": (4, 0)},
        {"window": (64, 0)},
        {"window": (65, 1)},
        {"cu_seqlens": (0, 3, 256, 512, 513, 700, 1025, 1300)},
        {"cu_seqlens": (0, 191, 257, 1100, 1300), "causal": True},
    ],
    ids=str,
)
def test_tiles_that_only_one_block_or_consumer_reaches(options, kv_heads, d):
    """The forward kernel's other consumers skip them, and the backward kernel rounds their dQ."""
    tensors = draw(2, 1300, 4, d, kv_heads=kv_heads, **BF16)
    keys = torch.arange(1300, device="cuda")
    for key_mask in (None, torch.stack([keys >= 300, keys < 770])):
        check(*tensors, backend=require("cuda"), key_mask=key_mask, **options)


@pytest.mark.parametrize(("d", "dv"), [(64, 64), (64, 24), (128, 128), (128, 40), (96, 96)])
def test_short_items_write_their_own_rows_and_no_others(d, dv):
    """TMA stores whole panels from the queries' buffers, and some items here have no keys."""
    n, heads, margin = 5003, 12, 4096
    q, k, v = draw(2, n, heads, d, dv=dv, kv_heads=4, **BF16)
    ends = torch.arange(1, n + 1)
    ends = ends.where(ends // 512 % 2 == 0, ends // 512 * 512)
    starts = (torch.arange(1, n + 1) - 90).clamp(0).minimum(ends)
    block = Block(k, v, None, Band(torch.stack([starts, ends])[None].int(), n))

    def step(backend):
        memory = q.new_full((2 * n * heads * dv + 2 * margin,), 7)
        out = memory[margin:-margin].view(2, n, heads, dv)
        result = Partial(out, torch.empty(2, heads, n, device="cuda"))
        kernels = choose(require(backend), q.device, Features(q.dtype, d, d))
        kernels.forward(q, block, Settings(0.1, keys_per_query=50), Carry(), result)
        return memory

    found, expected = step("cuda"), step("reference")
    assert (found - expected).abs().max() < 0.04
    assert torch.equal(found == 7, expected == 7)
    assert all(torch.equal(found, step("cuda")) for _ in range(200))


def test_waves_that_pass_the_queries_in_both_directions(few_multiprocessors):
    check(*draw(1, 4200, 8, 128, kv_heads=2, **BF16), backend=few_multiprocessors, causal=True)


@pytest.mark.parametrize("like", [BF16, FP16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("scale", [1e-15, 2.0])
def test_log_sum_exps_far_from_the_scores(backend, scale, like):
    """Divided by the scale they pass fp16's range, and with the last sink fp32's too."""
    q, k, v = draw(1, 300, 4, 64, kv_heads=2, **like)
    sinks = torch.tensor([-math.inf, 0, 3, 1e30], device="cuda")
    options = {"causal": True, "scale": scale, "sinks": sinks}
    found = results(attention, q, k, v, backend=backend, return_lse=True, **options)
    expected = results(dense, q.double(), k.double(), v.double(), **options)
    assert all(x.isfinite().all() for x in found.values())
    assert error(found["dv"], expected["dv"]) < 5e-3


@pytest.mark.parametrize(("like", "d"), [(BF16, 128), (FP16, 64)], ids=["bf16", "fp16"])
@pytest.mark.parametrize("slope", [-40, -4, 4, 8, 40])
def test_logits_that_climb_or_fall_from_tile_to_tile(backend, slope, like, d):
    """Kernels skip rescaling while logits stay near the largest so far. Here they do not."""
    q, k, v = draw(1, 300, 4, d, m=1536, kv_heads=2, **like)
    q[..., 0] = torch.linspace(-1, 1, 300)[:, None] * d**0.5
    k[..., 0] = (torch.arange(1536) // 128 - 6)[:, None] * slope * 4
    exact, lse = dense(q.double(), k.double(), v.double())
    out, found_lse = attention(q, k, v, backend=backend, return_lse=True)
    assert error(out, exact) < 2 * error(exact.to(q.dtype), exact)
    assert error(found_lse, lse) < 1e-5


@pytest.mark.parametrize("masked", [False, True])
def test_few_queries_among_many_keys(backend, masked):
    key_mask = (torch.arange(20_000, device="cuda") % 9000 > 6000).repeat(2, 1) if masked else None
    tensors = draw(2, 150, 4, 128, m=20_000, kv_heads=2, **BF16)
    check(*tensors, backend=backend, causal=True, key_mask=key_mask)


def test_any_strides(backend):
    q, k, v = draw(2, 300, 4, 128, kv_heads=2, **BF16)
    expected = expectations(q, k, v, causal=True)
    views = {
        "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        "tokens first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        "fused": lambda x: torch.cat([x, x, x], dim=2)[:, :, x.shape[2] : 2 * x.shape[2]],
        "slice of tokens": lambda x: F.pad(x, (0, 0, 0, 0, 3, 5), value=math.nan)[:, 3:-5],
        "misaligned": lambda x: F.pad(x, (1, 2), value=math.nan)[..., 1:-2],
        "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    }
    for view in views.values():
        found = results(
            attention, *map(view, (q, k, v)), causal=True, backend=backend, return_lse=True
        )
        assert_matches(found, expected)
    check(q, k[:1].expand_as(k), v[:, :, :1].expand_as(v), backend=backend, causal=True)


def test_padding_is_inert(backend):
    (q, k, v), options = make_case("holes", 777, d=128, **BF16)
    keep = options["key_mask"][..., None, None]
    spoilt = k.where(keep, math.nan), v.where(keep, math.inf)
    found = results(attention, q, *spoilt, backend=backend, return_lse=True, **options)
    assert_matches(found, expectations(q, k, v, **options))


def test_future_tokens_change_no_bit(backend):
    tensors = draw(1, 1000, 4, 128, kv_heads=2, **BF16)
    before = attention(*tensors, causal=True, backend=backend)
    for x in tensors:
        x[:, 700:] *= 30
    after = attention(*tensors, causal=True, backend=backend)
    assert torch.equal(before[:, :700], after[:, :700])
    assert not torch.equal(before[:, 700:], after[:, 700:])


def test_200_forwards_are_bit_identical(backend):
    tensors = draw(2, 3000, 16, 128, kv_heads=8, **BF16)
    first, *rest = (attention(*tensors, causal=True, backend=backend) for _ in range(200))
    assert first.any()
    assert all(torch.equal(first, out) for out in rest)


@pytest.mark.parametrize("d", [64, 128, 256])
def test_steps_that_skip_many_tiles_are_bit_identical(backend, d):
    """As in a ring over short documents: blocks race through empty tiles while their stores queue.

    It takes many runs to show a race between the two blocks of a cluster.
    """
    q, k, v = draw(1, 8192, 32, d, m=128, kv_heads=8, **BF16)
    ends = torch.where(torch.arange(8192) < 4096, 0, 128)
    block = Block(k, v, None, Band(torch.stack([0 * ends, ends])[None].int(), 128))
    kernels, start = choose(backend, q.device, Features(q.dtype, d, d)), torch.randn_like(q).float()

    def step():
        result = Partial(start.clone(), start.new_zeros((1, 32, 8192)))
        kernels.forward(q, block, Settings(0.1), Carry(*result), result)
        return result.out

    first = step()
    assert not torch.equal(first[:, -1], start[:, -1])
    assert all(torch.equal(first, step()) for _ in range(2000))


def test_auto_takes_the_fastest_backend_that_can():
    device = torch.device("cuda", 0)
    served = torch.cuda.get_device_capability() in [(8, 0), (8, 6), (8, 9), (9, 0), (12, 0)]

    def chosen(dtype, head_size=128, deterministic=False):
        features = Features(dtype, head_size, head_size, deterministic=deterministic)
        return choose("auto", device, features).__name__.split(".")[-1]

    lacks_cudnn = unsupported_reason("cudnn", device, Features(torch.bfloat16, 128, 128))
    other = "triton" if lacks_cudnn else "cudnn"
    assert chosen(torch.bfloat16) == chosen(torch.float16) == ("cuda" if served else other)
    assert chosen(torch.float32) == "triton"
    on_hopper = torch.cuda.get_device_capability() == (9, 0)
    assert chosen(torch.bfloat16, deterministic=True) == ("cuda" if on_hopper else other)
    assert chosen(torch.float64) == chosen(torch.bfloat16, 513) == "reference"
    with pytest.raises(RuntimeError, match=r"not deterministic|needs compute capability"):
        attention(*draw(**BF16), backend="cuda:sm_86", deterministic=True)


def test_a_cuda_graph_replays_on_new_values(backend):
    tensors, options = make_case("holes", 777, d=128, **BF16)
    leaves = [x.requires_grad_() for x in tensors]
    dout = torch.randn_like(leaves[0])

    def step(**options):
        out = attention(*leaves, backend=backend, **options)
        return out.detach(), *torch.autograd.grad(out, leaves, dout)

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(**options), step(causal=True)
    with torch.cuda.graph(graph):
        captured = *step(**options), *step(causal=True)

    for seed in (1, 2):
        with torch.no_grad():
            for x, new in zip(
                leaves, draw(2, 777, 4, 128, kv_heads=2, seed=seed, **BF16), strict=True
            ):
                x.copy_(new)
            options["key_mask"][:, -100 * seed :] = False
        for n in range(100, 200):  # Push the graph's plan out of every cache.
            attention(*(x[:, :n].detach() for x in leaves), backend=backend)
        graph.replay()
        for found, eager in zip(captured, (*step(**options), *step(causal=True)), strict=True):
            assert error(found, eager) < 1e-3


def test_streams_run_side_by_side_without_synchronising(backend):
    tensors = draw(1, 2001, 4, 128, kv_heads=2, **BF16)
    attention(*(x[:, :9] for x in tensors), backend=backend)  # Compiling may synchronise.
    streams, outs = [torch.cuda.Stream() for _ in range(3)], []
    for stream in streams if backend == "cudnn" else ():  # So does making a mask plan.
        with torch.cuda.stream(stream):
            attention(*tensors, causal=True, backend=backend)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for stream in streams * 5:
            with torch.cuda.stream(stream):
                outs.append(attention(*tensors, causal=True, backend=backend))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    expected = check(*tensors, causal=True, backend=backend)["out"]
    assert all(torch.equal(out, expected) for out in outs)


def test_tensors_past_two_to_the_31_elements():
    """One test for all backends and both sides, since each run takes about 35 GB."""
    if torch.cuda.get_device_properties(0).total_memory < 45 * 2**30:
        pytest.skip("needs 45 GB")
    for name in ("triton", "cuda:sm_86", "cuda"):
        _check_far_end(require(name, 128), 524_416, 128)
        _check_far_end(name, 128, 524_416)


def _check_far_end(backend, n, m):
    """The last head, whose last tokens lie furthest in, against float64."""
    torch.manual_seed(0)
    leaves = [torch.randn(1, length, 32, 128, **BF16, requires_grad=True) for length in (n, m, m)]
    out = attention(*leaves, backend=backend)
    dout = torch.randn_like(out)
    found = out, *torch.autograd.grad(out, leaves, dout)
    small = [x.detach()[:, :, -1:].double().requires_grad_() for x in leaves]
    exact, _ = dense(*small)
    expected = exact, *torch.autograd.grad(exact, small, dout[:, :, -1:].double())
    for x, ref in zip(found, expected, strict=True):
        assert error(x[:, -128:, -1:], ref[:, -128:]) < 4e-3
