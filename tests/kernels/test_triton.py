"""The Triton backend without a GPU: its results in the interpreter, and its builds for each GPU."""

import re
from unittest import mock

import pytest
import torch

import triton_interpreter
from cases import CASES, make_case
from oracle import check, dense, draw, error
from ring_attention import Ring, attention
from ring_kernels.band import Band, clip, key_ranges, query_ranges
from ring_kernels.contract import Block, Carry, Partial, Positions, Rows, Saved, Settings
from ring_kernels.tables import DeviceTable
from support.stand_ins import run_threads

pytest.importorskip("triton")

import triton

import ring_kernels.triton as backend
from ring_kernels.triton import launches
from ring_kernels.triton.launches import bind_clip
from ring_kernels.triton.tiles import TileShape, TileShapes
from support.triton_builds import OPTIONS, TileRow, compiling_for, run_step

interpreted = triton_interpreter.interpreted


def _check_case(name, dtype, n, d, dv):
    tensors, options = make_case(name, n, dtype=dtype, d=d, dv=dv)
    check(*tensors, backend="triton", **options)


@pytest.mark.parametrize("name", CASES)
def test_every_option(interpreted, name):
    interpreted(_check_case, name, torch.float32, 70, 20, 8)


@pytest.mark.parametrize(
    ("name", "n", "d", "dv"),
    [("causal", 200, 111, 1), ("everything", 150, 1, 24), ("window", 40, 512, 300)],
)
def test_fp16_and_odd_head_sizes(interpreted, name, n, d, dv):
    interpreted(_check_case, name, torch.float16, n, d, dv)


def _check_ring():
    (q, k, v), options = make_case("sinks", 90, batch=1)
    sinks = options.pop("sinks")
    upstream = draw(1, 90, seed=3)[0]

    def rank(transport):
        ring = Ring(90, transport, layout="striped", strategy="ring")
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = attention(
            *map(ring.shard, leaves), sinks=sinks, ring=ring, backend="triton", **options
        )
        return torch.autograd.grad(out, leaves, ring.shard(upstream))

    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    exact = torch.autograd.grad(
        dense(*leaves, sinks=sinks, **options)[0], leaves, upstream.double()
    )
    for shares, ref in zip(zip(*run_threads(3, rank), strict=True), exact, strict=True):
        assert error(sum(shares), ref) < 1e-5


def test_steps_of_a_ring_accumulate(interpreted):
    interpreted(_check_ring)


def _check_apart():
    tiles = TileShapes(*[TileShape(64, 64, 4, 1, apart=True)] * 3)
    with mock.patch.object(launches, "choose_tiles", return_value=tiles):
        _check_case("everything", torch.float32, 37, 20, 8)
        _check_ring()


def test_dk_and_dv_can_take_a_launch_each(interpreted):
    interpreted(_check_apart)


