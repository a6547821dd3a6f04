"""`RingAttention` and `RingTransformer`: old checkpoints, and rings against one process."""

import json
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from oracle import error
from ring_attention.compat import RingAttention, RingRotaryEmbedding, RingTransformer
from ring_attention.compat.distributed import all_gather_same_dim, all_gather_variable_dim

SHAPE = {"dim": 8, "dim_head": 4, "heads": 4, "num_grouped_query_heads": 2}
RING = {"ring_attn": True, "auto_shard_seq": True, "bucket_size": 2}


def _transformer(**options):
    torch.manual_seed(0)
    return RingTransformer(num_tokens=11, depth=2, causal=True, **SHAPE, **options).double()


def _layer(**options):
    torch.manual_seed(0)
    return RingAttention(rotary_embed=True, **SHAPE, **options).double()


def _own_batch(length):
    """Tokens and a mask with holes. The batch sizes of four ranks add up to ten."""
    torch.manual_seed(dist.get_rank())
    shape = dist.get_rank() + 1, length
    return torch.randint(11, shape), torch.rand(shape) < 0.8


def _mean_gradients(model, loss):
    """All of the weights' gradients, averaged over ranks as DDP would."""
    grads = torch.autograd.grad(loss, list(model.parameters()))
    return [torch.stack(all_gather_same_dim(grad)).mean(0) for grad in grads]


def _assert_same_step(model, plain, *inputs):
    found, true = (
        [out := m(*inputs), *_mean_gradients(m, out.sin().sum())] for m in (model, plain)
    )
    assert max(map(error, found, true)) < 1e-11


@pytest.mark.parametrize("dense", [False, True])
def test_an_old_checkpoint_gives_the_same_logits_and_loss(dense):
    saved = json.loads((Path(__file__).parent / "data/ring_transformer.json").read_text())
    model = RingTransformer(**saved["settings"], force_regular_attn=dense)
    state = {name: torch.tensor(value) for name, value in saved["state_dict"].items()}
    assert list(model.state_dict()) == list(state)
    model.load_state_dict(state, strict=True)
    tokens = torch.tensor(saved["tokens"])
    assert error(model(tokens), torch.tensor(saved["logits"])) < 2e-6
    assert model(tokens, return_loss=True).item() == pytest.approx(saved["loss"], rel=2e-6)


def test_the_layer_keeps_its_state_names():
    assert list(_layer(prenorm=False).state_dict()) == [
        "rotary_embed.inv_freq",
        "to_qkv.1.weight",
        "to_out.weight",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 3, "num_grouped_query_heads": 2}, "divisor of heads"),
        ({"ring_attn": True, "ring_seq_size": 5, "bucket_size": 2}, "multiple of bucket_size"),
        ({"auto_shard_seq": True}, "ring_attn=True"),
    ],
)
def test_bad_settings_are_assertion_errors(options, message):
    with pytest.raises(AssertionError, match=message):
        RingAttention(8, **options)


def test_lookback_is_exact_for_each_layer():
    tokens = torch.zeros(1, 12, dtype=torch.int64)
    changed = tokens.index_fill(1, torch.tensor(2), 1)
    for dense in (False, True):
        model = _transformer(max_lookback_seq_len=(1, 3), force_regular_attn=dense)
        reached = (model(tokens) != model(changed)).any(-1)[0]
        assert reached.nonzero().flatten().tolist() == [2, 3, 4, 5, 6]


def test_rotary_angles_survive_a_cast_to_bf16():
    rotary = RingRotaryEmbedding(16)
    assert torch.equal(rotary(4096), rotary.bfloat16()(4096))
    rotary.inv_freq /= 4  # As a checkpoint with stretched positions would have it.
    assert torch.equal(rotary(2)[1, :8], rotary.inv_freq.float())


def _unsharded_is_in_natural_order(**call):
    tokens = torch.arange(9)[None]
    model = _transformer(**RING, ring_seq_size=4, striped_ring_attn=True)
    assert error(model(tokens, **call), _transformer()(tokens)) < 1e-12


