"""`ring-attention plan`."""

import pytest
import torch
from click.testing import CliRunner

from ring_attention import Ring
from ring_attention.cli import main
from ring_attention.masks import make_mask
from ring_attention.planning.cost import Speeds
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
    ideal = 3.5 * 4 * 65536**2 / 2 * 32 * 128 / 600e12 / 8 * 1e3
    assert milliseconds * efficiency == pytest.approx(ideal, rel=0.01)
    assert _plan("--layout zigzag --link 5")["zigzag", "ring*"][4] > 5 * milliseconds


@pytest.mark.parametrize("layout", ["contiguous", "balanced"])
def test_plan_counts_the_bytes_that_a_ring_sends(layout):
    bench = measure.Bench(4, 2, 8, torch.bfloat16, torch.device("cpu"), "auto", 0)
    boundaries = (0, 20, 110, 128)
    mask = make_mask(128, 128, True, (None, None), (boundaries,), None)
    for row in forecast(Setup(mask, 4, 1, 4, 2, 8, 2, Speeds(1e12, 1e9)), layout):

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
    ],
)
def test_plan_refuses_bad_input(arguments, message):
    result = CliRunner().invoke(main, ["plan", *arguments.split()])
    assert result.exit_code == 2
    assert message in result.output
