"""Seeded properties of lowered programs: their messages pair up, and no slot is used twice."""

import itertools
import random
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ring_attention import masks
from ring_attention.masks import make_mask
from ring_attention.masks.rules import bind
from ring_attention.planning import program as ir
from ring_attention.planning.layouts import deal
from ring_attention.planning.machine import DIRECTIONS, Gpu, Links, Machine
from ring_attention.planning.planner import HELD_SHARDS, Problem, choose, plan_rank
from ring_attention.planning.schedule import Load
from ring_kernels.band import visible_pairs
from rings import CHUNKS, chunked
from support.mask_recipes import build_mask, draw_recipe

LOAD = Load(1, 32, 8, 128, 128, 2)


def lower(direction, size, length, layout="zigzag", strategy="ring", load=LOAD, **options):
    """Every rank's program. The other `options` are those of the machine."""
    window, documents = options.pop("window", (None, 0)), options.pop("documents", None)
    mask = make_mask(length, length, False, window, documents, None)
    if "mask" in options:
        mask = bind(options.pop("mask")._rule, mask)
    positions = deal(layout, length, size, documents)
    choice = choose(
        Problem(mask, positions, positions, load, Machine(size, **options)), strategy, 1
    )
    return [getattr(plan_rank(choice, rank), direction) for rank in range(size)]


def flat(program, kind=object):
    return [x for turn in program.turns for x in turn.instructions if isinstance(x, kind)]


@st.composite
def rings(draw):
    length = draw(st.integers(1, 90))
    cuts = sorted(draw(st.lists(st.integers(0, length), max_size=4)))
    side = st.none() | st.integers(-3, 30)
    shown = {"window": (draw(side), draw(side)), "documents": ((0, *cuts, length),)}
    if draw(st.booleans()):
        recipe = draw_recipe(random.Random(draw(st.integers(0, 999))), length, length, 1, parts=4)
        shown = {"window": (None, None), "mask": build_mask(recipe)}
    size = draw(st.sampled_from([2, 3, 4, 5, 8, 12]))
    with chunked(draw(st.sampled_from(CHUNKS))):
        return lower(
            draw(st.sampled_from(DIRECTIONS)),
            size,
            length,
            draw(st.sampled_from(["contiguous", "striped", "zigzag", "balanced"])),
            draw(st.sampled_from(["ring", "gather"])),
            LOAD._replace(kv_heads=4, masked=draw(st.booleans())),
            **shown,
            **draw(st.sampled_from([{}, {"on_host": True}, {"copy_engines": True}])),
            gpu=Gpu().scaled(draw(st.sampled_from([1, 1e-7]))),  # Those outlast their transfers.
        )


@settings(max_examples=150)
@given(rings())
def test_all_ranks_count_the_same_exchanges_whose_messages_pair_up_in_order(programs):
    for exchanges in zip(*(program.traffic.exchanges for program in programs), strict=True):
        sent, expected = defaultdict(list), defaultdict(list)
        for rank, (sends, receives, _) in enumerate(exchanges):
            for peer, _, nbytes in sends:
                sent[rank, peer].append(nbytes)
            for peer, _, nbytes in receives:
                expected[peer, rank].append(nbytes)
        assert sent == expected
        (calls,) = {exchange.manner.all_to_alls for exchange in exchanges}
        assert all(len(sizes) <= (calls or 2) for sizes in sent.values())
    for program in programs:  # A rank must take part in an all-to-all even without a message.
        wanted = [
            i
            for i, x in enumerate(program.traffic.exchanges)
            if any([*x[:2], x.manner.all_to_alls])
        ]
        assert [x.exchange for x in flat(program, ir.Post)] == wanted


