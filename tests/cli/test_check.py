"""`ring-attention check`."""

import atexit
import math
import os
import re
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner

from peer_rings import short_self_test
from ring_attention.cli import accuracy, diagnosis, main, set_up
from ring_attention.cli.ring_speed import RingSeconds, likely_cause
from ring_attention.launch import World, launch
from ring_attention.transport.links import Links
from ring_attention.transport.peer import joining
from ring_kernels import reference
from ring_kernels.trial import TrialFailure

GPU = torch.device("cuda", 0)


def _check(device="cpu", *options):
    arguments = ["check", "--device", device, *options]
    with mock.patch.object(atexit, "register"):  # This process goes on.
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    return result.exit_code, result.output


def test_alone(monkeypatch):
    monkeypatch.setenv("NCCL_IB_HCA", "mlx5")
    code, output = _check()
    assert code == 0
    for line in (
        r"versions .*torch \d",
        "job +1 rank on 1 node",
        "settings .*NCCL_IB_HCA=mlx5",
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
    assert f"reference    {words}" in output


def test_a_failed_trial_is_a_fault(monkeypatch):
    monkeypatch.setattr(diagnosis, "unsupported_reason", lambda *_: TrialFailure("wrong"))
    code, output = _check()
    assert (code, output.count("FAULT: unavailable: wrong")) == (1, 4)


_STUCK = """
import atexit, ctypes, importlib, sys, time
from ring_attention.cli import accuracy, diagnosis, main

def holding_the_interpreter(exam):
    ctypes.PyDLL(None).sleep(600)

def waiting(exam):
    time.sleep(600)

def raising(exam):
    atexit.register(time.sleep, 600)
    raise RuntimeError("no peer")

command = importlib.import_module("ring_attention.cli.check")
command._ALLOWANCE, command._GRACE = 0, 1
command.CHECKS = [diagnosis.Check("link", globals()[sys.argv[1]])]
main(["check", "--device", "cpu", "--timeout", "1"])
"""


@pytest.mark.parametrize(
    ("how", "line"),
    [
        ("holding_the_interpreter", ""),
        ("waiting", "link         FAULT: it did not end in 1 s [rank 0]\n"),
        ("raising", "link         FAULT: RuntimeError: no peer [rank 0]\n"),
    ],
)
def test_it_cannot_hang(how, line):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _STUCK, how]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (1, line)
    assert f"in {how}" in done.stderr


@pytest.mark.parametrize("seconds", ["0", "9" * 30])
def test_a_timeout_out_of_range_is_refused(seconds):
    result = CliRunner().invoke(main, ["check", "--timeout", seconds], catch_exceptions=False)
    assert (result.exit_code, "1<=x<=86400" in result.output) == (2, True)


def _without_timing():
    return mock.patch.object(diagnosis, "_SECONDS", 0.001)


def _check_bad_link(least_bytes):
    """Rank 1 spoils what it sends, from so many bytes."""

    def spoilt(self, x):
        return (x * (1 + (dist.get_rank() == 1 and x.nbytes >= least_bytes))).contiguous()

    with mock.patch.object(Links, "_stage", spoilt), _without_timing():
        return _check()


def _faults(output):
    return set(re.findall("^(.*?) +FAULT", output, re.MULTILINE))


def test_in_a_ring(ranks):
    (code, output), *others = ranks.run(4, _check, "cpu", "--peer-memory")
    assert (code, others) == (0, [(0, "")] * 3), output
    compared = r"float32 error .*; at 128 tokens a rank, \S+ from a plain ring"
    for line in (
        "job +4 ranks on 1 node",
        r"link +[\d.]+ GB/s",
        *(f"{subject} +{compared}" for subject in ("ring of 4", "gather", "head split")),
        r"speed +efficiency [\d.]+ and overlap [\d.]+ at",
        "peer ring +unavailable: .* on cpu, which is no NVIDIA",
    ):
        assert re.search(f"^{line}", output, re.MULTILINE), output


def test_a_bad_link_is_a_fault_of_every_strategy(ranks):
    (code, output), *others = ranks.run(4, _check_bad_link, 0)
    assert (code, others) == (1, [(1, "")] * 3)
    assert _faults(output) == {"link", "ring of 4", "gather", "head split"}
    assert "other bytes arrived than rank 1 sent [rank 2]" in output
    assert re.search("^peer ring +not tried", output, re.MULTILINE)


