"""The halo, the scans and the sum over a ring, against whole documents in one process."""

from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from gradients import assert_same, mean_over_ranks
from ring_attention import Ring, nn
from rings import LAYOUTS, make_ring

# Each is a length, and the documents of two rows.
SEQUENCES = [
    (29, None),
    (29, [[0, 9, 10, 29], [0, 2, 29, 29]]),
    (29, [0, 14, 29]),
    (2, None),
    (83, [[0, 9, 10, 60, 83], [0, 20, 24, 77, 83]]),  # Its runs are longer than the halo.
]


def _convolve(weight, x):
    padded = F.pad(x.mT, (2 * (weight.shape[2] - 1), 0))
    return F.conv1d(padded, weight, dilation=2).mT.tanh()


def _scan(decay, heads, x, gate):
    gate = gate.repeat_interleave(x.shape[2] // gate.shape[2], 2)
    states = [torch.zeros_like(x[:, 0])]
    for token in range(x.shape[1]):
        states.append(states[-1] * decay[heads, None] * gate[:, token] + x[:, token])
    return torch.stack(states[1:], 1)


def _delta_rule(decay, state, v, k):
    k = F.normalize(k, dim=-1).repeat_interleave(v.shape[2] // k.shape[2], 2)
    if state is None:
        state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3])
    outs = []
    for value, key in zip(v[..., None, :].unbind(1), k[..., None].unbind(1), strict=True):
        state = decay[:, None, None] * state + key @ (value - key.mT @ state) / 2
        outs.append(state.sum(2))
    return torch.stack(outs, 1), state


def _by_document(function, inputs, documents):
    rows = torch.tensor(documents or [0, inputs[0].shape[1]]).expand(2, -1).tolist()
    return torch.cat(
        [
            torch.cat(
                [function(*(x[row, None, a:b] for x in inputs)) for a, b in spans if a < b], 1
            )
            for row, spans in enumerate(map(pairwise, rows))
        ]
    )


def _compare(alone, on_ring, weight, sizes):
    for length, documents in SEQUENCES:
        inputs = [torch.randn(2, length, *size).double().requires_grad_() for size in sizes]
        leaves = [weight, *inputs]
        out = _by_document(alone, inputs, documents)
        upstream = torch.randn_like(out)
        expected = dict(enumerate([out.detach(), *torch.autograd.grad(out, leaves, upstream)]))
        for layout in LAYOUTS:
            ring = make_ring(length, layout, cu_seqlens=documents)
            out = ring.unshard(on_ring([ring.shard(x) for x in inputs], ring))
            found = [out.detach(), *torch.autograd.grad(out, leaves, upstream)]
            assert_same(
                mean_over_ranks(dict(enumerate(x.contiguous() for x in found))), expected, 1e-12
            )


def _halo():
    torch.manual_seed(0)
    weight = torch.randn(3, 2, 4).double().requires_grad_()
    convolve = partial(_convolve, weight)
    _compare(convolve, lambda xs, ring: nn.with_halo(convolve, *xs, ring, 6), weight, [(2,)])


def _scans():
    torch.manual_seed(0)
    for heads, groups in ((6, 3), (8, 2), (2, 1)):  # Groups that ranks share, and too few heads.
        decay = torch.rand(heads).double().requires_grad_()
        scan = partial(_scan, decay)
        on_ring = partial(nn.scan_by_heads, scan)
        _compare(partial(scan, slice(None)), on_ring, decay, [(heads, 2), (groups, 2)])


def _states():
    torch.manual_seed(0)
    decay = (1 - torch.rand(2).double() / 9).requires_grad_()  # A state outlasts several runs.
    scan = partial(_delta_rule, decay)
    on_ring = partial(nn.scan_by_state, scan, rows=3)
    _compare(lambda *xs: scan(None, *xs)[0], on_ring, decay, [(2, 4), (1, 3)])


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("case", [_halo, _scans, _states])
def test_matches_whole_documents(ranks, case, size):
    ranks.run(size, case)


def _shares_of_the_work():
    ring, seen = Ring(600, layout="zigzag"), []

    def note(x):
        seen.append(x.shape[1:])
        return x

    x = ring.shard(torch.randn(1, 600, 6))
    nn.with_halo(note, x, ring, 3)
    nn.scan_by_heads(lambda _, x: note(x), [x], ring)
    nn.scan_by_state(lambda state, x: (note(x), state), [x[..., None]], ring, 2)
    return seen


def test_no_rank_gets_the_whole_sequence_at_full_width(ranks):
    for edges, shard, scan, *runs in ranks.run(3, _shares_of_the_work):
        assert edges in ((6, 6), (12, 6))
        assert shard == (200, 6)
        assert scan == (600, 2)
        assert runs in ([(100, 6, 3)] * 2, [(200, 6, 3)])


def _sum():
    x = torch.tensor(dist.get_rank() + 1.0, requires_grad=True)
    total = nn.sum_over_ring(x * x, Ring(3))
    (total * x.detach()).backward()
    return total.item(), x.grad.item()


def test_a_sum_and_its_gradient_cover_all_ranks(ranks):
    assert ranks.run(3, _sum) == [(14, 12), (14, 24), (14, 36)]


def _unchanged(state, x):
    return x, state


def _faults():
    ring, last = Ring(9), dist.get_rank() == 2
    x = ring.shard(torch.ones(1, 9, 4))
    for call, message in (
        (lambda: nn.with_halo(torch.clone, x, ring, 2 + last), "reach"),
        (lambda: nn.with_halo(torch.clone, x, ring, 2 - 3 * last), "reach is -1"),
        (lambda: nn.with_halo(torch.clone, x[:, last:], ring, 2), "this rank's shard"),
        (lambda: nn.scan_by_heads(None, [x, x[..., : 2 + last]], ring), "divisor"),
        (lambda: nn.scan_by_heads(None, [x[..., : 2 + last]], ring), "other sizes"),
        (lambda: nn.scan_by_state(None, [x], ring, 2), "heads, width"),
        (lambda: nn.scan_by_state(_unchanged, [x[..., None]], ring, 1 - last), "rows is 0"),
        (lambda: nn.scan_by_state(_unchanged, [x[..., None]], ring, 1 + last), "other sizes"),
        (lambda: nn.sum_over_ring(x.clone().requires_grad_(last), ring), "gradients"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert nn.sum_over_ring(torch.ones(()), ring) == 3


def test_one_ranks_fault_raises_on_all(ranks):
    ranks.run(3, _faults)


def test_a_halo_trains_after_inference_mode():
    ring = Ring(8, cu_seqlens=[0, 3, 8])
    x = ring.shard(torch.randn(1, 8, 2)).requires_grad_()
    with torch.inference_mode():
        nn.with_halo(lambda x: 2 * x, x, ring, 2)
    nn.with_halo(lambda x: 2 * x, x, ring, 2).sum().backward()
    assert (x.grad == 2).all()
