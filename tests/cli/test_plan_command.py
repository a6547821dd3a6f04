"""`ring-attention plan`."""

import subprocess
import sys
from collections import namedtuple

import pytest
import torch
from click.testing import CliRunner

from ring_attention import Ring
from ring_attention.cli import main
from ring_attention.masks import make_mask
from ring_attention.planning.forecast import forecast
from ring_attention.planning.machine import Machine
from ring_attention.planning.schedule import Load
from support import ring_measures as measure
from support.stand_ins import run_threads

Row = namedtuple("Row", "steps split balance sent memory nccl milliseconds efficiency")


def _plan(arguments):
    result = CliRunner().invoke(main, ["plan", *arguments.split()])
    assert result.exit_code == 0, result.output
    rows = [line.replace(",", "").split() for line in result.output.splitlines()[2:-1]]
    return {(layout, strategy): Row(*map(float, rest)) for layout, strategy, *rest in rows}


def test_plan_compares_every_layout_and_strategy():
    rows = _plan("--seq-len 64k --ranks 8 --head-split 1")
    assert len(rows) == 8
    assert {row.balance for (layout, _), row in rows.items() if layout == "contiguous"} == {0.53}
    steps, _, balance, _, _, _, milliseconds, efficiency = rows["zigzag", "ring"]
    assert (steps, balance) == (8, 1)
    assert rows["zigzag", "gather*"].efficiency > efficiency
    ideal = 4 * 65536**2 / 2 * 32 * 128 * (1 / 720e12 + 2.5 / 650e12) / 8 * 1e3
    assert ideal < milliseconds * efficiency < 1.03 * ideal


def test_plan_chooses_the_head_split_and_counts_nccls_buffers():
    rows = _plan("--seq-len 512k --ranks 64 --documents short --layout balanced")
    assert {row.split for row in rows.values()} == {8}
    # Seven peers in the node on 32 channels, and up to seven in others on 4, at 12 MiB each.
    assert all(2818 < row.nccl <= 2819 + 353 for row in rows.values())
    for arguments in ("", "--documents long", "--head-split 2", "--head-split 8 --kv-heads 2"):
        assert max(row.nccl for row in _plan(arguments).values()) == 2819  # That is 2.625 GiB.
    assert max(row.nccl for row in _plan("--peer-memory").values()) == 0


def test_plan_balances_a_shared_prompt():
    rows = _plan("--seq-len 32k --prompt 16k --completions 8 --ranks 4 --head-split 1")
    balance = {layout: row.balance for (layout, _), row in rows.items()}
    assert balance["balanced"] >= 0.99
    assert balance["contiguous"] == 0.74  # 4, 12, 17 and 17 thousand keys for a query.
    for arguments in ("--seq-len 16 --prompt 9", "--prompt 1k --no-causal", "--completions 2"):
        result = CliRunner().invoke(main, ["plan", *arguments.split()])
        assert (result.exit_code, "--prompt" in result.output.splitlines()[-1]) == (2, True)


def _milliseconds(arguments):
    rows = _plan(f"--layout zigzag --head-split 1 {arguments}")
    return (rows.get(("zigzag", "ring*")) or rows["zigzag", "ring"]).milliseconds


def test_plan_takes_the_speeds_of_the_kernel_and_of_each_link():
    usual = _milliseconds("")
    assert _milliseconds("--tflops 360") == pytest.approx(2 * usual, rel=0.1)
    assert _milliseconds("--link 5") > 5 * usual
    assert _milliseconds("--network 5") == usual
    assert _milliseconds("--network 5 --node-size 4") > 5 * usual


@pytest.mark.parametrize(
    "arguments",
    [
        "--seq-len 1",
        "--seq-len 5 --ranks 1",
        "--seq-len 9 --ranks 16 --head-split 2 --node-size 3",
        "--seq-len 64k --head-split 8 --layout zigzag",
        "--seq-len 64k --ranks 100 --documents 0,60k,0,4k --no-causal --window 0 --layout balanced",
    ],
)
def test_plan_takes_odd_rings(arguments):
    assert all(0 <= efficiency <= 1 for *_, efficiency in _plan(arguments).values())


@pytest.mark.parametrize("layout", ["contiguous", "balanced"])
def test_plan_counts_the_bytes_that_a_ring_sends(layout):
    bench = measure.Bench(4, 2, 8, torch.bfloat16, torch.device("cpu"), "auto", 0)
    boundaries = (0, 20, 110, 128)
    mask = make_mask(128, 128, True, (None, None), (boundaries,), None)
    for row in forecast(mask, Load(1, 4, 2, 8, 8, 2), Machine(4, on_host=True), layout):

        def on_rank(transport, strategy=row.schedule.strategy):
            ring = Ring(128, transport, layout=layout, cu_seqlens=boundaries, strategy=strategy)
            bench.step(bench.tensors(32), ring=ring)
            return transport.bytes_sent

        assert max(run_threads(4, on_rank)) == row.footprint.sent


def test_plan_draws(tmp_path):
    pytest.importorskip("matplotlib")
    _plan(f"--seq-len 4k --ranks 4 --documents 3k,1k --layout balanced --plot {tmp_path}/plan.png")
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--seq-len lots", "no number of tokens"),
        ("--seq-len 0", "--seq-len is 0"),
        ("--documents 1k,2k", "add up to 3072"),
        ("--documents medium", "'short', 'long' or lengths"),
        ("--kv-heads 5", "must divide --heads"),
        ("--head-split 3", "--head-split 3 must divide"),
        ("--link nan", "finite"),
        ("--network nan", "--network is nan"),
        ("--tflops 1e300", "--tflops"),
        ("--seq-len 2047M", "Use more --ranks"),
        ("--ranks 1000000000", "--ranks"),
        ("--lora-rank 8", "Name one with --model"),
        ("--model x --no-causal", "--causal describes a single layer"),
        ("--model x --ranks 12", "--node-size 8 must divide"),
        ("--model x --seq-len 1000M", "Change --seq-len or --ranks"),
        ("--model x --gpu-memory nan", "not a number"),
    ],
)
def test_plan_refuses_bad_input(arguments, message):
    result = CliRunner().invoke(main, ["plan", *arguments.split()])
    assert result.exit_code == 2
    assert message in result.output


def test_plan_knows_that_peer_memory_helps_only_within_a_node():
    assert _milliseconds("--peer-memory") < 0.97 * _milliseconds("")
    assert _milliseconds("--peer-memory --node-size 1") == _milliseconds("--node-size 1")


def test_plan_without_a_model_does_not_import_transformers():
    code = (
        "from ring_attention.cli import main; main(['plan', '--seq-len=8'], standalone_mode=False)"
    )
    check = "import sys; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", f"{code}; {check}"], check=True, capture_output=True)
