"""The cost model, against the programs that it summarises."""

import pytest

from ring_attention.masks import make_mask
from ring_attention.planning import program
from ring_attention.planning.cost import Model, Split, make_load
from ring_attention.planning.demand import Demand
from ring_attention.planning.fabric import COPY_GAP, LATENCY, Fabric, Rates, copy_lanes, fabric_of
from ring_attention.planning.forecast import Setup, predict
from ring_attention.planning.hardware import BACKWARD_WORK, Hardware
from ring_attention.planning.layouts import deal
from ring_attention.planning.planner import plan_rank
from ring_attention.planning.program_builder import Target
from ring_attention.planning.program_lowering import Programs
from ring_attention.planning.schedule import make_schedule
from ring_attention.planning.survey import survey
from ring_attention.planning.workloads import draw_documents
from support.critical_path import Copies, Event, Route, Timeline, critical_path

H100, LOAD = Hardware(), make_load(1, 32, 8, 128, 128, 2)
ROWS = program.RowBytes(LOAD.key_bytes, LOAD.gradient_bytes)


def _setup(tokens, ranks=8, documents=None, seed=0, window=None, **options):
    n = tokens * ranks
    packed = None if documents is None else (tuple(draw_documents(documents, n, seed)),)
    mask = make_mask(n, n, True, (window, None), packed, None)
    return Setup(mask, ranks, 32, 8, 128, 2, **options)


def _plan(setup, layout, strategy, rank, fabric):
    shards = deal(layout, setup.mask.documents[0][-1], setup.ranks, setup.mask.documents)
    options = {"head_split": 1, "strategy": strategy, "load": LOAD, "fabric": fabric}
    return plan_rank(setup.mask, shards, shards, rank=rank, **options)


def _launch_seconds(launch, direction, first):
    seen = launch.band.ranges.diff(dim=1)
    flops = LOAD.pair_flops * int(seen.sum() + H100.edge_keys * seen.count_nonzero())
    if direction == "forward":
        sums, seconds = 2 * seen.numel() * LOAD.sum_bytes * (not first), flops / H100.forward_flops
    else:
        sums = launch.band.keys * LOAD.gradient_bytes
        seconds = BACKWARD_WORK * flops / H100.backward_flops
    spare = launch.spare_sms - launch.borrowed_sms
    seconds += sums / H100.carry_rate + H100.launch_seconds
    return seconds * H100.multiprocessors / (H100.multiprocessors - spare)


def _timeline(lowered, target, tokens):
    """One pass, with exact pairs and messages, at the model's rates."""
    around = 2 * tokens * (LOAD.output_bytes + LOAD.sum_bytes) / H100.memory_rate
    clock, mark, first = around * (lowered.direction == "backward"), None, True
    routes, events, times = [], [], []
    for instruction in (x for turn in lowered.turns for x in turn.instructions):
        match instruction:
            case program.Launch():
                clock += _launch_seconds(instruction, lowered.direction, first)
                first = False
            case program.Mark():
                mark = clock
            case program.Post(sends, receives, _, exchange, batch):
                transfers = target.transfers(instruction)
                peers = [[parcel.peer for parcel in side] for side in (receives, sends)]
                if not target.fabric.copy_engines:
                    routes.append(Route(*peers, target.fabric.seconds(transfers, target.rank), 0))
                else:
                    if not batch:
                        link = target.fabric.rates.nvlink, COPY_GAP, LATENCY
                        routes.append(Copies(exchange, peers[0], [], *link))
                    order = sorted(
                        transfers[: len(sends)], key=lambda x: (x[0] - x[1]) % target.size
                    )
                    lanes = copy_lanes([x.nbytes for x in order])
                    routes[-1].batches.append([order[lane::lanes] for lane in range(lanes)])
                events.append(Event(len(routes) - 1, posts=True))
                times.append(clock if mark is None else mark)
                mark = None
            case program.AwaitExchange():
                events.append(Event(len(routes) - 1, posts=False))
                times.append(clock)
            case program.Pack() | program.Join() | program.Zero() | program.Add():
                passes = {program.Zero: 1, program.Add: 3}.get(type(instruction), 2)
                clock += passes * instruction.target.nbytes / H100.memory_rate
            case program.Sum(source, total):
                clock += (source.nbytes + total.nbytes) / H100.memory_rate
            case program.Finish(keys):
                clock += len(keys) * sum(ROWS) / H100.memory_rate
    return Timeline(routes, events, [*times, clock])


