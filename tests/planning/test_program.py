"""Seeded properties of lowered programs: their messages pair up, and no slot is used twice."""

import itertools
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ring_attention import masks
from ring_attention.masks import make_mask
from ring_attention.masks.rules import bind
from ring_attention.planning import program as ir
from ring_attention.planning.cost import make_load
from ring_attention.planning.fabric import Fabric, fabric_of
from ring_attention.planning.hardware import Hardware
from ring_attention.planning.layouts import deal
from ring_attention.planning.planner import plan_rank
from ring_attention.planning.program_builder import Target
from ring_attention.planning.program_lowering import lower_backward, lower_forward
from ring_kernels.band import visible_pairs
from rings import preferring_waves
from support.mask_recipes import build_mask, draw_recipe


def lower(lowering, size, length, layout="zigzag", strategy="ring", **options):
    """Every rank's program, for 32 heads on 8 of 128 in 16 bits."""
    window, documents = options.get("window", (None, 0)), options.get("documents")
    mask = make_mask(length, length, False, window, documents, None)
    if "mask" in options:
        mask = bind(options["mask"]._rule, mask)
    positions = deal(layout, length, size, documents)
    rows = ir.row_bytes(1, 8, 128, 128, 2, options.get("masked", False))
    fabric = options.get("fabric") or (Fabric(size) if options.get("on_gpu", True) else None)
    how = {"head_split": 1, "strategy": strategy, "load": make_load(1, 32, 8, 128, 128, 2)}
    flops = options.get("pair_flops", how["load"].pair_flops)
    plans = [
        plan_rank(mask, positions, positions, rank=r, fabric=fabric, **how) for r in range(size)
    ]
    machines = (
        fabric and fabric._replace(width=plans[0].width),
        flops,
        options.get("hardware", Hardware()),
    )
    return [lowering(plan, Target(r, size, rows, *machines)) for r, plan in enumerate(plans)]


def flat(program, kind=object):
    return [x for turn in program.turns for x in turn.instructions if isinstance(x, kind)]


@st.composite
def rings(draw, peer_memory=False, strategies=("ring", "gather")):
    length = draw(st.integers(1, 90))
    cuts = sorted(draw(st.lists(st.integers(0, length), max_size=4)))
    side = st.none() | st.integers(-3, 30)
    shown = {"window": (draw(side), draw(side)), "documents": ((0, *cuts, length),)}
    if draw(st.booleans()):
        recipe = draw_recipe(random.Random(draw(st.integers(0, 999))), length, length, 1, parts=4)
        shown = {"window": (None, None), "mask": build_mask(recipe)}
    size = draw(st.sampled_from([2, 3, 4, 5, 8, 12]))
    if peer_memory:
        shown |= {
            "fabric": Fabric(size).with_peer_memory(),
            "hardware": Hardware(batch_seconds=4e-6),
        }
    return lower(
        draw(st.sampled_from([lower_forward, lower_backward])),
        size,
        length,
        draw(st.sampled_from(["contiguous", "striped", "zigzag", "balanced"])),
        draw(st.sampled_from(strategies)),
        **shown,
        masked=draw(st.booleans()),
        on_gpu=draw(st.booleans()),
        pair_flops=draw(
            st.sampled_from([1, 10**11])
        ),  # The slower kernels outlast their transfers.
    )


@settings(max_examples=100)
@given(rings())
def test_a_peer_gets_one_message_a_turn_and_expects_it_then(programs):
    sent, expected = Counter(), Counter()
    for rank, program in enumerate(programs):
        for index, turn in enumerate(program.turns):
            posts = [x for x in turn.instructions if isinstance(x, ir.Post)]
            assert len(posts) <= 1
            # Step 0 of a backward pass has two turns. The first only fetches step 1's block.
            for sends, receives, *_ in posts:
                assert len({peer for peer, _ in sends}) == len(sends)
                assert len({peer for peer, _ in receives}) == len(receives)
                sent.update((turn.step, rank, peer, x.rows, x.row_bytes) for peer, x in sends)
                expected.update(
                    (turn.step, peer, rank, x.rows, x.row_bytes) for peer, x in receives
                )
            assert index == 0 or turn.step == 0 or turn.step > program.turns[index - 1].step
    assert sent == expected


