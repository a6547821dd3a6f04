"""`Groups` against groups that are listed one token at a time."""

import itertools
import random

import pytest
import torch

from oracle import draw, error
from ring_attention import Ring, Selection, attention, masks, select_keys
from ring_attention.nn import Groups
from support.selections import covered
from support.stand_ins import run_threads


def _draw(seed):
    """A length, a group's size, documents and a key mask, for a batch of two."""
    rng = random.Random(seed)
    n, size = rng.choice((1, 3, 23, 37, 37)), rng.choice((1, 2, 4, 4))
    rows = [[0, *sorted(rng.choices(range(n + 1), k=2)), n] for _ in range(2)]
    documents = rng.choice((None, [[0, n]], rows[:1], rows))
    index = torch.arange(n)
    ends = torch.stack([index >= rng.randrange(n), index < rng.randrange(n + 1)])
    holes = torch.rand(2, n, generator=torch.Generator().manual_seed(seed)) > 0.3
    return n, size, documents, rng.choice((None, ends, ends, holes))


def _real_tokens(n, documents, key_mask):
    """For each batch row and each of its documents, its bounds and its real tokens."""
    rows = ((documents or [[0, n]]) * 2)[:2]
    return [
        [
            (range(a, b), [i for i in range(a, b) if key_mask is None or key_mask[row, i]])
            for a, b in itertools.pairwise(bounds)
        ]
        for row, bounds in enumerate(rows)
    ]


@pytest.mark.parametrize("seed", range(36))
def test_groups_are_gathered_attended_to_and_turned_into_tokens(seed):
    n, size, documents, key_mask = _draw(seed)
    ranks, overlap = 1 + seed % 3, seed % 4
    layout = ("zigzag", "striped", "contiguous", "balanced")[seed // 3 % 4]
    q, x, _ = draw(n=n, heads=2, d=3, kv_heads=1, dtype=torch.float64)
    x.requires_grad_()

    # Densely: each row's groups, who sees each, and the tokens of a query that selects them all.
    listed, up_to = [[], []], torch.zeros(2, n, n, dtype=torch.bool)
    for row, own in enumerate(_real_tokens(n, documents, key_mask)):
        for span, real in own:
            for number in range(len(real) // size):
                members = ([n] * overlap + real)[number * size :][: overlap + size]
                listed[row].append((number, members, range(members[-1], span.stop)))
            for i in span:
                up_to[row, i, [j for j in real if j <= i]] = True
    slots = max(map(len, listed))
    members, numbers = torch.full((2, slots, overlap + size), n), torch.full((2, slots), -1)
    seen = torch.zeros(2, n, slots, dtype=torch.bool)
    for row, own in enumerate(listed):
        for slot, (number, tokens, viewers) in enumerate(own):
            members[row, slot], numbers[row, slot] = torch.tensor(tokens), number
            seen[row, viewers, slot] = True
    padded = torch.cat([x, x.new_zeros(2, 1, 1, 3)], dim=1)
    gathered = padded[torch.arange(2)[:, None, None], members]
    pooled = (gathered * torch.arange(1.0, overlap + size + 1)[:, None, None]).sum(2)
    scores = torch.einsum("bihd,bjd->bihj", q, pooled[:, :, 0]).exp() * seen[:, :, None]
    out = scores / scores.sum(-1, keepdim=True).clamp(min=1e-300) @ pooled[:, None, :, 0]
    (dx,) = torch.autograd.grad(out, x, q)

    def on_rank(transport):
        ring = Ring(n, transport, layout=layout, cu_seqlens=documents)
        real = None if key_mask is None else ring.shard(key_mask)
        groups, own, queries = Groups(ring, size, real), ring.shard(x), ring.shard(q)
        assert Groups(ring, size, real).ring is groups.ring
        assert torch.equal(groups.numbers.expand(2, -1), numbers[:, groups.ring.positions])
        found = groups.gather(own, overlap)
        assert torch.equal(found, gathered[:, groups.ring.positions])
        keys = (found * torch.arange(1.0, overlap + size + 1)[:, None, None]).sum(2)
        how = {"ring": ring, "kv_ring": groups.ring, "mask": groups.mask}
        attended = attention(queries, keys, keys, scale=1, key_mask=groups.key_mask, **how)
        assert error(attended, out[:, ring.positions]) < 1e-12
        assert error(torch.autograd.grad(attended, own, queries)[0], dx[:, ring.positions]) < 1e-11

        chosen = select_keys(queries, keys, n, key_mask=groups.key_mask, **how)
        tokens = groups.tokens(chosen)
        named = covered(tokens.indices, tokens.block, n)[:, 0]
        assert torch.equal(named & up_to[:, ring.positions], up_to[:, ring.positions])
        # With values of one, a key that was named twice would show in the log-sum-exp.
        ones, how = torch.ones_like(own), {"causal": True, "key_mask": real, "ring": ring}
        _, lse = attention(0 * ones, ones, ones, selected=tokens, return_lse=True, **how)
        assert torch.equal(lse[:, 0].exp().round().long(), up_to[:, ring.positions].sum(-1))

    run_threads(ranks, on_rank)


def test_one_group_becomes_just_its_tokens():
    ring, real = Ring.alone(12), torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]])
    second = Selection(torch.ones(1, 12, 1, 1, dtype=torch.int64))
    tokens = Groups(ring, 4, real).tokens(second)
    assert (tokens.block, tokens.indices[0, [8, 9, 11], 0].tolist()) == (
        4,
        [[-1, 6], [6, -1], [6, 10]],
    )
    real[0, 7] = 0
    tokens = Groups(ring, 4, real).tokens(second, unfinished=False)
    assert (tokens.block, tokens.indices[0, 11, 0].tolist()) == (1, [6, 8, 9, 10])


def test_groups_lie_where_their_last_token_does():
    def on_rank(transport):
        ring = Ring(40, transport, layout="zigzag")
        return torch.isin(4 * Groups(ring, 4).ring.positions + 3, ring.positions).all()

    assert all(run_threads(3, on_rank))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ring: Groups(None, 4), r"Ring\.alone"),
        (lambda ring: Groups(ring, 4).gather([1]), "x is a list"),
        (lambda ring: Groups(ring, 0), "size is 0"),
        (lambda ring: Groups(ring, 4, torch.ones(1, 8)), "bools or integers"),
        (lambda ring: Groups(ring, 4, torch.ones(1, 7).bool()), "holds 8 tokens"),
        (lambda ring: Groups(ring, 4).gather(torch.ones(1, 8), -1), "overlap is -1"),
        (lambda ring: Groups(ring, 4, torch.ones(2, 8).bool()).gather(torch.ones(1, 8)), "had 2"),
        (lambda ring: Groups(ring, 4).tokens(Selection(torch.ones(1, 8, 1, 1), 2)), "block=1"),
        (lambda ring: Groups(Ring(8, mask=masks.documents([0, 3, 8])), 4), "as cu_seqlens"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(Ring.alone(8))


@pytest.mark.parametrize("way", [{"causal": True}, {"window": (2, 0)}, {"mask": masks.causal()}])
def test_a_mask_that_counts_tokens_is_refused_over_groups(way):
    ring, q = Ring.alone(8), torch.ones(1, 8, 1, 2)
    groups = Groups(ring, 4)
    pooled, rings = groups.gather(q).mean(2), {"ring": ring, "kv_ring": groups.ring}
    with pytest.raises(ValueError, match=r"mask=groups\.mask"):
        attention(q, pooled, pooled, **rings, **way)
    with pytest.raises(ValueError, match=r"mask=groups\.mask"):
        select_keys(q, pooled, 1, **rings, **way)
