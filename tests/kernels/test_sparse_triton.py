"""The sparse Triton kernels without a GPU: their results in the interpreter, and their builds."""

from unittest import mock

import pytest
import torch

import triton_interpreter
from ring_kernels.sparse_contract import Scoring, SparseFeatures
from sparse_checks import Attending, selecting

pytest.importorskip("triton")

from ring_kernels.triton.sparse import attention, selector

interpreted = triton_interpreter.interpreted
FP32 = torch.float32

ATTENDING = {
    "walk": Attending(SparseFeatures(FP32, 20, 8, 3, 5, False, True, True), 2, 5, 30, 9, True, 1),
    "fine blocks": Attending(SparseFeatures(FP32, 16, 16, 8, 3), 2, 4, 40, 3, batch=1),
    "large blocks": Attending(SparseFeatures(FP32, 16, 16, 16, 64, key_mask=True), 1, 4, 14, 2),
    "latent, by tile": Attending(
        SparseFeatures(FP32, 24, 16, 2, 4, True, deterministic=True), 1, 4, 9, 3
    ),
    "latent, scattered": Attending(
        SparseFeatures(FP32, 160, 128, 20, 1, True), 1, 4, 300, 20, batch=1
    ),
    "scattered in order": Attending(
        SparseFeatures(torch.float16, 16, 24, 9, 2, deterministic=True), 2, 4, 99, 3, batch=1
    ),
}
SELECTING = {
    "runs": selecting(FP32, 16, 3, Scoring(7), 4, 4500, weighted=True, key_mask=True),
    "heads of K": selecting(FP32, 20, 4, Scoring(7), 5, 90, 2),
    "large blocks": selecting(FP32, 16, 2, Scoring(3, False, 16, True), 4, 150, key_mask=True),
    "odd blocks": selecting(FP32, 16, 2, Scoring(3, block=3), 5, 50, weighted=True),
}


def _attend(name):
    ATTENDING[name].check(attention, "cpu")


@pytest.mark.parametrize("name", ATTENDING)
def test_attention(interpreted, name):
    interpreted(_attend, name)


def _select(name):
    SELECTING[name].check(selector, "cpu")


@pytest.mark.parametrize("name", SELECTING)
def test_selection(interpreted, name):
    interpreted(_select, name)


def _in_small_chunks():
    with (
        mock.patch.object(attention, "SCRATCH_BYTES", 1),
        mock.patch.object(attention, "_SEGMENT_ROWS", 1),
        mock.patch.object(selector, "SCRATCH_BYTES", 1),
    ):
        _attend("large blocks")
        _attend("scattered in order")
        _select("heads of K")


def test_chunks_of_one_query_give_the_same(interpreted):
    interpreted(_in_small_chunks)


def _select_from_nan():
    SELECTING["odd blocks"].check_not_finite(selector, "cpu")


def test_scores_that_are_not_finite_select_visible_keys(interpreted):
    interpreted(_select_from_nan)
