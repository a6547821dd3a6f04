"""The hybrid benchmark's comparison of real ranks, on a tiny model."""

from unittest import mock

import pytest
import torch
from click.testing import CliRunner

pytest.importorskip("transformers")

import bench_hybrid
from ring_attention.nn import states


def _run():
    options = ["--small", "--tokens", "64", "--steps", "2", "--device", "cpu"]
    result = CliRunner().invoke(bench_hybrid.main, options, catch_exceptions=False)
    return result.exit_code


def _run_without_states():
    with mock.patch.object(states, "_entering", lambda _, x: x * torch.zeros(())):
        return _run()


def test_it_passes_only_if_states_cross_between_ranks(ranks):
    assert ranks.run(2, _run) == [0, 0]
    assert ranks.run(2, _run_without_states) == [1, 1]
