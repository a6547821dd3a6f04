"""Real rings of processes on gloo, against float64."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from cases import CASES, MASK_CASES, MODIFIED_CASES, make_case
from oracle import check_ring, dense, draw, error
from ring_attention import Ring, attention
from rings import CHUNKS, LAYOUTS, STRATEGIES, check_cases, check_delayed, chunked, make_ring

FP64 = {"dtype": torch.float64}
SPREADS = ({"strategy": "ring"}, {"strategy": "gather"}, {"head_split": 2})


# Tests are ordered by the size of the ring, since changing it costs a new process group.
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_every_option_in_every_layout_and_strategy(ranks, size, layout):
    for strategy in STRATEGIES:
        ranks.run(size, check_cases, [*CASES, *MASK_CASES], layout, 37, FP64, strategy=strategy)


def _in_chunks(layout):
    names = [*CASES, *MASK_CASES, *MODIFIED_CASES]
    for index, by in enumerate(CHUNKS):  # The layouts share out every case in every kind of chunk.
        own = names[(index + LAYOUTS.index(layout)) % 4 :: 4]
        with chunked(by):
            check_cases(own, layout, 37, FP64, strategy="gather")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_option_in_chunks_of_heads_and_of_keys(ranks, layout):
    ranks.run(4, _in_chunks, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_option_with_a_head_split(ranks, layout):
    names = [name for name in CASES | MASK_CASES if name != "one kv head"]
    like = {**FP64, "kv_heads": 2, "dv": 8}
    ranks.run(4, check_cases, names[::2], layout, 37, like, head_split=2, strategy="ring")
    ranks.run(4, check_cases, names[1::2], layout, 37, like, head_split=2, strategy="gather")
    ranks.run(4, check_cases, ["everything"], layout, 37, {**like, "kv_heads": 4}, head_split=4)


@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(4, 1, 2), (4, 2, 4), (12, 6, 4)])
def test_a_head_split_may_exceed_the_kv_heads_or_not_divide_them(ranks, heads, kv_heads, width):
    like = {**FP64, "heads": heads, "kv_heads": kv_heads}
    names = ["holes", "documents", *(["modified everything"] * (heads == 4))]
    ranks.run(4, check_cases, names, "zigzag", 37, like, head_split=width)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dropout_and_alibi_ignore_the_layout(ranks, layout):
    for spread in SPREADS:
        ranks.run(4, check_cases, list(MODIFIED_CASES), layout, 37, FP64, **spread)


def test_late_transfers_and_late_kernels_change_nothing(ranks):
    ranks.run(4, check_delayed, 37, FP64)


def test_bf16(ranks):
    ranks.run(4, check_cases, ["holes", "documents"], "auto", 61, {"dtype": torch.bfloat16})


def _short_sequences():
    for n in (0, 1, 2, 3):
        for layout in LAYOUTS:
            for spread in SPREADS:
                check_ring(make_ring(n, layout, **spread), *draw(n=n, **FP64), causal=True)


def test_sequences_shorter_than_the_ring(ranks):
    ranks.run(4, _short_sequences)


def _empty_sides():
    for spread in SPREADS:
        check_ring(Ring(9, **spread), *draw(batch=0, n=9, **FP64), causal=True)
        check_ring(Ring(9, **spread), *draw(n=9, m=0, **FP64), kv_ring=Ring(0))
        check_ring(Ring(0, **spread), *draw(n=0, m=9, **FP64), kv_ring=Ring(9))


def test_an_empty_batch_or_no_queries_or_no_keys(ranks):
    ranks.run(4, _empty_sides)


def _cross_layouts():
    for strategy in STRATEGIES:
        ring, kv_ring = Ring(21, layout="striped", strategy=strategy), make_ring(50, "owners")
        check_ring(ring, *draw(n=21, m=50, **FP64), kv_ring=kv_ring, window=(9, 4))


def test_queries_and_keys_may_have_different_layouts(ranks):
    ranks.run(4, _cross_layouts)


def _uneven_shards():
    q, k, v = draw(1, 2999, heads=1, d=4)
    ring = Ring(2999)
    out = ring.unshard(attention(*map(ring.shard, (q, k, v)), causal=True, ring=ring))
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(x.double().transpose(1, 2) for x in (q, k, v)), is_causal=True
    ).transpose(1, 2)
    assert error(out, exact) < 1e-5
    by_hand = [x.split([750, 750, 750, 749], dim=1)[ring.rank] for x in (q, k, v, exact)]
    out = attention(*by_hand[:3], causal=True, ring=Ring(2999, layout="contiguous"))
    assert error(out, by_hand[3]) < 1e-5


def test_uneven_shards_made_by_the_ring_or_by_hand(ranks):
    ranks.run(4, _uneven_shards)


def _empty_rows():
    tensors, options = make_case("padding", 64)
    found = check_ring(Ring(64), *tensors, **options)
    for sample, rows in ((0, slice(40)), (2, slice(64))):
        assert (found["lse"][sample, :, rows] == -torch.inf).all()
        assert not any(found[name][sample, rows].any() for name in ("out", "dq", "dk", "dv"))


def test_a_query_that_sees_no_key_gives_zeros(ranks):
    ranks.run(4, _empty_rows)


def _documents_of_the_ring():
    tensors, lengths = draw(batch=1), [5, 27, 1, 31]
    ring = Ring(64, cu_seqlens=[0, 5, 32, 33, 64])
    out = ring.unshard(attention(*map(ring.shard, tensors), causal=True, ring=ring))
    documents = zip(*(x.double().split(lengths, dim=1) for x in tensors), strict=True)
    assert error(out, torch.cat([dense(*qkv, causal=True)[0] for qkv in documents], 1)) < 1e-5


def test_the_rings_documents_are_the_default(ranks):
    ranks.run(4, _documents_of_the_ring)


def _sub_groups():
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "ring"))
    rank = dist.get_rank()
    for given, group, seed in [
        (groups[rank % 2], groups[rank % 2], rank % 2),
        (mesh["ring"], mesh.get_group("ring"), rank // 2),
    ]:
        for spread in SPREADS:
            ring = Ring(30 + seed, given, **spread)
            assert (ring.rank, ring.size) == (group.rank(), 2)
            check_ring(ring, *draw(n=30 + seed, seed=seed, **FP64), group=group, causal=True)
    with pytest.raises(ValueError, match="2-D DeviceMesh"):
        Ring(8, mesh)


def test_rings_on_subgroups_and_on_a_mesh(ranks):
    ranks.run(4, _sub_groups)


def _refusals():
    q = torch.zeros(1, 2, 4, 8)
    with pytest.raises(ValueError, match="head_split is 4, which does not divide q's 2 heads"):
        attention(q[:, :, :2], q[:, :, :2], q[:, :, :2], ring=Ring(8, head_split=4))
    with pytest.raises(ValueError, match="head_split is 3"):
        Ring(8, head_split=3)
    with pytest.raises(ValueError, match="strategy='all' is unknown"):
        Ring(8, strategy="all")
    with pytest.raises(ValueError, match="kv_ring has strategy='gather'"):
        attention(q, q, q, ring=Ring(8), kv_ring=Ring(8, strategy="gather"))
    with pytest.raises(ValueError, match=r"q has 2 tokens, but rank \d holds 4"):
        attention(q, q, q, ring=Ring(16))
    check_ring(Ring(8), *draw(n=8))  # The group is still usable.


def test_bad_options_are_refused_and_the_group_stays_usable(ranks):
    ranks.run(4, _refusals)


def _longer_shards():
    for n in (128, 256):
        for layout in ("contiguous", "zigzag", "striped"):
            check_cases(["full", "causal"], layout, n, {"batch": 1})


@pytest.mark.parametrize("size", [3, 2])
def test_longer_shards(ranks, size):
    ranks.run(size, _longer_shards)


def _any_strides():
    views = [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: torch.stack([x, x, x], dim=2)[:, :, 1],
        lambda x: torch.cat([x, x], dim=1)[:, x.shape[1] :],
        lambda x: x.mT.contiguous().mT,
        lambda x: x.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1),
    ]
    for batch in (1, 2):
        for spread in SPREADS:
            ring, whole = Ring(64, **spread), draw(batch)
            check_ring(ring, *whole, causal=True)

            def run(view, ring=ring, whole=whole):
                leaves = [view(ring.shard(x)).requires_grad_() for x in whole]
                out = attention(*leaves, causal=True, ring=ring)
                grads = torch.autograd.grad(out, leaves, view(ring.shard(whole[0])))
                assert all(map(torch.equal, leaves, map(ring.shard, whole)))
                assert all(x.is_contiguous() for x in (out, *grads))
                return out, *grads

            plain = run(torch.clone)
            for view in views:
                assert max(map(error, run(view), plain)) < 1e-6


def test_any_strides_give_the_same_contiguous_results(ranks):
    ranks.run(2, _any_strides)


def _other_value_size():
    for kv_heads in (2, 1):
        check_ring(Ring(64), *draw(heads=8, kv_heads=kv_heads, d=192, dv=128), causal=True)


def test_values_may_have_another_head_size(ranks):
    ranks.run(2, _other_value_size)