def _accesses(instruction):
    """The regions that `instruction` reads, and those that it writes."""
    match instruction:
        case ir.Launch(keys=keys, sums=sums, add=add):
            return [keys, sums if add else None], [sums]
        case ir.Post(sends, receives):
            return [x.region for x in sends], [x.region for x in receives]
        case ir.Pack(target=target) | ir.Zero(target):
            return [], [target]
        case ir.Join(sources, target):
            return sources, [target]
        case ir.Sum(source, target):
            return [source], [target]
        case ir.Add(source, target):
            return [source, target], [target]
        case ir.Finish(sums=sums):
            return [sums], []
    return [], []


def check_slots(program):
    def rows(regions):
        spans = [x for x in regions if isinstance(x, ir.Region)]
        ends = [*program.offsets[1:], program.workspace_bytes]
        for slot, first, count, row_bytes in spans:
            assert first >= 0
            assert program.offsets[slot] + (first + count) * row_bytes <= ends[slot]
        return {(x.slot, row) for x in spans for row in range(x.first, x.first + x.rows)}

    defined, leaving, arriving, checks = set(), set(), set(), 0
    for instruction in flat(program):
        read, written = map(rows, _accesses(instruction))
        assert read <= defined, f"{instruction} reads what nothing wrote"
        assert not (read | written) & arriving, f"{instruction} meets a message that is arriving"
        assert not written & leaving, f"{instruction} overwrites a message that is leaving"
        defined |= written
        checks += isinstance(instruction, ir.AwaitCheck)
        if isinstance(instruction, ir.Post):
            assert checks == 1
            assert not read & written
            leaving, arriving = leaving | read, arriving | written
        elif isinstance(instruction, ir.AwaitExchange):
            leaving, arriving = set(), set()
    assert (checks, leaving, arriving) == (1, set(), set())
    assert [x.last for x in flat(program, ir.Launch)] == [
        index == program.launches - 1 for index in range(program.launches)
    ]


@settings(max_examples=100)
@given(rings())
def test_nothing_touches_a_message_in_flight(programs):
    for program in programs:
        check_slots(program)


@settings(max_examples=40)
@given(rings(peer_memory=True))
def test_the_batches_of_an_exchange_add_up_to_the_messages_that_peers_expect(programs):
    _check_copies(programs)


@settings(max_examples=60)
@given(st.data())
def test_waves_pair_up_and_touch_no_message_in_flight(data):
    with preferring_waves():
        programs = data.draw(rings(peer_memory=True, strategies=["auto"]))
    _check_copies(programs)
    for post in (post for program in programs for post in program.posts()):
        for parcels in (post.sends, post.receives):
            assert len({peer for peer, _ in parcels}) == len(parcels)


