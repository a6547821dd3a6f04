"""The sparse benchmark's checks, on small cases and the reference."""

from unittest import mock

import pytest
import torch
from click.testing import CliRunner

import bench_sparse
from ring_kernels import sparse_reference
from ring_kernels.sparse_contract import Scoring, SelectFeatures, SparseFeatures
from support.sparse_cases import Attending, Selecting

SMALL = {
    "fine-8k": Attending(SparseFeatures(torch.float32, 8, 8, 2, 4), 2, 3, 64, 64, speedup=0),
    "select-1m": Selecting(
        SelectFeatures(torch.float32, 8, 2, 1, Scoring(3, block=4), True), 64, 16
    ),
}


def _run(case):
    options = ["--case", case, "--device", "cpu", "--contender", "reference", "--seconds", "1e-9"]
    with mock.patch.dict(bench_sparse.CASES, SMALL):
        return CliRunner().invoke(bench_sparse.main, options, catch_exceptions=False)


@pytest.mark.parametrize("case", SMALL)
def test_right_kernels_pass(case):
    result = _run(case)
    assert result.exit_code == 0, result.output
    assert f"{case}, reference" in result.output


def _without_dv(saved, keys, settings, sums, backward=sparse_reference.backward):
    return backward(saved, keys, settings, sums._replace(dv=sums.dv.clone()))


def _without_weights(q, weights, keys, scoring, select=sparse_reference.select):
    return select(q, None, keys, scoring)


@pytest.mark.parametrize(
    ("case", "name", "wrong"),
    [("fine-8k", "backward", _without_dv), ("select-1m", "select", _without_weights)],
)
def test_wrong_kernels_fail(case, name, wrong):
    with mock.patch.object(sparse_reference, name, wrong):
        result = _run(case)
    assert result.exit_code == 1
    assert "reference is wrong" in result.output
