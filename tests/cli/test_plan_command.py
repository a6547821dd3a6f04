"""`ring-attention plan`."""

import pytest
import torch
from click.testing import CliRunner

from ring_attention import Ring
from ring_attention.cli import main
from ring_attention.masks import make_mask
from ring_attention.planning.forecast import Setup, forecast
from support import ring_measures as measure
from support.stand_ins import run_threads


def _plan(arguments):
    result = CliRunner().invoke(main, ["plan", *arguments.split()])
    assert result.exit_code == 0, result.output
    rows = [line.replace(",", "").split() for line in result.output.splitlines()[2:-1]]
    return {(layout, strategy): list(map(float, rest)) for layout, strategy, *rest in rows}


def test_plan_compares_every_layout_and_strategy():
    rows = _plan("--seq-len 64k --ranks 8")
    assert len(rows) == 8
    assert rows["contiguous", "ring*"][1] == 0.53
    steps, balance, _, _, milliseconds, efficiency = rows["zigzag", "ring*"]
    assert (steps, balance) == (8, 1)
    ideal = 4 * 65536**2 / 2 * 32 * 128 * (1 / 720e12 + 2.5 / 650e12) / 8 * 1e3
    assert ideal < milliseconds * efficiency < 1.03 * ideal


def test_plan_balances_a_shared_prompt():
    rows = _plan("--seq-len 32k --prompt 16k --completions 8 --ranks 4")
    balance = {layout: row[1] for (layout, _), row in rows.items()}
    assert balance["balanced"] >= 0.99
    assert balance["contiguous"] == 0.74  # 4, 12, 17 and 17 thousand keys for a query.
    for arguments in ("--seq-len 16 --prompt 9", "--prompt 1k --no-causal", "--completions 2"):
        result = CliRunner().invoke(main, ["plan", *arguments.split()])
        assert (result.exit_code, "--prompt" in result.output.splitlines()[-1]) == (2, True)


def _milliseconds(arguments):
    rows = _plan(f"--layout zigzag {arguments}")
    return (rows.get(("zigzag", "ring*")) or rows["zigzag", "ring"])[4]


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
    for row in forecast(Setup(mask, 4, 4, 2, 8, 2), layout):

        def on_rank(transport, strategy=row.schedule.strategy):
            ring = Ring(128, transport, layout=layout, cu_seqlens=boundaries, strategy=strategy)
            bench.step(bench.tensors(32), ring=ring)
            return transport.bytes_sent

        assert max(run_threads(4, on_rank)) == row.bytes_sent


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
    ],
)
def test_plan_refuses_bad_input(arguments, message):
    result = CliRunner().invoke(main, ["plan", *arguments.split()])
    assert result.exit_code == 2
    assert message in result.output


def test_plan_knows_that_peer_memory_helps_only_within_a_node():
    assert _milliseconds("--peer-memory") < 0.97 * _milliseconds("")
    assert _milliseconds("--peer-memory --node-size 1") == _milliseconds("--node-size 1")
