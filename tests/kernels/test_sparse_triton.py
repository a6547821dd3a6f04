"""The sparse Triton kernels without a GPU: their results in the interpreter, and their builds."""

from unittest import mock

import pytest
import torch

import triton_interpreter
from ring_kernels.sparse_contract import Scoring, SparseFeatures
from sparse_checks import Attending, selecting

pytest.importorskip("triton")

from ring_kernels.triton.sparse import attention, chunks, inverted, kept, passes, selector
from ring_kernels.triton.sparse.tiles import Tile, attention_tiles
from support.triton_builds import GPUS, compiling_for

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
        mock.patch.object(chunks, "SCRATCH_BYTES", 1),
        mock.patch.object(inverted, "_SEGMENT_ROWS", 1),
    ):
        _attend("large blocks")
        _attend("scattered in order")
        _select("heads of K")


def test_chunks_of_one_query_give_the_same(interpreted):
    interpreted(_in_small_chunks)


def _keeping_tiles(*arguments):
    walk_dq, kept = Tile(32, 32, 4, 2), Tile(64, 16, 4, 2)
    return attention_tiles(*arguments)._replace(walk_dq=walk_dq, kept=kept)


@mock.patch.object(passes, "attention_tiles", _keeping_tiles)
@mock.patch.object(kept, "_SEGMENT", 2)
def _keeping_weights():
    Attending(SparseFeatures(FP32, 20, 8, 14, 5), 1, 5, 20, 6).check(attention, "cpu")
    # Chunks of three queries have parts of one.
    with mock.patch.object(chunks, "SCRATCH_BYTES", 160):
        Attending(SparseFeatures(FP32, 8, 8, 2, 5), 1, 4, 20, 6, batch=1).check(attention, "cpu")


def test_a_walk_can_keep_its_weights(interpreted):
    interpreted(_keeping_weights)


def _select_from_nan():
    SELECTING["odd blocks"].check_not_finite(selector, "cpu")


def test_scores_that_are_not_finite_select_visible_keys(interpreted):
    interpreted(_select_from_nan)


def _attention(dtype, d, dv, group, block, blocks, latent=False):
    features = SparseFeatures(dtype, d, dv, group, block, latent, True, block > 1)
    case = Attending(features, 1, 4, blocks, 2, batch=1)
    return lambda: case.results(attention, *case.inputs("cpu"))


def _selection(dtype, d, heads):
    case = selecting(dtype, d, heads, Scoring(4), 4, 64, weighted=True, key_mask=True)
    return lambda: selector.select(*case.inputs("cpu"), case.features.scoring)


# The calls that come nearest to each GPU's shared memory. sm_80 has the tiles of sm_86.
BUILDS = {
    "sm_90 walk": _attention(torch.bfloat16, 256, 256, 12, 4, 3),
    "sm_90 latent": _attention(torch.bfloat16, 576, 512, 128, 16, 3, latent=True),
    "sm_86 fp32": _attention(FP32, 320, 256, 32, 1, 9, latent=True),
    "sm_80 selection": _selection(torch.bfloat16, 512, 64),
}


@pytest.mark.parametrize("name", BUILDS)
def test_tiles_fit_shared_memory(name):
    gpu = name.split()[0]
    with compiling_for(gpu) as launches:
        BUILDS[name]()
    needed = {launch.binary.name: launch.binary.metadata.shared for launch in launches}
    assert 2**14 < max(needed.values()) <= GPUS[gpu].shared_memory, needed