def _walked_seconds(setup, layout, strategy):
    fabric = fabric_of(rank // 8 for rank in range(setup.ranks))
    fabric = fabric.with_peer_memory() if setup.peer_memory else fabric
    tokens, passes = setup.mask.documents[0][-1] // setup.ranks, []
    for rank in range(setup.ranks):
        plan = _plan(setup, layout, strategy, rank, fabric)
        target = Target(rank, setup.ranks, ROWS, fabric._replace(width=plan.width), LOAD.pair_flops)
        programs = Programs(plan, target)
        passes.append([_timeline(x, target, tokens) for x in (programs.forward, programs.backward)])
    return sum(critical_path(ranks, H100.multiprocessors) for ranks in zip(*passes, strict=True))


CASES = {
    "causal": (_setup(8192), "zigzag"),
    "short shards": (_setup(2048), "zigzag"),
    "long shards": (_setup(65536), "zigzag"),
    "unbalanced": (_setup(8192), "contiguous"),
    "striped": (_setup(4096, ranks=4), "striped"),
    "window": (_setup(8192, window=4096), "contiguous"),
    "two nodes": (_setup(8192, ranks=16), "zigzag"),
    **{
        f"{kind} documents {seed}": (_setup(8192, documents=kind, seed=seed), "balanced")
        for kind in ("short", "long")
        for seed in range(2)
    },
}


@pytest.mark.parametrize("strategy", ["ring", "gather"])
@pytest.mark.parametrize("case", CASES)
def test_the_model_agrees_with_a_walk_through_every_program(case, strategy):
    setup, layout = CASES[case]
    predicted = predict(setup, layout, strategy)
    modelled = predicted.forward.device + predicted.backward.device
    assert modelled == pytest.approx(_walked_seconds(setup, layout, strategy), rel=0.05)


@pytest.mark.parametrize("strategy", ["ring", "gather"])
@pytest.mark.parametrize("case", ["causal", "window", "short documents 0", "long documents 1"])
def test_the_model_of_peer_memory_is_near_such_a_walk(case, strategy):
    """The model does not follow which copies meet at a receiver, as the walk does."""
    setup, layout = CASES[case]
    setup = setup._replace(peer_memory=True)
    predicted = predict(setup, layout, strategy)
    modelled = predicted.forward.device + predicted.backward.device
    assert modelled == pytest.approx(_walked_seconds(setup, layout, strategy), rel=0.1)
    assert predicted.seconds < predict(*CASES[case], strategy).seconds


@pytest.mark.parametrize("batch", [0, 1])
@pytest.mark.parametrize("case", CASES)
def test_the_ring_is_never_faster_than_its_quick_bound(case, batch):
    setup, layout = CASES[case]
    shards = deal(layout, setup.mask.documents[0][-1], setup.ranks, setup.mask.documents)
    demand, load = Demand(setup.mask, shards, shards), make_load(batch, 32, 8, 128, 128, 2)
    model = Model(load, fabric_of(rank // 8 for rank in range(setup.ranks)), Split(), H100)
    ring, samples = make_schedule(demand, "ring"), survey(demand, range(setup.ranks), 16)
    assert batch * 1e-4 <= model.least_ring_seconds(ring, samples) <= model.seconds(ring, samples)


def test_one_device_is_its_own_ideal():
    assert predict(_setup(32768, ranks=1), "zigzag").efficiency == pytest.approx(1)


def test_a_pass_is_no_faster_than_its_host():
    ring = predict(_setup(16), "zigzag", "ring")
    exchanges, launches = 7 * (H100.host_exchange_seconds + H100.host_message_seconds), 8
    host = H100.host_pass_seconds + exchanges + launches * H100.host_launch_seconds
    assert ring.forward.host == pytest.approx(host)
    assert ring.seconds == ring.forward.host + ring.backward.host


def test_only_links_between_nodes_feel_a_slow_network():
    def seconds(**options):
        setup = _setup(2048, ranks=16, rates=Rates(network=1e9), **options)
        return predict(setup, "zigzag", "ring").seconds

    assert seconds(node_size=8) > 3 * seconds(node_size=16)
    assert seconds(node_size=8) > 3 * seconds(node_size=8, split=Split(8))


def test_chunks_hide_some_of_a_head_split():
    whole, halves = (predict(_setup(8192, split=Split(8, n)), "zigzag") for n in (1, 2))
    assert whole.efficiency < halves.efficiency < 1


@pytest.mark.parametrize(("documents", "expected"), [(None, "ring"), ("short", "gather")])
@pytest.mark.parametrize("ranks", [4, 8, 64])
def test_auto_passes_dense_keys_round_and_gathers_sparse_ones(ranks, documents, expected):
    assert _plan(_setup(8192, ranks, documents), "auto", "auto", 1, None).strategy == expected


@pytest.mark.parametrize(
    ("ranks", "documents", "width"), [(8, "short", 64), (8, None, 32), (16, "short", 32)]
)
def test_gathering_in_one_node_takes_more_channels_where_gpus_would_wait(ranks, documents, width):
    setup = _setup(8192, ranks, documents)
    plans = [_plan(setup, "auto", "gather", rank, None) for rank in range(ranks)]
    assert {plan.width for plan in plans} == {width}


def test_long_shards_do_not_pay_for_nccls_sms_all_the_time():
    assert predict(_setup(2**17), "zigzag", "ring").efficiency > 0.96


def test_auto_does_not_double_a_long_shards_memory_for_a_modest_gain():
    assert _plan(_setup(2**17), "zigzag", "auto", 0, None).strategy == "ring"


def test_with_peer_memory_auto_gathers_for_a_small_gain_while_that_takes_little_memory():
    fabric = Fabric(8).with_peer_memory()
    picks = [_plan(_setup(x), "zigzag", "auto", 0, fabric).strategy for x in (8192, 32768)]
    assert picks == ["gather", "ring"]


@pytest.mark.parametrize(
    ("tokens", "documents", "strategy", "peer_memory", "steps"),
    [
        (4096, None, "auto", True, 4),
        (4096, None, "gather", True, 2),  # It must give the same bits as on NCCL.
        (4096, None, "auto", False, 2),  # On NCCL, a few messages take as long as all of them.
        (1024, None, "auto", True, 2),  # The host is the limit.
        (8192, None, "auto", True, 2),  # Own keys hide most of the fetch.
        (8192, "short", "auto", True, 2),  # Ranks would wait for each other after every wave.
    ],
)
def test_auto_gathers_in_waves_where_they_pay(tokens, documents, strategy, peer_memory, steps):
    fabric = Fabric(8).with_peer_memory() if peer_memory else Fabric(8)
    setup = _setup(tokens, documents=documents)
    plans = [_plan(setup, "auto", strategy, rank, fabric) for rank in range(8)]
    assert {(plan.strategy, len(plan.steps)) for plan in plans} == {("gather", steps)}


def test_a_walk_through_waves_agrees_with_the_model_and_beats_both_strategies():
    setup = _setup(4096, peer_memory=True)
    predicted, walked = predict(setup, "zigzag"), _walked_seconds(setup, "zigzag", "auto")
    assert predicted.forward.device + predicted.backward.device == pytest.approx(walked, rel=0.05)
    assert walked < 0.97 * min(_walked_seconds(setup, "zigzag", x) for x in ("ring", "gather"))


def test_auto_knows_which_ranks_share_a_node():
    # In one node, each message gets few channels, so it pays to send many at once.
    fabrics = Fabric(16), fabric_of(rank // 8 for rank in range(16))
    setup = _setup(8192, ranks=16)
    assert [_plan(setup, "zigzag", "auto", 0, x).strategy for x in fabrics] == ["gather", "ring"]
