"""Masks in calls: a ring's layout and default, the ranks' check, modules and `torch.compile`."""

import gc
import multiprocessing
import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode

from cases import MASK_CASES, make_case
from oracle import assert_matches, check, dense, draw, error, expectations, mask_of, results
from ring_attention import FlashAttention, Ring, attention, masks
from ring_attention.masks.handles import resolve
from ring_attention.nn import Decoder
from ring_attention.planning.workloads import shared_prompt
from support.stand_ins import run_threads

N = 24
TREE = ["tree", [9, 4, 6, 5], [-1, 0, 0, 0]]
FIRST = ["|", ["window", 3, 0], ["first", 2]]
IMAGES = ["|", ["causal"], ["blocks", [-1] * 4 + [0] * 8 + [1] * 6 + [-1] * 6]]
FP64 = {"dtype": torch.float64}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", MASK_CASES)
def test_on_one_device(name, dtype):
    tensors, options = make_case(name, 61, dtype=dtype, dv=24)
    check(*tensors, bucket_size=16, **options)


def test_a_mask_and_the_keywords_intersect():
    check(*draw(n=N), mask=mask_of(IMAGES), window=(9, 2), cu_seqlens=[0, 7, N])
    check(*draw(n=N), mask=mask_of(["documents", [0, 11, N]]), cu_seqlens=[[0, 7, N], [0, 20, N]])
    packing = {"cu_seqlens": [0, 7, N], "kv_cu_seqlens": [0, 12, 31]}
    check(*draw(n=N, m=31), mask=mask_of(FIRST), **packing)


def test_one_mask_serves_calls_of_other_shapes():
    mask = mask_of(["|", ["window", 1, 0], ["window", 9, -6]])  # Both bands see most keys.
    for shapes in ({"heads": 1}, {"batch": 3, "d": 32}, {"batch": 0}):
        check(*draw(n=N, **shapes), mask=mask)


@pytest.mark.parametrize("count", [1, 2])
def test_it_works_whatever_mode_it_was_made_and_first_used_in(count):
    mode = torch.inference_mode() if count == 1 else torch.device("meta")
    recipe, tensors = ["&", ["|", TREE, ["first", count]], IMAGES], draw(n=N)
    with mode:
        mask = masks.tree(*TREE[1:]) | masks.first(count)
        mask &= masks.causal() | masks.blocks(IMAGES[2][1])
        ring = Ring(N, mask=mask)
        attention(*tensors, ring=ring, dropout=0.1)
    options = {"dropout": 0.1, "seed": 1}
    found = results(attention, *tensors, ring=ring, return_lse=True, **options)
    assert_matches(found, expectations(*tensors, mask=mask_of(recipe), **options))


def test_the_rings_mask_is_the_default():
    tensors = draw(n=N, **FP64)

    def on_rank(transport):
        ring = Ring(N, transport, mask=mask_of(TREE))
        assert pickle.loads(pickle.dumps(ring)).mask == ring.mask == mask_of(TREE)
        for given, meant in (
            ({}, {"mask": mask_of(TREE)}),
            ({"window": (7, 0)}, {"mask": mask_of(TREE), "window": (7, 0)}),
        ):
            out = attention(*map(ring.shard, tensors), ring=ring, **given)
            assert error(out, ring.shard(dense(*tensors, **meant)[0])) < 1e-12
        ring = Ring(N, transport, mask=mask_of(IMAGES))
        out = attention(*map(ring.shard, tensors), ring=ring, mask=mask_of(FIRST))
        assert error(out, ring.shard(dense(*tensors, mask=mask_of(FIRST))[0])) < 1e-12

    run_threads(3, on_rank)


def _positions(length, size, **options):
    return run_threads(size, lambda transport: Ring(length, transport, **options).positions)


@pytest.mark.parametrize("size", [2, 4, 7, 16])
def test_a_tree_gets_equal_work(size):
    mask = masks.tree(*shared_prompt(16384, 8, 32768))
    shards = _positions(32768, size, mask=mask)
    work = torch.stack([(mask.position_ids[held] + 1).sum() for held in shards]).double()
    assert (work / work.mean() - 1).abs().max() < 0.02
    assert max(map(len, shards)) - min(map(len, shards)) <= 2


@pytest.mark.parametrize(
    ("mask", "same_as"),
    [
        (masks.window(512, 0), {"layout": "contiguous"}),
        (masks.causal() & (masks.window(512, 0) | masks.first(4)), {"layout": "contiguous"}),
        (masks.causal(), {}),
        (masks.causal() & masks.documents([0, 3000, 4096]), {"cu_seqlens": [0, 3000, 4096]}),
    ],
)
def test_the_layout_suits_the_mask(mask, same_as):
    found, expected = _positions(4096, 4, mask=mask), _positions(4096, 4, **same_as)
    assert all(map(torch.equal, found, expected))


def test_a_window_that_is_nearly_causal_gets_equal_work():
    mask = masks.window(3000, 0)
    work = [int(mask.dense(4096)[held].sum()) for held in _positions(4096, 4, mask=mask)]
    assert max(work) < 1.02 * min(work)


