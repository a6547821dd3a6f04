"""Slips around the ready-made layers and their loss: each is right, or raises on every rank."""

import copy
import logging
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from gradients import assert_same, gradients
from oracle import error
from ring_attention import Ring, attention, masks, nn
from slips import N, decoder, drawn, tokens
from support.stand_ins import run_threads

TREE = masks.tree([10, 6, 8], [-1, 0, 0])


def _step(model, ids, group=None):
    ring = Ring(ids.shape[1], group)
    logits = model(ring.shard(ids), ring=ring)
    loss = nn.cross_entropy(logits, ring.shard(nn.next_token_labels(ids)))
    loss.backward()
    return loss


def _data_and_weights():
    rank = dist.get_rank()
    with pytest.raises(ValueError, match=r"that they sharded.*DistributedSampler"):
        _step(decoder(), tokens(next(iter(DistributedSampler(range(8))))))
    _step(decoder(), tokens(next(iter(DistributedSampler(range(8), 1, 0)))))

    with pytest.raises(ValueError, match=r"disagree on the weights.*Wrap the model in DDP"):
        _step(decoder(seed=rank), tokens(0))
    for wrap in (lambda model: model, DistributedDataParallel):
        model = wrap(decoder().float())
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        _step(model, tokens(0))
        optimizer.step()
        if wrap is DistributedDataParallel:
            _step(model, tokens(1))
        else:
            with pytest.raises(ValueError, match="disagree on the weights"):
                _step(model, tokens(1))

    ring = Ring(N)
    with pytest.raises(ValueError, match="run the same layers"):
        decoder().blocks[rank](ring.shard(drawn(0).flatten(2).double()), ring=ring)


def test_ranks_with_other_batches_weights_or_layers(ranks):
    ranks.run(2, _data_and_weights)


def test_a_shard_is_never_taken_for_the_sequence():
    model = decoder()

    def on_rank(group):
        by_hand = tokens(0).chunk(2, 1)[group.rank]
        with pytest.raises(ValueError, match="chose its own layout"):
            model(by_hand, ring=Ring(N, group))
        with pytest.raises(ValueError, match="chose its own layout"):
            nn.with_halo(torch.clone, by_hand, Ring(N, group), reach=1)
        ids = (ring := Ring(N, group)).shard(tokens(0))
        x = ring.shard(drawn(0).flatten(2).double())
        for module, shard in ((model, ids), (model.blocks[0], x), (model.blocks[0].attention, x)):
            with pytest.raises(ValueError, match=r"is a shard .* Pass ring=ring"):
                module(shard)
        with pytest.raises(ValueError, match="Shift first"):
            nn.next_token_labels(ids)
        q = ring.shard(drawn(0))
        with pytest.raises(ValueError, match="cut by a Ring of another layout"):
            attention(q, q, q, causal=True, ring=Ring(N, group, layout="striped"))

    run_threads(2, on_rank)


def _tensor_parallel():
    def parallel(mesh):
        plan = {"blocks.1.feed_forward.1": ColwiseParallel(output_layouts=Replicate())}
        return parallelize_module(decoder(), mesh, plan)

    world = init_device_mesh("cpu", (4,))
    with pytest.raises(ValueError, match=r"\[0, 1, 2, 3\] are in one ring.*init_device_mesh"):
        _step(parallel(world), tokens(0))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ring", "tp"))
    q = distribute_tensor(drawn(0), mesh["tp"], [Shard(2)])
    with pytest.raises(ValueError, match="are in one ring, and so hold different tokens, but q"):
        attention(q, q, q, ring=Ring(4 * N, layout="contiguous"))

    model, alone = parallel(mesh["tp"]), decoder()
    loss = _step(model, tokens(0), mesh["ring"])
    expected = F.cross_entropy(alone(tokens(0)).mT, nn.next_token_labels(tokens(0)))
    expected.backward()
    dist.all_reduce(grad := model.embedding.weight.grad)
    assert max(error(loss, expected), error(grad / 4, alone.embedding.weight.grad)) < 1e-12


def test_a_ring_along_a_tensor_parallel_group_is_refused_with_the_mesh_that_works(ranks):
    ranks.run(4, _tensor_parallel)


def _compiled():
    torch.compiler.reset()
    model = decoder()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def loss(ids, ring):
        return nn.cross_entropy(model(ring.shard(ids), ring=ring), ring.shard(ids))

    expected = F.cross_entropy(model(tokens(0)).mT, tokens(0))
    assert error(loss(tokens(0), Ring(N)), expected) < 1e-12
    with torch.compiler.set_stance("fail_on_recompile"):
        loss(tokens(1), Ring(N, layout="striped")).backward()
        model.blocks[1].attention.to_out.weight.data += dist.get_rank()
        with pytest.raises(ValueError, match="disagree on the weights"):
            loss(tokens(2), Ring(N))

    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("tp", "ring"))
    ring = Ring(N, mesh["ring"])
    q = distribute_tensor(ring.shard(drawn(0)), mesh["tp"], [Shard(2)])
    attend = torch.compile(lambda q: attention(q, q, q, ring=ring), fullgraph=True, backend="eager")
    assert torch.equal(attend(q).to_local(), attention(q, q, q, ring=ring).to_local())


def test_the_checks_need_no_graph_break_and_no_new_graph(ranks):
    ranks.run(2, _compiled, deadline=300)


