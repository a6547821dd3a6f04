"""The ring's benchmarks, and the arithmetic of its emulation."""

import re
import sys
from contextlib import closing

import pytest
import torch
from click.testing import CliRunner

import bench_host
import bench_ring
from ring_attention.planning.machine import Transfer
from ring_kernels import reference
from support import emulation
from support import ring_measures as measure
from support.critical_path import Copies, Event, Route, Timeline, critical_path

TINY = "--device cpu --tokens 32 --heads 2 --kv-heads 2 --head-size 8 --draws 1 --seconds 0.001"
ONCE = [Event(0, posts=True), Event(0, posts=False)]


def test_a_transfer_waits_for_its_slower_end_and_for_the_link():
    # Rank 1 needs what rank 0 posts at 5, which takes 2 to arrive. Then it works for 4 more.
    sender = Timeline([Route([], [1], 2, 4)], ONCE, [5, 6, 6])
    receiver = Timeline([Route([0], [], 2, 4)], ONCE, [0, 1, 5])
    assert critical_path([sender, receiver], 132) == 11


def test_a_transfer_that_a_kernel_hides_costs_nothing_unless_it_takes_that_kernels_sms():
    def seconds(spared):
        routes = ([Route([peer], [peer], 2, 33, spared)] for peer in (1, 0))
        return critical_path([Timeline(x, ONCE, [0, 10, 11]) for x in routes], 132)

    assert (seconds(spared=True), seconds(spared=False)) == (11, 11.5)


def test_a_late_peer_costs_a_kernel_the_sms_that_were_spared_only_for_a_while():
    early = Timeline([Route([1], [], 1, 33)], ONCE, [0, 20, 20])
    late = Timeline([Route([], [0], 1, 33)], ONCE, [9, 10, 10])
    assert critical_path([early, late], 132) == 20 + (10 - 2) / 4


def test_a_kernel_that_spared_none_also_loses_them_while_nccl_waits_for_a_late_peer():
    early = Timeline([Route([1], [], 1, 33, spared=False)], ONCE, [0, 20, 20])
    late = Timeline([Route([], [0], 1, 33)], ONCE, [9, 10, 10])
    assert critical_path([early, late], 132) == 20 + 10 / 4


def test_a_copy_to_a_busy_receiver_holds_up_only_its_own_lane():
    def seconds(lanes):
        copies = {0: lanes, 1: [[Transfer(1, 2, 6)]], 2: [], 3: []}
        senders = {2: [0, 1], 3: [0]}
        routes = [Copies(1, senders.get(r, []), x, 1, 0, 0) for r, x in copies.items()]
        return critical_path([Timeline([x], ONCE, [0, 0, 0]) for x in routes], 132)

    # Ranks 0 and 1 share rank 2's link for 12 seconds, while rank 0 has half its own to spare.
    busy, idle = Transfer(0, 2, 6), Transfer(0, 3, 6)
    assert (seconds([[busy, idle]]), seconds([[busy], [idle]])) == (18, 12)


@pytest.mark.skipif(sys.platform != "linux", reason="the driver's stand-in needs /proc")
def test_an_emulated_copy_starts_before_the_kernel_that_hides_it(monkeypatch):
    pytest.importorskip("cuda.bindings")
    from support.host_engine import HostEngine

    class Unlinked(HostEngine):
        def __init__(self, noise, rate):
            super().__init__(noise.device)
            self.noise, self._copy = noise, lambda *_: (0,)

        def mark(self):
            self.on_mark()
            super().mark()

    forward, began = reference.forward, []

    def timed_forward(*arguments):
        began.append(emulation.Moment(bench.device))
        forward(*arguments)

    monkeypatch.setattr(emulation, "LinkEngine", Unlinked)
    monkeypatch.setattr(reference, "forward", timed_forward)
    bench = measure.Bench(2, 2, 8, torch.float32, torch.device("cpu"), "reference", 0.0)
    with closing(bench.loopback(32)) as loopback:
        rank = emulation.Emulated(1, 2, loopback)
        rank.recording = True
        measure.RingCase(32, strategy="ring", peer_memory=True).call(bench, rank)()
    (_, posted), (_, landed), *_ = rank.events
    assert posted.since(began[0]) < 0 < landed.since(began[0])


@pytest.mark.parametrize("side", ["sends", "receives"])
def test_a_message_that_is_longer_than_the_noise_is_an_error(side):
    def exchange(nbytes):
        messages = {"sends": [], "receives": [], side: [(1, torch.zeros(nbytes).byte())]}
        emulation.Loopback(torch.ones(2)).exchange(**messages, blocks=1)

    exchange(8)
    with pytest.raises(ValueError, match="has 9 bytes, and the Loopback's noise only 8"):
        exchange(9)


def test_transfers_on_one_communicator_follow_each_other():
    events = [Event(0, True), Event(1, True), Event(0, False), Event(1, False)]
    ranks = [Timeline([Route([peer], [peer], 3, 4)] * 2, events, [0] * 5) for peer in (1, 0)]
    assert critical_path(ranks, 132) == 6


def test_a_message_that_nobody_sends_is_an_error():
    ranks = [Timeline([Route([peer], [], 1, 4)], ONCE, [0, 1, 1]) for peer in (1, 0)]
    with pytest.raises(RuntimeError, match="none of them posts"):
        critical_path(ranks, 132)


def test_the_benchmark_emulates_and_outlives_a_failure(monkeypatch):
    monkeypatch.setattr(measure, "errors", None)
    parts = "--case error --case small --case short --case window --case split --case tree"
    result = CliRunner().invoke(bench_ring.main, f"--emulate 2 {TINY} {parts}")
    assert re.findall(r"\| (\w+), group, \w+\*", result.output) == parts.split()[3::2]
    least, most = re.search(r"work from (\S+) to (\S+) of the mean", result.output).groups()
    assert 0.95 <= float(least) <= 1 <= float(most) <= 1.05
    assert result.exit_code == 1
    assert "Failed: error" in result.output


def _output(main, arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False).output


def _real_benchmarks():
    host = _output(bench_host.main, "--device cpu --case host --host-tokens 4 --calls 1")
    return _output(bench_ring.main, f"{TINY} --case causal") + host


def test_the_benchmarks_time_a_real_ring(ranks):
    output = ranks.run(2, _real_benchmarks)[0]
    assert "transfers alone" in output
    assert re.findall(r"\| (\w+), ", output) == ["causal", "causal", "host", "host", "host"]