def _check_steep_logits():
    q, k, v = draw(1, 40, 1, 16, m=160)
    q[..., 0] = torch.linspace(-4, 4, 40)[:, None]
    k[..., 0] = (torch.arange(160) // 32 - 2)[:, None] * 60.0
    for key_mask in (None, (torch.arange(160) // 40 != 0)[None] | (torch.arange(160) == 0)):
        out = attention(q, k, v, key_mask=key_mask, backend="triton")
        assert error(out, dense(q.double(), k.double(), v.double(), key_mask=key_mask)[0]) < 1e-5


def test_logits_far_above_the_first_tiles_do_not_overflow(interpreted):
    interpreted(_check_steep_logits)


def _error_message(dtype):
    with pytest.raises(RuntimeError) as caught:
        attention(*draw(dtype=dtype), backend="triton")
    return str(caught.value)


def test_what_it_cannot_do_is_refused(interpreted):
    assert "not on a GPU" in _error_message(torch.float32)
    assert "float64" in _error_message(torch.float64)
    assert "miscomputes bfloat16" in interpreted(_error_message, torch.bfloat16)


# A tight row of each family's tiles. `scripts/check_tiles.py` builds them all.
BUILDS = [
    TileRow("sm_80", torch.bfloat16, 128),
    TileRow("sm_86", torch.float16, 128, OPTIONS),
    TileRow("sm_90", torch.bfloat16, 256, OPTIONS),
    TileRow("sm_90", torch.bfloat16, 512),
    TileRow("sm_100", torch.bfloat16, 256),
    TileRow("sm_120", torch.bfloat16, 128),
    TileRow("gfx942", torch.bfloat16, 256, OPTIONS),
    TileRow("gfx1100", torch.float16, 8, OPTIONS),
]


@pytest.mark.parametrize("row", BUILDS, ids=lambda row: f"{row.gpu}-{row.head_size}")
def test_tiles_suit_their_gpu(row):
    assert not [fault for report in row.reports() for fault in row.faults(report)]


def test_the_check_of_tiles_finds_each_fault():
    hopper = TileRow("sm_90", torch.bfloat16, 256, OPTIONS)
    report = hopper.reports()[-1]._replace(tensor_memory=1024)
    assert len(hopper._replace(gpu="sm_86").faults(report)) == 4
    assert "key_gradients falls back from tcgen05" in hopper._replace(gpu="sm_100").faults(report)
    assert TileRow("gfx1100", torch.bfloat16, 128).reports()[-1].loop_spills


def test_a_new_length_compiles_nothing():
    with compiling_for("sm_90") as launches:
        for n in (256, 1, 17, 1000):
            run_step(torch.bfloat16, 16, OPTIONS, n)
    assert len(launches) == 4 * 9
    assert len({launch.binary.hash for launch in launches}) == 6


def test_a_new_seed_rate_or_share_of_the_heads_compiles_nothing():
    q, lse = torch.empty(2, 32, 8, 16, dtype=torch.bfloat16), torch.empty(2, 8, 32)
    k, key_mask, tokens = q[:, :, :2], torch.ones(2, 32, dtype=torch.bool), torch.arange(32)
    band = Band(torch.zeros(1, 2, 32).int(), 32)
    with compiling_for("sm_90") as launches:
        for number, dropout, rows in ((0, 0.1, 1), (1, 0.5, 2), (16, 1.0, 2)):
            block = Block(k, k, key_mask, band)._replace(
                positions=Positions(*map(DeviceTable, (tokens, tokens, tokens.repeat(rows, 1)))),
                seed=torch.arange(20)[number],
                alibi_slopes=torch.ones(rows, 32),
                first_head=number,
            )
            backend.forward(q, block, Settings(0.1, 5.0, dropout=dropout), Carry(), Partial(q, lse))
    assert len({launch.binary.hash for launch in launches}) == 3


@pytest.mark.parametrize("gpu", ["sm_90", "gfx942"])
def test_rows_of_any_number_are_summed_by_one_binary_in_whole_vectors(gpu):
    with compiling_for(gpu) as launches:
        for n, sources in ((1, 1), (16, 0), (333, 7)):
            packed = torch.empty(2, n, 3, 80, dtype=torch.bfloat16)
            table = DeviceTable(torch.zeros(1 + sources, n))
            backend.sum_rows(Rows(*packed.chunk(2, 3)), Rows(*packed.chunk(2, 3)), table, None)
    [binary] = {launch.binary.hash: launch.binary for launch in launches}.values()
    assert len(launches) == 6
    assert re.search(
        r"st\.global\.v4\.b32|store_dwordx4", binary.asm.get("ptx") or binary.asm["amdgcn"]
    )


def _summary(x):
    """An argument without the addresses of its tensors."""
    if isinstance(x, tuple):
        return tuple(map(_summary, x))
    if hasattr(x, "block_shape"):
        return x.base.dtype, x.shape, x.strides, x.block_shape
    return (x.dtype, x.shape) if torch.is_tensor(x) else x


@pytest.mark.parametrize("target", ["sm_90", "sm_80"])
def test_a_warm_step_skips_tritons_dispatch_and_launches_the_same(target):
    q, lse = torch.empty(1, 64, 4, 16, dtype=torch.bfloat16), torch.empty(1, 4, 64)
    k, key_mask = q[:, :, :1], torch.ones(1, 64, dtype=torch.bool)
    block, settings = Block(k, k, key_mask, Band(torch.zeros(1, 2, 64).int(), 64)), Settings(0.1)

    def both_passes():
        backend.forward(q, block, settings, Carry(), Partial(q, lse))
        backend.Backward(Saved(q, q, lse, q, None), settings).step(block, q.dtype, last=True)
        found = [(x.binary.hash, x.programs, _summary(x.arguments)) for x in launches]
        launches.clear()
        return found

    with compiling_for(target) as launches:
        cold = both_passes()
        with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError):
            assert both_passes() == cold
        # A binary may assume a pointer's dtype and alignment.
        for out in (q, q.float(), q.new_empty(q.numel() + 1)[1:].view_as(q)):
            backend.forward(q, block, settings, Carry(), Partial(out, lse))
    assert len({x.binary.hash for x in launches if x.binary.name == "fold_keys"}) == 3


def _check_clipping():
    torch.manual_seed(0)
    for n, m, rows in ((7, 9, 1), (9000, 50, 4), (30, 9000, 4)):
        band = Band(torch.randint(m + 1, (rows, 2, n)).sort(-1).values.sort(1).values.int(), m)
        key_mask = (torch.rand(m, 4) < 0.7).T
        key_mask[0, : m // 2], key_mask[1, m // 3 :], key_mask[2] = False, False, False
        for side in (key_ranges, query_ranges):
            expected, kept = side(clip(band, key_mask)), torch.empty(4, m, dtype=torch.bool)
            clipped = torch.empty_like(expected)
            kernel = bind_clip(side(band), 4, n, m, side is query_ranges, key_mask.stride())
            kernel.start({}, mask=key_mask, kept=kept, clipped=clipped)
            assert torch.equal(kept, key_mask)
            assert torch.equal(clipped, expected)


def test_the_key_masks_kernel_clips_as_specified(interpreted):
    interpreted(_check_clipping)
