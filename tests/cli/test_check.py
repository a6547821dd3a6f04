"""`ring-attention check`."""

import re
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner

from ring_attention.cli import diagnosis, main
from ring_attention.cli.ring_speed import RingSeconds, likely_cause
from ring_attention.transport.links import Links
from ring_attention.transport.peer import joining
from ring_kernels import reference


def _check(device="cpu"):
    result = CliRunner().invoke(main, ["check", "--device", device], catch_exceptions=False)
    return result.exit_code, result.output


def test_alone():
    code, output = _check()
    assert code == 0
    for line in (
        r"versions .*torch \d",
        "cuda +unavailable: it needs an NVIDIA GPU",
        r"reference +float32 error out \d\.\de-0[78], dq",
        "No fault found",
    ):
        assert re.search(f"^{line}", output, re.MULTILINE), output


@pytest.mark.parametrize(
    ("spoilt", "words"),
    [(lambda scores, hidden: scores, "FAULT: float32 error"), (None, "FAULT: TypeError")],
)
def test_a_wrong_or_broken_backend_is_a_fault(monkeypatch, spoilt, words):
    monkeypatch.setattr(reference, "_hide", spoilt)
    code, output = _check()
    assert code == 1
    assert f"reference  {words}" in output


@pytest.mark.parametrize("seconds", ["0", "9" * 30])
def test_a_timeout_out_of_range_is_refused(seconds):
    result = CliRunner().invoke(main, ["check", "--timeout", seconds], catch_exceptions=False)
    assert (result.exit_code, "1<=x<=86400" in result.output) == (2, True)


def _check_bad_link():
    def doubled(self, x):
        return (x * (1 + dist.get_rank())).contiguous()

    with mock.patch.object(Links, "_stage", doubled):
        return _check()


def test_in_a_ring(ranks):
    (code, output), *others = ranks.run(3, _check)
    assert (code, others) == (0, [(0, "")] * 2)
    assert re.search(r"^ring of 3 +float32 error .*\nlink +[\d.]+ GB/s", output, re.MULTILINE)
    assert re.search(r"^speed +efficiency [\d.]+ and overlap [\d.]+ at", output, re.MULTILINE)
    assert re.search("^peer ring +unavailable: .* on cpu, which is no NVIDIA", output, re.MULTILINE)
    (code, output), *others = ranks.run(3, _check_bad_link)
    assert (code, others) == (1, [(1, "")] * 2)
    assert "ring of 3  FAULT" in output


def _check_with_peer_memory(slow):
    """The transport that is named `slow` takes 20 ms longer over each exchange."""
    from support.host_engine import HostEngine

    owner, name = {"group": (Links, "exchange"), "peers": (HostEngine, "transfer")}[slow]
    start = getattr(owner, name)

    def slowly(*arguments):
        time.sleep(0.02)
        return start(*arguments)

    with (
        mock.patch.object(joining, "CopyEngine", HostEngine),
        mock.patch.object(owner, name, slowly),
        mock.patch.object(diagnosis, "_speed", return_value=[]),
    ):
        return _check()


@pytest.mark.skipif(sys.platform != "linux", reason="the driver's stand-in needs /proc")
def test_it_advises_the_faster_transport(ranks):
    pytest.importorskip("cuda.bindings")
    for slow, advice in (("group", True), ("peers", False)):
        code, output = ranks.run(3, _check_with_peer_memory, slow)[0]
        assert code == 0
        expected = f"^peer ring +float32 error .*\ntransport +use peer_memory={advice}: "
        assert re.search(expected, output, re.MULTILINE), output
    ranks.leave()  # The world keeps its peer memory.


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (RingSeconds(10.5, transfers=4, host=1, kernels=[10, 10, 10]), None),
        (RingSeconds(31, transfers=30, host=1, kernels=[10, 10, 10]), "links are too slow"),
        (RingSeconds(20, transfers=4, host=19, kernels=[19, 19, 19]), "host cannot keep ahead"),
        (RingSeconds(15, transfers=4, host=1, kernels=[10, 15, 10]), "rank 1 computes more slowly"),
        (RingSeconds(14, transfers=4, host=1, kernels=[10, 10, 10]), "without NCCL_MIN_NCHANNELS"),
        (RingSeconds(14, transfers=4, host=1, kernels=[14, 14, 14]), "short steps"),
    ],
)
def test_the_cause_of_a_slow_ring(monkeypatch, seconds, words):
    monkeypatch.setenv("NCCL_MIN_NCHANNELS", "32")
    cause = likely_cause(seconds, 10 / seconds.ring, torch.device("cuda"))
    assert cause is None if words is None else words in cause


@pytest.mark.gpu
def test_on_nccl(nccl_ranks):
    code, output = nccl_ranks.run(3, _check, "cuda")[0]
    print(output)
    assert code == 0
    assert re.search("^triton +bfloat16 error", output, re.MULTILINE)
    assert re.search("^peer ring +bfloat16 error .*\ntransport +use", output, re.MULTILINE)