def _accesses(instruction):
    """The regions that `instruction` reads, and those that it writes."""

    def named(region, rows):
        found = rows[rows >= 0].tolist() if isinstance(region, ir.Region) else []
        assert all(row < region.rows for row in found)
        return [region.cut(range(row, row + 1)) for row in found]

    match instruction:
        case ir.Launch(keys=keys, sums=sums, add=add):
            return [keys, sums if add else None], [sums]
        case ir.Pack(target=target) | ir.Zero(target):
            return [], [target]
        case ir.CopyRows(source, target, table):
            return named(source, table.table[1]), named(target, table.table[0])
        case ir.SumRows(source, target, table, carry):
            return [*named(source, table.table[1:]), carry], [target]
        case ir.Round(source, target):
            return [source], [target]
        case ir.Add(source, target):
            return [source, target], [target]
        case ir.Finish(sums=sums):
            return [sums], []
    return [], []


def check_slots(program):
    """Follow the program through its workspace, in lines of 128 bytes."""
    ends = [*program.offsets[1:], program.traffic.nbytes]

    def lines(start, nbytes):
        return range(start // 128, (start + nbytes) // 128)

    def of_regions(regions):
        spans = [x for x in regions if isinstance(x, ir.Region)]
        assert all(
            x.first >= 0 and x.start(program.offsets) + x.nbytes <= ends[x.slot] for x in spans
        )
        return {line for x in spans for line in lines(x.start(program.offsets), x.nbytes)}

    defined, leaving, arriving, checks = set(), {}, {}, 0
    for instruction in flat(program):
        read, written = map(of_regions, _accesses(instruction))
        if isinstance(instruction, ir.Post):
            sides = program.traffic.exchanges[instruction.exchange][:2]
            read, written = ({y for x in side for y in lines(x.offset, x.nbytes)} for side in sides)
        assert read <= defined, f"{instruction} reads what nothing wrote"
        for busy in arriving.values():
            assert not (read | written) & busy, f"{instruction} meets a message that is arriving"
        for busy in leaving.values():
            assert not written & busy, f"{instruction} overwrites a message that is leaving"
        defined |= written
        checks += isinstance(instruction, ir.AwaitCheck)
        if isinstance(instruction, ir.Post):
            assert checks == 1
            assert not read & written
            leaving[instruction.exchange], arriving[instruction.exchange] = read, written
        elif isinstance(instruction, ir.AwaitExchange):
            del leaving[instruction.exchange], arriving[instruction.exchange]
    assert (checks, leaving, arriving) == (1, {}, {})
    for heads in {x.heads for x in flat(program, ir.Launch)}:
        ends = [(x.first, x.last) for x in flat(program, ir.Launch) if x.heads == heads]
        assert ends == [(index == 0, index == len(ends) - 1) for index in range(len(ends))]


@settings(max_examples=100)
@given(rings())
def test_nothing_touches_a_message_in_flight(programs):
    for program in programs:
        check_slots(program)


def test_that_check_notices_a_missing_wait():
    program = lower("forward", 4, 64)[1]
    turns = [
        turn._replace(
            instructions=[x for x in turn.instructions if type(x) is not ir.AwaitExchange]
        )
        for turn in program.turns
    ]
    with pytest.raises(AssertionError, match="arriving"):
        check_slots(program._replace(turns=turns))


def test_a_ring_step_spares_the_sms_that_nccl_takes():
    for direction, expected in (("forward", [4] * 7 + [0]), ("backward", [4, 4, *[8] * 5, 4, 4])):
        program = lower(direction, 8, 8 * 2048, "striped", window=(None, None))[3]
        assert [x.spare_sms for x in flat(program, ir.Launch)] == expected


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_gather_launches_once_for_each_chunk_of_heads_and_carries_nothing(direction):
    program = lower(direction, 8, 8 * 8192, strategy="gather")[3]
    launches = flat(program, ir.Launch)
    assert len(launches) > 1
    assert [head for x in launches for head in x.heads] == list(range(32))
    assert all(x.first and x.last and not x.add for x in launches)
    assert all(x.sums is None or x.sums.row.holds == "gradients" for x in launches)
    assert {x.manner.all_to_alls > 0 for x in program.traffic.exchanges} == {True}


def test_own_keys_are_read_where_they_lie_beside_the_others_fetch_and_return():
    with chunked("own"):
        program = lower("backward", 8, 8 * 8192, strategy="gather")[3]
    steps = flat(program, (ir.Post, ir.Launch, ir.AwaitExchange))
    post, launch, wait = ir.Post, ir.Launch, ir.AwaitExchange
    assert list(map(type, steps)) == [post, launch, wait, launch, post, launch, wait]
    first, _, last = flat(program, ir.Launch)
    assert (first.keys, last.keys) == (range(4096), range(4096, 8192))
    assert first.spare_sms == last.spare_sms == 28


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_launch_that_spares_no_sm_starts_after_a_copy_that_follows_the_post(direction):
    """Otherwise its blocks would take every SM before NCCL's kernel has started."""
    instructions = flat(lower(direction, 8, 8 * 8192, strategy="gather")[3])
    unspared = 0
    for index, instruction in enumerate(instructions):
        if isinstance(instruction, ir.Post):
            between = list(
                itertools.takewhile(lambda x: type(x) is not ir.Launch, instructions[index:])
            )
            launch = instructions[index + len(between) :][:1]
            if launch and not launch[0].spare_sms:
                unspared += 1
                assert any(isinstance(x, ir.CopyRows) for x in between)
    assert unspared


@pytest.mark.parametrize("strategy", ["ring", "gather"])
def test_a_small_gpu_on_pcie_keeps_most_of_its_sms(strategy):
    l4 = {"gpu": Gpu(58).scaled(0.15), "links": Links(local=20e9, local_channels=2)}
    documents = ((0, 9000, 30000, 41000, 2**16),)
    programs = lower("backward", 8, 2**16, "balanced", strategy, documents=documents, **l4)
    assert 0 < max(x.spare_sms for program in programs for x in flat(program, ir.Launch)) <= 14


def test_a_kernel_that_far_outlasts_its_transfer_spares_sms_only_at_first():
    launches = flat(lower("forward", 8, 8 * 2**16)[3], ir.Launch)
    assert [x.spare_sms for x in launches] == [16, 0] * 7 + [0]
    for beside, after in zip(launches[:-1:2], launches[1::2], strict=True):
        assert 0.02 < visible_pairs(beside.band) / visible_pairs(after.band) < 0.1


def test_a_gpu_starts_on_own_keys_before_the_check_and_a_cpu_posts_first():
    def order(on_gpu, direction):
        kinds = (ir.Launch, ir.AwaitCheck, ir.Post)
        return [type(x) for x in flat(lower(direction, 4, 64, on_host=not on_gpu)[1], kinds)[:3]]

    for direction in DIRECTIONS:
        assert order(True, direction) == [ir.Launch, ir.AwaitCheck, ir.Post]
        assert order(False, direction) == [ir.AwaitCheck, ir.Post, ir.Launch]


def test_a_causal_ring_has_a_fixed_workspace_and_few_instructions_a_step():
    tokens, keys, sums = 16, LOAD.key_row().nbytes, LOAD.gradient_row(wide=True).nbytes
    limits = {"forward": 2 * keys, "backward": 2 * keys + 4 * sums}
    for (direction, limit), size in itertools.product(limits.items(), (4, 8, 32)):
        for program in lower(direction, size, size * tokens):
            assert program.traffic.nbytes <= limit * tokens
            assert len(flat(program)) <= 3 * size + 20


@pytest.mark.parametrize(
    ("mask", "keys"),
    [
        (masks.window(500, 0) | masks.first(4), [range(4), range(4, 4096)]),
        (masks.tree([2048] + [256] * 8, [-1] + [0] * 8), [range(2048, 4096), range(2048)]),
    ],
)
def test_bands_that_share_no_key_write_their_gradients_directly(mask, keys):
    (program,) = lower("backward", 1, 4096, mask=mask)
    launches = flat(program, ir.Launch)
    assert [(x.keys, x.sums) for x in launches] == [(span, None) for span in keys]
    assert (program.traffic.nbytes, flat(program, ir.Finish)) == (0, [])


def test_a_gathers_workspace_has_a_bound_in_any_ring():
    for size in (8, 16, 32, 64):
        largest = max(
            x.traffic.nbytes for x in lower("backward", size, size * 128, strategy="gather")
        )
        assert largest <= 4.5 * HELD_SHARDS * 128 * LOAD.key_row().nbytes