def test_a_striped_model_runs_unsharded(ranks):
    _unsharded_is_in_natural_order()
    ranks.run(4, _unsharded_is_in_natural_order, force_ring_reduce_off=True)


def _auto_sharded_layer():
    for shard, striped, causal in product((4, 8), (False, True), (False, True)):  # One ring or two.
        tokens, mask = _own_batch(15)
        x = torch.randn(*tokens.shape, 8, dtype=torch.float64)
        options = {"ring_seq_size": shard, "striped_ring_attn": striped, "causal": causal}
        model = _layer(**RING, **options, force_regular_attn=causal)
        plain = _layer(causal=causal, force_regular_attn=True)
        _assert_same_step(model, plain, x, mask if dist.get_rank() % 2 else None)


def test_an_auto_sharded_layer_matches_one_process(ranks):
    ranks.run(4, _auto_sharded_layer)


def _auto_sharded_transformer():
    for shard, striped in product((4, 8), (False, True)):
        lookback = {"max_lookback_seq_len": (3, None)}
        model = _transformer(**RING, **lookback, ring_seq_size=shard, striped_ring_attn=striped)
        _assert_same_step(model, _transformer(**lookback), _own_batch(14)[0])


def test_an_auto_sharded_transformer_matches_one_process(ranks):
    ranks.run(4, _auto_sharded_transformer)


def _sharded_loss():
    model, plain = _transformer(**RING, ring_seq_size=8, striped_ring_attn=True), _transformer()
    for length, masked, shifted in product((15, 16), (False, True), (False, True)):
        tokens, mask = _own_batch(length + shifted)
        mask = mask if masked else torch.ones_like(mask)
        labels = tokens.flip(1) - 1  # Some are ignored.
        given = [x.clone() for x in (tokens, mask, labels)]
        loss = model(given[0], given[1] if masked else None, None if shifted else given[2], True)
        assert all(map(torch.equal, given, (tokens, mask, labels)))

        tokens, mask, labels = (all_gather_variable_dim(x)[0] for x in given)
        labels = (tokens if shifted else labels).masked_fill(~mask, -1)
        if shifted:
            tokens, mask, labels = tokens[:, :-1], mask[:, :-1], labels[:, 1:]
        true = plain(tokens, mask, labels.masked_fill(~mask, -1))
        found = [loss, *_mean_gradients(model, loss)]
        expected = [true, *torch.autograd.grad(true, list(plain.parameters()))]
        assert max(map(error, found, expected)) < 1e-11


def test_the_sharded_loss_is_one_global_mean(ranks):
    ranks.run(4, _sharded_loss)


def _hand_sharded_transformer():
    ring, rank = divmod(dist.get_rank(), 2)
    held = [[0, 4, 1, 5], [2, 6, 3, 7]][rank]
    tokens = torch.arange(8)[None] + ring
    options = {**RING, "auto_shard_seq": False, "ring_seq_size": 4}
    model = _transformer(**options, striped_ring_attn=True)
    assert error(model(tokens[:, held], ring_size=2), _transformer()(tokens)[:, held]) < 1e-12
    assert model.rotary_emb(4, ring_size=2)[:, 0].tolist() == held
    with pytest.raises(ValueError, match="before sharding"):
        model(tokens[:, held], return_loss=True, ring_size=2)


def test_a_hand_sharded_transformer_in_two_striped_rings(ranks):
    ranks.run(4, _hand_sharded_transformer)


def _refusals():
    model, rank = _transformer(**RING, ring_seq_size=4), dist.get_rank()
    for batch, length, message in [
        (1, 8 + rank, "lengths"),
        (1, 17, "ring of 5"),
        (1, 12, "ring of 3"),
        (1 + (rank == 0), 8, "5 samples"),
    ]:
        with pytest.raises(AssertionError, match=message):
            model(torch.zeros(batch, length, dtype=torch.int64))


def test_every_rank_refuses_what_cannot_be_sharded(ranks):
    ranks.run(4, _refusals)
