"""Which sparse backend runs a call, and the trial that an untested one must pass."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ring_kernels import choice, sparse_choice, sparse_reference, sparse_trial, trial
from ring_kernels.sparse_contract import Chosen, Scoring, SelectFeatures, SparseFeatures

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
ATTENDING = SparseFeatures(torch.bfloat16, 24, 16, group=4, block=4, key_mask=True)
SELECTING = SelectFeatures(torch.bfloat16, 8, 2, 1, Scoring(20), weighted=True, key_mask=True)


def _kernels(**changed):
    return SimpleNamespace(**vars(sparse_reference) | changed)


def _ignoring(field):
    def forward(q, keys, *rest):
        whole = {"key_mask": None, "lengths": (keys.indices >= 0) * keys.block}
        return sparse_reference.forward(q, keys._replace(**{field: whole[field]}), *rest)

    return _kernels(forward=forward)


def _descending(*arguments):
    return Chosen(*(x.flip(-1) for x in sparse_reference.select(*arguments)))


@pytest.mark.parametrize(
    ("kernels", "features", "fault"),
    [
        (sparse_reference, ATTENDING, None),
        (sparse_reference, ATTENDING._replace(block=1, key_mask=False, latent=True), None),
        (sparse_reference, SELECTING._replace(scoring=Scoring(5, False, 3, True)), None),
        (_ignoring("key_mask"), ATTENDING, "the output differs"),
        (_ignoring("lengths"), ATTENDING, "the output differs"),
        (_kernels(select=_descending), SELECTING, "the selection differs"),
    ],
)
def test_the_trial_tells_right_kernels_from_wrong_ones(kernels, features, fault):
    found = sparse_trial.fault(kernels, CPU, features)
    assert found is None if fault is None else found.startswith(fault)


@pytest.fixture
def listed(monkeypatch, tmp_path):
    """The kernels of a backend called "fast", on a stand-in GPU whose trials run on the CPU."""
    modules, fault = {"fast": _kernels(), "slow": sparse_reference}, sparse_trial.fault
    monkeypatch.setenv("RING_ATTENTION_CACHE", str(tmp_path))
    monkeypatch.setattr(sparse_choice, "SPARSE_BACKENDS", {"fast": "fast", "reference": "slow"})
    monkeypatch.setattr(sparse_choice, "_load", modules.get)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "RTX 4090")
    monkeypatch.setattr(trial, "pickle", mock.Mock())
    monkeypatch.setattr(trial.subprocess, "run", mock.Mock(side_effect=OSError))
    monkeypatch.setattr(sparse_trial, "fault", lambda kernels, _, x: fault(kernels, CPU, x))
    caches = sparse_choice.choose_sparse, sparse_choice._trial_failure, choice.warn_once
    for cached in caches:
        cached.cache_clear()
    yield modules["fast"]
    for cached in caches:
        cached.cache_clear()


def test_auto_takes_the_first_backend_that_can_and_warns_of_the_reference(listed):
    listed.unsupported_reason = lambda device, x: "it has no softcap" if x.softcap else None
    listed.trial_key = lambda device, features: "its code"
    assert sparse_choice.choose_sparse("auto", GPU, ATTENDING) is listed
    assert sparse_choice.choose_sparse("auto", CPU, ATTENDING) is sparse_reference
    capped = ATTENDING._replace(softcap=True)
    with pytest.warns(RuntimeWarning, match="because it has no softcap"):
        assert sparse_choice.choose_sparse("auto", GPU, capped) is sparse_reference
    with pytest.raises(RuntimeError, match="cannot run this call: it has no softcap"):
        sparse_choice.choose_sparse("fast", GPU, capped)


def test_kernels_that_fail_their_trial_are_not_used(listed):
    listed.forward, listed.trial_key = _ignoring("key_mask").forward, lambda *_: "its code"
    with pytest.warns(RuntimeWarning, match="failed their trial on this RTX 4090"):
        assert sparse_choice.choose_sparse("auto", GPU, ATTENDING) is sparse_reference
