"""The modules and the loss: a ring, under DDP or FSDP, must equal one process."""

import contextlib
import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from oracle import dense, error
from ring_attention import Ring
from ring_attention.nn import Decoder, SelfAttention, cross_entropy, next_token_labels
from ring_attention.nn.self_attention import rotate
from ring_attention.planning.layouts import LAYOUTS

VOCABULARY = 11


def make_decoder():
    torch.manual_seed(0)
    return Decoder(VOCABULARY, 32, 2, 4, kv_heads=2).double()


def complex_rotation(x, positions, base=10_000.0):
    half = x.shape[-1] // 2
    angles = torch.outer(positions.double(), base ** -(torch.arange(half).double() / half))
    turned = torch.complex(*x.double().chunk(2, -1)) * torch.exp(1j * angles)[:, None]
    return torch.cat([turned.real, turned.imag], -1)


@pytest.mark.parametrize(
    ("rotary_base", "options"),
    [(10_000.0, {}), (None, {"causal": False}), (50.0, {"window": (3, 0), "softcap": 0.5})],
)
def test_self_attention_matches_dense(rotary_base, options):
    torch.manual_seed(0)
    module = SelfAttention(10, 4, kv_heads=2, head_size=6, rotary_base=rotary_base, **options)
    x, key_mask = torch.randn(2, 13, 10).double(), torch.rand(2, 13) > 0.3
    q, k, v = module.double().to_qkv(x).view(2, 13, 8, 6).split([4, 2, 2], 2)
    if rotary_base:
        q, k = (complex_rotation(t, torch.arange(13), rotary_base) for t in (q, k))
    out, _ = dense(q, k, v, key_mask=key_mask, **{"causal": True, **options})
    assert error(module(x, key_mask=key_mask), module.to_out(out.flatten(2))) < 1e-12


def test_angles_keep_fp32_under_autocast():
    torch.manual_seed(0)
    x, positions = torch.randn(1, 64, 2, 64).bfloat16(), torch.arange(64) + 131_000
    with torch.autocast("cpu"):
        turned = rotate(x, positions, 10_000.0)
    assert turned.dtype == torch.bfloat16
    assert error(turned, complex_rotation(x, positions)) < 4e-3  # Twice bf16's rounding.


@pytest.mark.parametrize(
    ("dim", "heads", "options", "cause"),
    [
        (32, 4, {"kv_heads": 3}, "4 heads and 3 K/V heads"),
        (30, 4, {}, "dim is 30"),
        (12, 4, {}, "head size is 3"),
        (32, 4, {"rotary_base": 0}, "rotary_base is 0"),
    ],
)
def test_bad_sizes_are_refused(dim, heads, options, cause):
    with pytest.raises(ValueError, match=cause):
        SelfAttention(dim, heads, **options)


def test_a_shard_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="5 tokens"):
        SelfAttention(8, 2)(torch.ones(1, 5, 8), ring=Ring(1))


def _logits_match_one_process():
    model = make_decoder()
    tokens = torch.randint(VOCABULARY, (2, 16))
    whole, apart = model(tokens), torch.cat([model(half) for half in tokens.chunk(2, 1)], 1)
    for layout in LAYOUTS:
        for cu_seqlens, expected in ((None, whole), ([0, 8, 16], apart)):
            ring = Ring(16, layout=layout, cu_seqlens=cu_seqlens)
            assert error(ring.unshard(model(ring.shard(tokens), ring=ring)), expected) < 1e-12
    return Ring(16, layout="zigzag").positions.tolist()


def test_rotary_positions_are_the_whole_sequence(ranks):
    assert ranks.run(2, _logits_match_one_process)[0] == [0, 1, 2, 3, 12, 13, 14, 15]


def _tokens_and_labels(layout):
    tokens, ring = torch.arange(16)[None], Ring(16, layout=layout)
    return torch.cat([ring.shard(tokens), ring.shard(next_token_labels(tokens))]).T.tolist()