def _rings_of_two_sizes():
    group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2]])
    batches, model = [tokens(0, 17), tokens(1, 6)], decoder()
    alone = copy.deepcopy(model)
    loss = _step(DistributedDataParallel(model), batches[dist.get_rank() // 2], group)
    logits = torch.cat([alone(ids) for ids in batches], 1)
    expected = F.cross_entropy(logits.mT, torch.cat(list(map(nn.next_token_labels, batches)), 1))
    expected.backward()
    assert error(loss, expected) < 1e-12
    assert_same(gradients(model), gradients(alone))

    labels = tokens(0).masked_fill(torch.arange(N) < N - 3, -100)  # Only the last rank has any.
    ring, logits = Ring(N, layout="contiguous"), alone(tokens(0))
    loss = nn.cross_entropy(ring.shard(logits), ring.shard(labels))
    assert error(loss, F.cross_entropy(logits.mT, labels)) < 1e-12
    return loss.item()


def test_the_loss_is_the_wholes_on_every_rank_of_rings_of_any_sizes(ranks):
    assert len(set(ranks.run(3, _rings_of_two_sizes))) == 1


def _validating_alone():
    model, rank = decoder(), dist.get_rank()
    logits, labels = model(tokens(0)), tokens(1)
    advice = "torch.nn.functional.cross_entropy"
    with pytest.raises(
        ValueError, match=advice if rank == 0 else r"nn.cross_entropy\(\) on rank 0"
    ):
        nn.cross_entropy(logits, labels) if rank == 0 else _step(model, tokens(0))
    with pytest.raises((TypeError, ValueError), match="Pass token indices"):
        nn.cross_entropy(logits, labels.float() if rank else labels)

    logger = logging.getLogger(nn.loss.__name__)
    with mock.patch.object(nn.loss, "_PATIENCE", 0.05), mock.patch.object(logger, "warning") as log:
        time.sleep(rank)
        nn.cross_entropy(logits, labels)
    assert rank or advice in log.call_args.args[0]


def test_a_rank_that_takes_the_loss_alone_does_not_wait_in_silence(ranks):
    ranks.run(2, _validating_alone)


def _sum_of_ones(ring):
    ones = ring.shard(torch.ones(1, ring.seq_len, 1, 1))

    def from_state(state, x):
        out = x.cumsum(1) + (0 if state is None else state.transpose(1, 2))
        return out, out[:, -1:].transpose(1, 2)

    return [
        ring.unshard(x).flatten().tolist()
        for x in (
            nn.scan_by_heads(lambda heads, x: x.cumsum(1), [ones], ring),
            nn.scan_by_state(from_state, [ones], ring, rows=1),
            nn.with_halo(lambda x: x + F.pad(x, (0, 0, 0, 0, 1, -1)), ones, ring, reach=1),
        )
    ]


@pytest.mark.parametrize(
    "mask",
    [
        masks.causal() & masks.documents([0, 2, 4]),
        masks.causal() & masks.blocks([0, 0, 1, 1]),
        masks.tree([2, 2], [-1, -1]),
        masks.intervals([0, 0, 2, 2], [1, 2, 3, 4]),
    ],
    ids=repr,
)
def test_convolutions_and_scans_keep_a_masks_documents_apart(mask):
    found = run_threads(2, lambda group: _sum_of_ones(Ring(4, group, mask=mask)))
    assert found == [[[1, 2, 1, 2]] * 3] * 2


def test_convolutions_and_scans_refuse_branches_and_run_through_other_masks():
    for mask in (TREE, masks.causal() & masks.documents([0, 9, N]) | masks.first(1)):
        with pytest.raises(ValueError, match=r"cannot follow such a branch.*cu_seqlens"):
            _sum_of_ones(Ring(N, mask=mask))
    assert _sum_of_ones(Ring(4, cu_seqlens=[0, 2, 4])) == [[1, 2, 1, 2]] * 3
    assert _sum_of_ones(Ring(4, mask=masks.window(1, 0) | masks.first(1)))[0] == [1, 2, 3, 4]


def test_no_default_narrows_a_mask():
    ids, prefix = tokens(0), masks.causal() | masks.first(5)
    whole = decoder(causal=False)(ids, mask=prefix)
    assert error(whole, decoder()(ids)) > 0.01
    assert torch.equal(decoder()(ids, mask=prefix), whole)
    assert torch.equal(decoder()(ids, ring=Ring(N, mask=prefix)), whole)
    assert error(decoder(causal=True)(ids, mask=prefix), decoder()(ids)) < 1e-12

    packed = masks.documents([0, 9, N])  # It says nothing of seeing ahead.
    assert torch.equal(decoder()(ids, mask=packed), decoder(causal=True)(ids, mask=packed))
    for mask in (masks.window(3, 3), masks.window(3, 0) | masks.first(4)):
        with pytest.raises(ValueError, match=r"causal=False to keep .* causal=True to narrow"):
            decoder()(ids, mask=mask)
        both = (decoder(causal=causal)(ids, mask=mask) for causal in (True, False))
        assert error(*both) > 0.01


@pytest.mark.parametrize(
    "options",
    [
        {"window": (4, 0)},
        {"window": (4, 0), "rotary_base": None},
        {"mask": TREE & masks.window(4, 0)},
        {"alibi_slopes": torch.ones(2)},
    ],
)
def test_a_layer_does_not_count_distances_through_other_branches(options):
    with pytest.raises(ValueError, match="would count those of other branches"):
        decoder(**options)(tokens(0), ring=Ring(N, mask=TREE))


def test_a_window_suits_a_tree_that_it_covers_or_that_has_only_roots():
    ids = tokens(0)
    assert error(decoder(window=(N, 0))(ids, mask=TREE), decoder()(ids, mask=TREE)) < 1e-12
    model = decoder(window=(4, 0))
    apart = torch.cat([model(x) for x in ids.split([10, 14], 1)], 1)
    assert error(model(ids, mask=masks.tree([10, 14], [-1, -1])), apart) < 1e-12
