"""Selecting and attending over a sharded cache give the last rows of the whole sequence's."""

import pytest
import torch

from oracle import draw, error
from ring_attention import (
    Latent,
    Selection,
    attention,
    decode,
    masks,
    select_cached_keys,
    select_keys,
)
from sparse_cases import draw_layer
from support.selections import draw_indices
from support.stand_ins import run_threads

N = 45
X = draw_layer(N, kv_heads=2, index=(2, 4), dtype=torch.float64)
OWNERS = torch.randint(3, (N,), generator=torch.Generator().manual_seed(0))  # Rank 3 has no key.


def _own(rank, x, fill=torch.nan):
    """A rank's keys, and then two empty slots."""
    own = x[:, rank == OWNERS]
    return own if rank == 3 else torch.cat([own, torch.full_like(x[:, :2], fill)], dim=1)


@pytest.mark.parametrize(
    ("ranks", "queries", "scoring", "always", "window", "latent"),
    [
        (1, 1, {}, None, None, Latent(6, X["key_up"], X["value_up"])),
        (4, 1, {}, None, None, Latent(6, X["key_up"], X["value_up"])),
        (4, 3, {"block": 4, "per_head": True, "activation": None}, (0, 0), None, None),
        (4, N, {"block": 3}, (3, 0), (17, 0), None),
    ],
)
def test_decoding_matches_the_whole_sequence(ranks, queries, scoring, always, window, latent):
    q, v = X["q"] if latent else draw(n=N, d=8, dtype=torch.float64)[0], X["k"].flip(3)
    how = {"causal": True, "window": window, "key_mask": X["key_mask"]}
    forced, indexer = always and masks.window(*always), (X["index_q"], X["index_k"], 3)
    whole = select_keys(*indexer, weights=X["weights"], always=forced, **scoring, **how)
    wild = Selection(draw_indices((2, N, 2, 9), N), whole.block)
    last = slice(N - queries, N)

    def on_rank(transport):
        def own(x, *fill):
            return x if ranks == 1 else _own(transport.rank, x, *fill)

        cache = {"group": transport, "window": window, "key_mask": own(X["key_mask"], False)}
        positions = own(torch.arange(N).expand(2, -1), 2**30)
        cache["key_positions"] = positions if always else positions[0]
        cache["query_positions"] = torch.arange(N)[last]
        index_q, weights = X["index_q"][:, last], X["weights"][:, last]
        chosen = select_cached_keys(
            index_q, own(X["index_k"]), 3, weights=weights, always=always, **scoring, **cache
        )
        assert torch.equal(chosen.indices, whole.indices[:, last])
        for all_rows, rows in (
            (whole, chosen),
            (wild, Selection(wild.indices[:, last], wild.block)),
        ):
            more = {"sinks": X["sinks"], "softcap": 3, "return_lse": True}
            out, lse = attention(q, X["k"], latent or v, selected=all_rows, **more, **how)
            found = decode(
                q[:, last], own(X["k"]), latent or own(v), selected=rows, **more, **cache
            )
            assert error(found[0], out[:, last]) < 1e-12
            assert error(found[1], lse[..., last]) < 1e-12

    run_threads(ranks, on_rank)


def test_dense_decoding_returns_its_log_sum_exp():
    q, k, v = draw(n=2, m=N, kv_heads=2, dtype=torch.float64)
    _, exact = attention(q, k, v, return_lse=True)

    def on_rank(transport):
        own = transport.rank == OWNERS
        return decode(q, k[:, own], v[:, own], group=transport, return_lse=True)[1]

    assert all(error(lse, exact) < 1e-12 for lse in run_threads(4, on_rank))


def test_bad_input_is_refused():
    q, k, v = draw(1, 1, m=3)
    chosen, query = Selection(torch.zeros(1, 1, 1, 1, dtype=torch.int64)), torch.tensor([2])
    with pytest.raises(ValueError, match="names keys by position"):
        decode(q, k, v, selected=chosen)
    with pytest.raises(ValueError, match="smaller top_k"):
        select_cached_keys(q, k, 10**9, query_positions=query, key_positions=torch.arange(3))
    for keys in (torch.tensor([0, 0, 1]), torch.tensor([-1, 0, 1])):
        with pytest.raises(ValueError, match="repeat, are negative"):
            decode(q, k, v, selected=chosen, query_positions=query, key_positions=keys)
        with pytest.raises(ValueError, match="repeat, are negative"):
            select_cached_keys(q, k, 1, query_positions=query, key_positions=keys)


def test_ranks_must_have_the_same_selection():
    q, k, v = draw(1, 1, m=1)

    def on_rank(transport):
        own = torch.tensor([transport.rank])
        places = {"query_positions": torch.tensor([2]), "key_positions": own}
        with pytest.raises(ValueError, match=r"decode\(\)'s selected"):
            decode(q, k, v, selected=Selection(own.view(1, 1, 1, 1)), group=transport, **places)

    run_threads(2, on_rank)