@pytest.mark.parametrize("size", [2, 4])
def test_each_token_is_labelled_with_the_next(ranks, size):
    for layout in LAYOUTS:
        pairs = sorted(itertools.chain(*ranks.run(size, _tokens_and_labels, layout)))
        assert pairs == [*([i, i + 1] for i in range(15)), [15, -100]]


def _gradients_match_one_process(ring_size, wrapper, seq_len=64):
    mesh = init_device_mesh("cpu", (4 // ring_size, ring_size), mesh_dim_names=("data", "ring"))
    ring, single = Ring(seq_len, mesh["ring"], layout="contiguous"), make_decoder()
    model = copy.deepcopy(single)
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
    else:
        for module in (*model.blocks, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (4,)))

    tokens = torch.randint(VOCABULARY, (4, seq_len))
    labels = next_token_labels(tokens)
    for row, count in enumerate((45, 0, 3, 20)):  # In every arrangement, one rank has no labels.
        labels[row, count:] = -100
    functional.cross_entropy(single(tokens).mT, labels).backward()

    for accumulation in (1, 2):
        model.zero_grad()
        for step, rows in enumerate(torch.arange(4).chunk(accumulation), 1):
            share = (labels[rows] != -100).sum().double() / (labels != -100).sum()
            own = rows.tensor_split(mesh["data"].size())[mesh["data"].get_local_rank()]
            waits = wrapper == "ddp" and step < accumulation
            with model.no_sync() if waits else contextlib.nullcontext():
                logits = model(ring.shard(tokens[own]), ring=ring)
                (cross_entropy(logits, ring.shard(labels[own])) * share).backward()
        for found, expected in zip(model.parameters(), single.parameters(), strict=True):
            gradient = found.grad if wrapper == "ddp" else found.grad.full_tensor()
            assert error(gradient, expected.grad) < 1e-12


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("ring_size", [1, 2, 4])
def test_gradients_match_one_process(ranks, ring_size, wrapper):
    ranks.run(4, _gradients_match_one_process, ring_size, wrapper)


def test_a_rank_without_tokens_trains_too(ranks):
    ranks.run(4, _gradients_match_one_process, 4, "ddp", seq_len=3)


def _loss_over_groups():
    torch.manual_seed(0)
    logits, labels = torch.randn(4, 9, 5).double(), torch.randint(5, (4, 9))
    mesh, rank = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "ring")), dist.get_rank()
    pair = slice(rank // 2 * 2, rank // 2 * 2 + 2)
    for group, rows in ((mesh, slice(4)), (mesh["ring"], pair), (mesh.get_group("ring"), pair)):
        loss = cross_entropy(logits[rank, None], labels[rank, None], group, ignore_index=2)
        losses = [torch.empty_like(loss) for _ in range(4)]
        dist.all_gather(losses, loss)
        expected = functional.cross_entropy(logits[rows].mT, labels[rows], ignore_index=2)
        assert error(torch.stack(losses)[rows].mean(), expected) < 1e-12


def test_loss_averages_over_the_given_group(ranks):
    ranks.run(4, _loss_over_groups)


def test_loss_alone_is_pytorchs_in_fp32():
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 9, 5).bfloat16(), torch.randint(5, (2, 9))
    expected = functional.cross_entropy(logits.double().mT, labels)
    assert error(cross_entropy(logits, labels.int()), expected) < 1e-6


def test_loss_without_labels_is_zero():
    logits = torch.ones(2, 3, 5, requires_grad=True)
    loss = cross_entropy(logits, torch.full((2, 3), -100))
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()


def test_loss_refuses_labels_that_do_not_fit():
    with pytest.raises(ValueError, match="shard the labels"):
        cross_entropy(torch.ones(2, 3, 5), torch.ones(3, 2).long())
    with pytest.raises(TypeError, match="float32"):
        cross_entropy(torch.ones(2, 3, 5), torch.ones(2, 3))