def test_waves_take_one_launch_each_and_their_gradients_one_sum():
    options = {"window": (None, None), "fabric": Fabric(8).with_peer_memory()}
    with preferring_waves():
        forward, backward = (
            lower(lowering, 8, 8 * 1024, "contiguous", "auto", **options)[3]
            for lowering in (lower_forward, lower_backward)
        )
    launches = [(x.band.keys // 1024, x.spare_sms) for x in flat(forward, ir.Launch)]
    assert launches == [(1, 0), (2, 0), (3, 0), (2, 0)]
    assert [type(x) for x in flat(backward, (ir.Sum, ir.Add))] == [ir.Sum, ir.Add]


def _check_copies(programs):
    sent, expected = Counter(), Counter()
    for rank, program in enumerate(programs):
        check_slots(program)
        for post in program.posts():
            assert not (post.batch and post.receives)
            sent += {(post.exchange, rank, peer): x.nbytes for peer, x in post.sends}
            expected += {(post.exchange, peer, rank): x.nbytes for peer, x in post.receives}
    assert sent == expected
    assert len({program.exchanges for program in programs}) == 1


@pytest.mark.parametrize("strategy", ["ring", "gather"])
@pytest.mark.parametrize(
    ("tokens", "node_size", "nccl_node_size", "documents"),
    [
        (2048, 4, 4, None),
        (2048, 4, 1, None),  # Ranks that share a GPU are different nodes to NCCL.
        (2**16, 4, 4, None),
        (2**15, 2, 2, None),
        (8192, 4, 4, ((0, 900, 9000, 2**15),)),
    ],
)
def test_peer_memory_cuts_the_forward_pass_as_nccl_does(
    strategy, tokens, node_size, nccl_node_size, documents
):
    """That gives both the same bits. Only messages to other nodes then really take SMs."""

    def launches(fabric):
        options = {"fabric": fabric, "documents": documents}
        programs = lower(lower_forward, 4, 4 * tokens, "auto", strategy, **options)
        return [x for program in programs for x in flat(program, ir.Launch)]

    nodes, nccl_nodes = (fabric_of(r // x for r in range(4)) for x in (node_size, nccl_node_size))
    on_nccl = launches(nccl_nodes)
    on_peers = launches(nodes._replace(copy_engines=True, replaces=nccl_nodes))
    for theirs, ours in zip(on_nccl, on_peers, strict=True):
        assert (ours.keys, ours.spare_sms) == (theirs.keys, theirs.spare_sms)
        assert ours.band.ranges.equal(theirs.band.ranges)
    assert any(x.spare_sms for x in on_nccl)
    assert any(x.spare_sms > x.borrowed_sms for x in on_peers) == (node_size < 4)


def test_that_check_notices_a_missing_wait():
    program = lower(lower_forward, 4, 64)[1]
    turns = [
        turn._replace(
            instructions=[x for x in turn.instructions if type(x) is not ir.AwaitExchange]
        )
        for turn in program.turns
    ]
    with pytest.raises(AssertionError, match="arriving"):
        check_slots(program._replace(turns=turns))


@pytest.mark.parametrize(
    ("strategy", "forward", "backward"),
    [("ring", [4] * 7 + [0], [4, 4, *[8] * 5, 4, 4]), ("gather", [28, 0], [28, 0, 28])],
)
def test_a_launch_spares_the_sms_that_nccl_takes(strategy, forward, backward):
    for lowering, expected in ((lower_forward, forward), (lower_backward, backward)):
        options = {"layout": "striped", "window": (None, None)} if strategy == "ring" else {}
        program = lower(lowering, 8, 8 * 2048, strategy=strategy, **options)[3]
        assert [x.spare_sms for x in flat(program, ir.Launch)] == expected


def test_a_kernel_that_far_outlasts_its_transfer_spares_sms_only_at_first():
    launches = flat(lower(lower_forward, 8, 8 * 2**16)[3], ir.Launch)
    assert [x.spare_sms for x in launches] == [16, 0] * 7 + [0]
    for beside, after in zip(launches[:-1:2], launches[1::2], strict=True):
        assert 0.02 < visible_pairs(beside.band) / visible_pairs(after.band) < 0.1


def test_a_gpu_starts_on_own_keys_before_the_check_and_a_cpu_posts_first():
    def order(on_gpu, lowering):
        kinds = (ir.Launch, ir.AwaitCheck, ir.Post)
        return [type(x) for x in flat(lower(lowering, 4, 64, on_gpu=on_gpu)[1], kinds)[:3]]

    for lowering in (lower_forward, lower_backward):
        assert order(True, lowering) == [ir.Launch, ir.AwaitCheck, ir.Post]
        assert order(False, lowering) == [ir.AwaitCheck, ir.Post, ir.Launch]


def test_a_causal_ring_has_a_fixed_workspace_and_few_instructions_a_step():
    tokens, rows = 16, ir.row_bytes(1, 8, 128, 128, 2, False)
    limits = {lower_forward: 2 * rows.keys, lower_backward: 2 * rows.keys + 4 * rows.gradients}
    for (lowering, limit), size in itertools.product(limits.items(), (4, 8, 32)):
        for program in lower(lowering, size, size * tokens):
            assert program.workspace_bytes <= limit * tokens
            assert len(flat(program)) <= 3 * size + 20


@pytest.mark.parametrize(
    ("mask", "keys"),
    [
        (masks.window(500, 0) | masks.first(4), [range(4), range(4, 4096)]),
        (masks.tree([2048] + [256] * 8, [-1] + [0] * 8), [range(2048, 4096), range(2048)]),
    ],
)
def test_bands_that_share_no_key_write_their_gradients_directly(mask, keys):
    (program,) = lower(lower_backward, 1, 4096, mask=mask)
    launches = flat(program, ir.Launch)
    assert [(x.keys, x.sums) for x in launches] == [(span, None) for span in keys]
    assert (program.workspace_bytes, flat(program, ir.Finish)) == (0, [])