def test_ranks_with_different_masks_all_raise():
    tensors = draw(n=N)

    def on_rank(transport):
        own = masks.tree([9, 4 + transport.rank, 11 - transport.rank], [-1, 0, 0])
        ring = Ring(N, transport, layout="contiguous")
        shards = [ring.shard(x) for x in tensors]
        with pytest.raises(ValueError, match=r"disagree on mask \(tree.*rank 0; tree.*rank 1"):
            attention(*shards, ring=ring, mask=own)
        with pytest.raises(ValueError, match="disagree on the ring's mask"):
            attention(*shards, ring=Ring(N, transport, layout="contiguous", mask=own))
        with pytest.raises(ValueError, match="covers 12 tokens"):
            attention(*shards, ring=ring, mask=masks.blocks([0] * (12 if ring.rank else N)))
        with pytest.raises((TypeError, ValueError), match="mask is a Tensor"):
            attention(*shards, ring=ring, mask=own.dense() if ring.rank else own)
        both = [masks.first(2), masks.causal()][:: -1 if ring.rank else 1]
        assert attention(*shards, ring=ring, mask=both[0] | both[1]).any()

    run_threads(2, on_rank)


def test_masks_that_do_not_fit_are_refused():
    tensors = draw(batch=2, n=N)
    with pytest.raises(ValueError, match="3 rows for a batch of 2"):
        attention(*tensors, mask=masks.blocks([[0] * N] * 3))
    with pytest.raises(ValueError, match="3 rows, and cu_seqlens has 2"):
        attention(*tensors, mask=masks.blocks([[0] * N] * 3), cu_seqlens=[[0, N]] * 2)
    with pytest.raises(ValueError, match="24 queries and 30 keys"):
        attention(*draw(n=N, m=30), mask=mask_of(TREE))
    with pytest.raises(ValueError, match="covers 24 tokens"):
        Ring(N + 1, mask=mask_of(TREE))
    with pytest.raises(TypeError, match="mask is a str"):
        Ring(N, mask="causal")
    with pytest.raises(ValueError, match="kv_ring has mask=first"):
        attention(*tensors, ring=Ring(N), kv_ring=Ring(N, mask=masks.first(1)))


def test_flash_attention_holds_a_mask_or_takes_one():
    tensors = draw(n=N, **FP64)
    module = FlashAttention(heads_first=False, mask=mask_of(TREE))
    assert error(module(*tensors), dense(*tensors, mask=mask_of(TREE))[0]) < 1e-12
    mask = mask_of(IMAGES)
    assert error(module(*tensors, mask=mask), dense(*tensors, mask=mask)[0]) < 1e-12


def _decoder():
    torch.manual_seed(0)
    return Decoder(11, 16, 2, 2).double(), torch.randint(11, (2, N))


def _each_completion_alone(model, tokens, lengths):
    prompt, *completions = tokens.split(lengths, dim=1)
    tails = [model(torch.cat([prompt, x], dim=1))[:, lengths[0] :] for x in completions]
    return torch.cat([model(prompt), *tails], dim=1)


def test_a_model_on_a_shared_prompt_equals_one_run_for_each_completion():
    (model, tokens), mask = _decoder(), mask_of(TREE)
    expected = _each_completion_alone(model, tokens, TREE[1])
    assert error(model(tokens, mask=mask), expected) < 1e-12

    def on_rank(transport):
        ring = Ring(N, transport, mask=mask)
        assert error(model(ring.shard(tokens), ring=ring), ring.shard(expected)) < 1e-12

    run_threads(3, on_rank)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_new_mask_does_not_recompile(backend):
    torch.compiler.reset()
    compiled, tensors = torch.compile(attention, fullgraph=True, backend=backend), draw(n=N)
    for index, recipe in enumerate((TREE, FIRST, IMAGES, ["causal"])):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = results(compiled, *tensors, mask=mask_of(recipe), return_lse=True)
        assert_matches(found, expectations(*tensors, mask=mask_of(recipe)))


def test_a_compiled_model_takes_new_trees_and_outlives_them():
    torch.compiler.reset()
    model, tokens = _decoder()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for index, lengths in enumerate(([9, 4, 11], [3, 5, 5, 5, 6])):
        parents = [-1] + [0] * (len(lengths) - 1)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            logits = compiled(tokens, ring=Ring(N, mask=masks.tree(lengths, parents)))
        both = logits, _each_completion_alone(model, tokens, lengths)
        grads = [torch.autograd.grad(x.square().sum(), model.embedding.weight)[0] for x in both]
        assert max(error(*both), error(*grads)) < 1e-12


def test_a_mask_may_be_built_inside_compiled_code():
    def attend(q, k, v, ids):
        return attention(q, k, v, mask=masks.causal() | masks.blocks(ids))

    torch.compiler.reset()
    compiled, tensors = torch.compile(attend, backend="aot_eager"), draw(n=N, **FP64)
    for index, ids in enumerate(([0] * 9 + [-1] * 15, [-1] * 3 + [4] * 21)):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            out = compiled(*tensors, torch.tensor(ids))
        mask = mask_of(["|", ["causal"], ["blocks", ids]])
        assert error(out, dense(*tensors, mask=mask)[0]) < 1e-12


class _WithItsOwnMask(torch.nn.Module):
    def forward(self, q, k, v):
        return attention(q, k, v, mask=masks.window(3, 0) | masks.first(2))


def test_a_mask_may_be_built_while_exporting_or_among_fake_tensors():
    tensors = draw(n=N, **FP64)
    program = torch.export.export(_WithItsOwnMask(), tuple(tensors)).module()
    gc.collect()
    assert error(program(*tensors), dense(*tensors, mask=mask_of(FIRST))[0]) < 1e-12
    with FakeTensorMode():
        assert _WithItsOwnMask()(*draw(n=N)).shape == tensors[0].shape


def _first_handle():
    return masks.causal()._handle.tolist()


def test_a_handle_never_means_another_mask_in_another_process():
    """An exported program holds handles as constants."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        foreign = torch.tensor(pool.apply(_first_handle))
    own = masks.first(1)
    assert resolve(own._handle) is own._rule
    with pytest.raises(RuntimeError, match="does not exist in this process"):
        resolve(foreign)
