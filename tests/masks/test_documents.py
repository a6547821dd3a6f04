"""Packed documents as a value."""

import copy
import pickle

import pytest
import torch

from ring_attention.masks import WindowMask, make_mask
from ring_attention.masks.boundaries import read_documents


def _read(rows):
    return read_documents("cu_seqlens", torch.tensor(rows))


def test_documents_equal_their_rows_however_they_were_made():
    rows = ((0, 3, 9), (0, 9, 9))
    documents = _read(rows)
    for same in (
        rows,
        _read(rows),
        copy.deepcopy(documents),
        pickle.loads(pickle.dumps(documents)),
    ):
        assert documents == same
        assert not documents != same  # noqa: SIM202
        assert hash(documents) == hash(same)
    assert make_mask(9, 9, True, (None, None), documents, None) == WindowMask(rows, rows, None, 0)


@pytest.mark.parametrize("other", [[[0, 0, 0, 1]], [[0, 0], [0, 0]], [[0, 0, 0]]])
def test_other_documents_have_another_digest(other):
    assert _read([[0, 0, 0, 0]]) != _read(other)
    assert _read([[0, 0, 0, 0]]).digest != _read(other).digest


def test_a_warm_mask_hashes_and_compares_without_reading_its_boundaries():
    reads = []

    class Counted(int):
        def __hash__(self):
            reads.append(self)
            return super().__hash__()

        def __eq__(self, other):
            reads.append(self)
            return super().__eq__(other)

    rows = [(tuple(map(Counted, range(101))),) for _ in range(2)]
    first, second = (make_mask(100, 100, True, (None, None), each, None) for each in rows)
    plans = {first: "plan"}
    assert plans[second] == "plan"
    assert reads
    reads.clear()
    assert plans[second] == "plan"
    assert not reads


def test_documents_first_used_in_inference_mode_serve_outside_it():
    mask = make_mask(4, 4, True, (None, None), _read([0, 1, 4]), None)
    with torch.inference_mode():
        mask.intervals(torch.arange(4))
    intervals = mask.intervals(torch.arange(4))
    assert not intervals.is_inference()
    assert intervals.tolist() == [[[0, 1, 1, 1], [1, 2, 3, 4]]]