def _check_with_stale_keys():
    """At the real size only, a gather gets the keys of the call before."""
    real, last = accuracy.both_passes, []

    def both_passes(inputs, ring, backend="auto"):
        if ring is not None and ring.seq_len == 4 * 128 and last:
            is_gather = real(inputs, ring) and ring.schedules[0].strategy == "gather"
            if is_gather and ring.schedules[0].head_split == 1:
                return real([inputs[0], last[0], *inputs[2:]], ring)
        last[:] = [inputs[1]] if inputs[1].shape[1] == 128 else last
        return real(inputs, ring, backend)

    with mock.patch.object(accuracy, "both_passes", both_passes), _without_timing():
        return _check()


def test_what_goes_wrong_only_at_a_real_size_is_a_fault(ranks):
    code, output = ranks.run(4, _check_with_stale_keys)[0]
    assert (code, _faults(output)) == (1, {"gather"}), output


def _check_with_nan_on_one_rank():
    difference = math.nan if dist.get_rank() == 1 else 0.0
    with (
        mock.patch.object(accuracy.Baseline, "difference", return_value=difference),
        launch("cpu") as world,
    ):
        return diagnosis._ring(diagnosis.Examination(world, None)).fault


def test_a_nan_is_the_fault_of_its_rank(ranks):
    assert ranks.run(4, _check_with_nan_on_one_rank) == [False, True, False, False]


def _has_nvlink(unlinked, nodes):
    rank, nvml = dist.get_rank(), mock.Mock(NVMLError=OSError, NVML_P2P_STATUS_OK=0)
    nvml.nvmlDeviceGetHandleByUUID = lambda uuid: uuid.removeprefix("GPU-")
    nvml.nvmlDeviceGetP2PStatus = lambda a, b, kind: int(a + b in unlinked)
    if "silent" in unlinked and rank == 1:
        nvml.nvmlDeviceGetP2PStatus = mock.Mock(side_effect=OSError)
    with (
        mock.patch.dict(sys.modules, pynvml=nvml),
        mock.patch.object(set_up, "node_name", return_value=nodes[rank]),
        mock.patch.object(
            torch.cuda, "get_device_properties", return_value=SimpleNamespace(uuid=rank)
        ),
    ):
        return set_up.has_nvlink_to_all(World(torch.device("cuda", 0), rank, 4))


@pytest.mark.parametrize(
    ("unlinked", "nodes", "expected"),
    [
        ([], "aaaa", True),
        (["03", "30"], "aaaa", False),
        (["03", "30"], "aabb", True),
        (["silent"], "aaaa", False),
    ],
)
def test_peer_memory_is_tried_only_if_nvlink_joins_every_pair(ranks, unlinked, nodes, expected):
    assert ranks.run(4, _has_nvlink, unlinked, nodes) == [expected] * 4


def test_a_gpu_is_described_with_its_driver_if_nvml_answers(monkeypatch):
    gpu = SimpleNamespace(name="H100", total_memory=80 * 2**30, major=9, minor=0)
    nvml = mock.Mock(NVMLError=OSError, nvmlSystemGetDriverVersion=lambda: "580.1")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    assert re.match("H100, 80 GiB, sm_90, CUDA .*, driver 580.1", set_up.describe_device(GPU))
    nvml.nvmlInit.side_effect = OSError
    assert "driver" not in set_up.describe_device(GPU)


def _check_with_peer_memory(slow):
    """The transport that is named `slow` takes 100 ms longer over each exchange."""
    from support.host_engine import HostEngine

    owner, name = {"group": (Links, "exchange"), "peers": (HostEngine, "transfer")}[slow]
    start = getattr(owner, name)

    def slowly(*arguments):
        time.sleep(0.1)
        return start(*arguments)

    with (
        mock.patch.object(joining, "CopyEngine", HostEngine),
        short_self_test(),
        mock.patch.object(owner, name, slowly),
        _without_timing(),
    ):
        return _check("cpu", "--peer-memory")


@pytest.mark.skipif(sys.platform != "linux", reason="the driver's stand-in needs /proc")
def test_it_advises_the_faster_transport(ranks):
    pytest.importorskip("cuda.bindings")
    for slow, advice in (("group", True), ("peers", False)):
        code, output = ranks.run(2, _check_with_peer_memory, slow)[0]
        assert code == 0
        lines = "".join(f"peer {x} +float32 error .*\n" for x in ("ring", "gather", "split"))
        expected = f"^{lines}transport +use peer_memory={advice}: "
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
    code, output = nccl_ranks.run(4, _check, "cuda", "--peer-memory")[0]
    print(output)
    assert code == 0
    assert re.search("^triton +bfloat16 error", output, re.MULTILINE)
    assert re.search("^peer split +bfloat16 error .*\ntransport +use", output, re.MULTILINE)
