"""The `assert*.py` scripts pass, and fail when a gradient is broken."""

import importlib
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from click.testing import CliRunner

from ring_kernels import reference

ROOT = Path(__file__).parents[2]
RINGS = "--causal --striped-ring-attn --num-sharded-batches 2 --batch-size-var-len"
FLASH = "--causal --rand-key-pad-mask --softclamp-qk-sim"


def _broken_dk():
    step = reference.Backward.step

    def broken(*arguments):
        dk, dv = step(*arguments)
        return dk.mul_(1.01), dv  # A ring reads the tensors that it passed in.

    return mock.patch.object(reference.Backward, "step", broken)


def _broken_output():
    forward = reference.forward

    def broken(q, block, settings, carry, result):
        forward(q, block, settings, carry, result)
        result.out.mul_(1.01)

    return mock.patch.object(reference, "forward", broken)


def _invoke(line, fault=nullcontext):
    """Run a script in this process, in its process group if any. Only the last rank is faulty."""
    name, *arguments = line.split()
    with mock.patch.object(sys, "path", [str(ROOT / "scripts"), *sys.path]):
        script = importlib.import_module(name)
    last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
    with fault() if last else nullcontext():
        result = CliRunner().invoke(script.main, arguments, catch_exceptions=False)
    return result.exit_code, result.output


def _start(*command):
    path = os.pathsep.join([str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, *command],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=300,
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("flags", [f"{FLASH} --bucket_size 8", "--bucket-size 16 --seed 3"])
def test_the_one_process_script(flags):
    assert _invoke(f"assert_flash {flags}")[0] == 0
    status, output = _invoke(f"assert_flash {flags}", _broken_dk)
    assert status == 1
    assert [line.split()[0] for line in output.splitlines() if "MISMATCH" in line] == ["dk"]


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (f"assert {RINGS}", _broken_dk),
        ("assert_attn --compare-regular-attn --dtype float64", _broken_dk),
        ("assert_zig_zag --rotary --batch-size-var-len", _broken_dk),
        ("assert_tree_attn", _broken_output),
    ],
)
def test_the_distributed_scripts(ranks, line, fault):
    statuses, outputs = zip(*ranks.run(4, _invoke, line), strict=True)
    assert statuses == (0, 0, 0, 0), outputs[0]
    statuses, outputs = zip(*ranks.run(4, _invoke, line, fault), strict=True)
    assert statuses == (1, 1, 1, 1)
    assert "MISMATCH" in outputs[0]


def test_a_script_starts_its_own_ranks():
    status, output = _start("scripts/assert_tree_attn.py", "--world-size", "3", "--seq-len", "2")
    assert status == 0, output
    assert "Passed: 3 rank(s)" in output


def test_a_script_joins_torchrun():
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    status, output = _start(*torchrun, "--nproc-per-node=2", "scripts/assert_tree_attn.py")
    assert status == 0, output
    assert "Passed: 2 rank(s)" in output


@pytest.mark.gpu
def test_gpu_scripts(nccl_ranks):
    status, output = _invoke("assert_flash --cuda-kernel --causal")
    assert status == 0, output
    for line in (
        "assert --causal --striped-ring-attn --batch-size-var-len",
        "assert_zig_zag --rotary",
        "assert_tree_attn --dim 16",
    ):
        statuses, outputs = zip(*nccl_ranks.run(2, _invoke, f"{line} --use-cuda"), strict=True)
        assert statuses == (0, 0), outputs[0]
