"""The planner's choices, and its cost model against emulated rings."""

import statistics

import pytest

from ring_attention.masks import make_mask
from ring_attention.planning.forecast import forecast
from ring_attention.planning.layouts import deal
from ring_attention.planning.machine import Links, machine_of
from ring_attention.planning.planner import Problem, choose
from ring_attention.planning.schedule import Load
from ring_attention.planning.workloads import draw_documents

LOAD = Load(1, 32, 8, 128, 128, 2)


def _problem(tokens, ranks=8, documents=None, seed=0, load=LOAD, node_size=8, **machine):
    n = tokens * ranks
    packed = None if documents is None else (tuple(draw_documents(documents, n, seed)),)
    shards, nodes = deal("auto", n, ranks, packed), machine_of(r // node_size for r in range(ranks))
    mask = make_mask(n, n, True, (None, None), packed, None)
    return Problem(mask, shards, shards, load, nodes._replace(**machine))


def _efficiency(problem, strategy=None):
    rows = forecast(problem.mask, problem.load, problem.machine, "auto")
    return next(
        x for x in rows if x.schedule.strategy == strategy or (x.automatic and not strategy)
    ).efficiency


@pytest.mark.parametrize(
    ("tokens", "ranks", "documents", "draws", "on_nccl", "with_peer_memory"),
    [  # Emulated on an H200 whose host was within the model's range of speeds.
        (8192, 8, None, 1, 0.92, 0.93),
        (4096, 8, None, 1, 0.87, 0.82),
        (2048, 8, None, 1, 0.60, 0.64),
        (8192, 8, "long", 5, 0.85, 0.88),
        (8192, 8, "short", 5, 0.72, 0.77),
        (2048, 64, None, 1, 0.82, None),
        (8192, 64, "long", 1, 0.68, None),
        (8192, 64, "short", 3, 0.46, None),
    ],
)
def test_the_model_is_near_what_was_measured(
    tokens, ranks, documents, draws, on_nccl, with_peer_memory
):
    for copies, measured in ((False, on_nccl), (True, with_peer_memory)):
        if measured is not None:
            drawn = (
                _problem(tokens, ranks, documents, x, copy_engines=copies) for x in range(draws)
            )
            assert statistics.mean(map(_efficiency, drawn)) == pytest.approx(measured, abs=0.1)


def _efficiency_of_the_gpus(problem):
    rows = forecast(problem.mask, problem.load, problem.machine, "auto")
    row, (schedule, model) = next(x for x in rows if x.automatic), choose(problem)
    cost = model.cost("forward", schedule.forward).then(model.cost("backward", schedule.backward))
    return row.efficiency * row.seconds / cost.device


@pytest.mark.parametrize(
    ("tokens", "documents", "draws", "on_nccl", "with_peer_memory"),
    [  # The efficiencies of the GPUs' critical path in `docs/performance.md`.
        (8192, None, 1, 0.94, 0.96),
        (4096, None, 1, 0.88, 0.92),
        (2048, None, 1, 0.66, 0.61),
        (8192, "long", 5, 0.87, 0.88),
        (8192, "short", 5, 0.77, 0.77),
    ],
)
def test_the_models_gpus_are_near_what_was_measured(
    tokens, documents, draws, on_nccl, with_peer_memory
):
    for copies, measured in ((False, on_nccl), (True, with_peer_memory)):
        drawn = (_problem(tokens, 8, documents, x, copy_engines=copies) for x in range(draws))
        found = statistics.mean(map(_efficiency_of_the_gpus, drawn))
        assert found == pytest.approx(measured, abs=0.1)


def test_one_device_is_its_own_ideal():
    assert _efficiency(_problem(32768, ranks=1)) == pytest.approx(1)


@pytest.mark.parametrize("documents", [None, "short", "long"])
@pytest.mark.parametrize("tokens", [16, 2048, 2**17])
def test_the_ring_is_never_faster_than_its_quick_bound(tokens, documents):
    ring = choose(_problem(tokens, documents=documents), "ring", 1)
    assert 0 < ring.model.least_ring_seconds() <= ring.seconds


def test_a_short_shard_is_gathered_whole_since_chunks_would_only_cost_the_host():
    schedule = choose(_problem(16, ranks=4), "auto", 1).schedule
    assert schedule == ("gather", 1, ("heads", (8,)), ("heads", (8,)))


@pytest.mark.parametrize("copies", [False, True])
def test_no_chunks_are_chosen_that_only_a_quiet_host_would_keep_up_with(copies):
    schedule, model = choose(_problem(2048, copy_engines=copies))
    cost = model.cost("forward", schedule.forward).then(model.cost("backward", schedule.backward))
    assert cost.device > 1.5 * cost.host


def test_only_links_between_nodes_feel_a_slow_network():
    def seconds(head_split, node_size):
        problem = _problem(2048, ranks=16, node_size=node_size, links=Links(network=1e9))
        return choose(problem, "ring", head_split).seconds

    assert seconds(1, node_size=8) > 3 * seconds(1, node_size=16)
    assert seconds(1, node_size=8) > 3 * seconds(8, node_size=8)


@pytest.mark.parametrize(
    ("tokens", "ranks", "documents", "strategy", "head_split", "chunked_by"),
    [
        (8192, 8, None, "gather", 1, "heads"),
        (8192, 8, "short", "gather", 1, "keys"),  # Own documents hide the others' travel.
        (2**17, 8, None, "ring", 1, None),  # A gather would take much memory for a modest gain.
        (8192, 64, "short", "gather", 8, "keys"),  # Keys then cross the network once for each node.
        (8192, 64, "long", "gather", 8, "keys"),
        (2048, 64, None, "gather", 8, "keys"),  # A busy host would not keep up with a ring's steps.
        (8192, 64, None, "ring", 8, None),
        (2**17, 64, None, "ring", 1, None),
    ],
)
def test_what_auto_chooses(tokens, ranks, documents, strategy, head_split, chunked_by):
    found = choose(_problem(tokens, ranks, documents)).schedule
    assert (found.strategy, found.head_split) == (strategy, head_split)
    assert (found.backward and found.backward.by) == chunked_by


@pytest.mark.parametrize(
    ("heads", "kv_heads", "node_size", "head_split"),
    [(32, 8, 4, 4), (12, 12, 8, 4), (32, 4, 8, 8), (7, 1, 8, 1), (32, 8, 1, 1)],
)
def test_a_head_split_fits_the_heads_and_the_nodes(heads, kv_heads, node_size, head_split):
    load = LOAD._replace(heads=heads, kv_heads=kv_heads)
    problem = _problem(8192, 64, "short", load=load, node_size=node_size)
    assert choose(problem).schedule.head_split in (head_split, min(head_split, kv_heads))
    assert (choose(problem).schedule.head_split > 1) == (head_split > 1)


def test_auto_splits_no_heads_where_the_hosts_carry_the_messages():
    assert choose(_problem(2048, 64, on_host=True)).schedule.head_split == 1


def test_long_shards_do_not_pay_for_nccls_sms_all_the_time():
    assert _efficiency(_problem(2**17), "ring") > 0.96
