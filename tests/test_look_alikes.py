"""Right programs that resemble the slips of `test_slips.py`. None of them may be refused."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from ring_attention import Ring, attention, decode, masks, nn, scaled_dot_product_attention
from slips import N, attend, decoder, drawn, tokens


def _check(ring, x, whole=None, **options):
    """`x` must be this rank's shard of `whole`."""
    whole = drawn(0, ring.seq_len) if whole is None else whole
    out = attention(x, x, x, causal=True, ring=ring, **options)
    expected = attention(whole, whole, whole, causal=True, **options)
    torch.testing.assert_close(out, expected[:, ring.positions], equal_nan=True)


def a_whole_sequence_beside_a_live_ring(rank):
    model, ring = decoder(), Ring(N)
    shard = ring.shard(tokens(0))
    if rank == 0:
        model(tokens(1, shard.shape[1]))
        model(tokens(0))
    model(shard, ring=ring)


def hand_cut_shards_with_a_named_layout(rank):
    _check(Ring(N, layout="contiguous"), drawn(0).chunk(3, 1)[rank])
    _check(Ring(N, layout="striped"), drawn(0)[:, rank::3])
    _check(Ring(N, layout=torch.arange(N) % 3), drawn(0)[:, rank::3])


def hand_cut_shards_by_the_rings_positions(rank):
    ring = Ring(27)
    _check(ring, drawn(0, 27)[:, ring.positions])


def hand_cut_shards_whose_order_does_not_matter_or_fits(rank):
    whole = drawn(0, 36)
    x = whole.chunk(3, 1)[rank]
    expected = attention(whole, whole, whole).chunk(3, 1)[rank]
    torch.testing.assert_close(attention(x, x, x, ring=Ring(36)), expected)
    heads_first, padding = x.transpose(1, 2), torch.zeros(2, 1, 1, 12)
    out = scaled_dot_product_attention(*[heads_first] * 3, padding, ring=Ring(36))
    torch.testing.assert_close(out.transpose(1, 2), expected)
    _check(Ring(36, mask=masks.window(1, 0)), x, window=(1, 0))


def shards_cut_by_an_equal_ring(rank):
    x = Ring(33).shard(drawn(0, 33))
    _check(Ring(33), x)


def shards_cut_in_a_worker_by_its_parents_ring(rank):
    ring = Ring(39)
    with mock.patch.dict(torch.multiprocessing.current_process()._config, daemon=False):
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        (x,) = DataLoader([0], collate_fn=lambda _: ring.shard(drawn(0, 39)), **options)
    _check(ring, x)


def one_rank_shards_more_for_its_log(rank):
    for extras in (1, 100):
        ring = Ring(N)
        if rank == 1:
            ring.shard(drawn(7))
        x = ring.shard(drawn(0))
        for seed in range(extras * (rank == 2)):
            ring.shard(drawn(8 + seed))
        _check(ring, x)


def one_rank_prefetches_further_on_a_shared_ring(rank):
    ring, shards = Ring(N), []
    for step, counts in enumerate([(2, 1, 1), (1, 1, 1), (1, 1, 1), (1, 1, 1)]):
        for _ in range(counts[rank]):
            shards.append(ring.shard(drawn(len(shards))))
        _check(ring, shards[step], drawn(step))


def many_batches_sharded_ahead(rank):
    ring = Ring(N)
    shards = [ring.shard(drawn(seed)) for seed in range(-(rank == 1), 80)]
    _check(ring, shards[rank == 1])


def floats_that_differ_by_rounding_or_in_their_strides(rank):
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        whole = drawn(0).to(dtype) * (1 + 2 * rank * torch.finfo(dtype).eps)
        attend(Ring(N), whole.mT.contiguous().mT if rank else whole)
        decode(whole[:, :1], whole, whole)


def padding_that_is_not_finite(rank):
    ring, keep = Ring(N), (torch.arange(N) < N // 2).expand(2, N)
    k = ring.shard(drawn(0).masked_fill(~keep[..., None, None], [torch.nan, torch.inf][rank % 2]))
    out = attention(ring.shard(drawn(0)), k, k, key_mask=ring.shard(keep), ring=ring)
    assert out.isfinite().all()


def tensors_of_rare_kinds(rank):
    ring, x = Ring(N), drawn(0)
    for whole in (x.cfloat().conj(), x > 0, x.to(torch.float8_e4m3fn), x[:0], x.to("meta")):
        ring.shard(whole)
    assert torch.equal(torch.vmap(ring.shard)(x[None])[0], ring.shard(x))
    attend(ring)


def sharded_queries_on_whole_keys_and_the_reverse(rank):
    whole = drawn(0)
    x, expected = (ring := Ring(N)).shard(whole), attention(whole, whole, whole)
    torch.testing.assert_close(attention(x, whole, whole), ring.shard(expected))
    torch.testing.assert_close(decode(whole[:, :1], x, x), expected[:, :1])
    attention(x, x, x, ring=Ring.alone(x.shape[1]))


def unchecked_rings(rank):
    x = (ring := Ring(42, check=False)).shard(drawn(rank, 42))
    attention(x, x, x)
    decoder(seed=rank)(tokens(rank, 14), ring=ring)


def weights_that_fsdp_has_spread_over_the_ring(rank):
    model, mesh = decoder(seed=rank), init_device_mesh("cpu", (3,))
    first, second = model.blocks
    for module in (first.attention.to_qkv, first.feed_forward, second, model.embedding, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for seed in range(2):
        ring, ids = Ring(N), tokens(seed)
        ring.expect_same_weights(model.parameters())
        nn.cross_entropy(model(ring.shard(ids), ring=ring), ring.shard(ids)).backward()
        optimizer.step()


PROGRAMS = [
    a_whole_sequence_beside_a_live_ring,
    hand_cut_shards_with_a_named_layout,
    hand_cut_shards_by_the_rings_positions,
    hand_cut_shards_whose_order_does_not_matter_or_fits,
    shards_cut_by_an_equal_ring,
    shards_cut_in_a_worker_by_its_parents_ring,
    one_rank_shards_more_for_its_log,
    one_rank_prefetches_further_on_a_shared_ring,
    many_batches_sharded_ahead,
    floats_that_differ_by_rounding_or_in_their_strides,
    padding_that_is_not_finite,
    tensors_of_rare_kinds,
    sharded_queries_on_whole_keys_and_the_reverse,
    unchecked_rings,
    weights_that_fsdp_has_spread_over_the_ring,
]


def _run(program):
    program(dist.get_rank())
    Ring(0).agree("the end", {})


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_right_program_is_not_refused(ranks, program):
    ranks.leave()  # A group remembers the layouts that were asked for, and unmatched fingerprints.
    ranks.run(3, _run, program)
