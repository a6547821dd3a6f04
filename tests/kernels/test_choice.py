"""Which backend "auto" takes on a GPU, and when it warns, with a stand-in for the GPU."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import fake_cudnn
from ring_kernels import choice, trial
from ring_kernels.contract import Features
from ring_kernels.cuda import bindings, compiler

pytest.importorskip("triton")

from ring_kernels.triton import targets


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(targets, "target_of", lambda device: targets.TritonTarget(90, 132))
    properties = SimpleNamespace(shared_memory_per_block_optin=227 * 1024)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(bindings, "import_error", None)
    monkeypatch.setattr(compiler, "version", lambda: (13, 0))
    monkeypatch.setattr(trial, "failure", lambda *_: None)
    fake_cudnn.install(monkeypatch, present=False)
    choice.warn_once.cache_clear()
    yield
    fake_cudnn.forget()


def auto(dtype=torch.bfloat16, head_size=128, device="cuda:0", **options):
    """The chosen backend's name, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        features = Features(dtype, head_size, head_size, **options)
        backend = choice.choose.__wrapped__("auto", torch.device(device), features)
    return backend.__name__.split(".")[-1], [str(warning.message) for warning in caught]


def _no_library():
    raise RuntimeError("libnvrtc.so.13 was not found")


@pytest.mark.parametrize(
    ("owner", "name", "broken", "cause"),
    [
        (bindings, "import_error", ImportError("no cuda"), "pip install cuda-bindings"),
        (compiler, "version", _no_library, "libnvrtc.so.13"),
        (compiler, "version", lambda: (12, 1), "12.3 or later, not 12.1"),
    ],
)
def test_it_warns_once_and_only_where_the_backend_would_run(
    monkeypatch, owner, name, broken, cause
):
    assert auto() == ("cuda", [])
    monkeypatch.setattr(owner, name, broken)
    assert auto(torch.float32) == auto(head_size=512) == ("triton", [])
    assert auto(device="cpu") == auto(head_size=513) == ("reference", [])
    with monkeypatch.context() as blackwell:
        blackwell.setattr(torch.cuda, "get_device_capability", lambda device: (10, 0))
        assert auto(softcap=True) == ("triton", [])
    chosen, [warning] = auto()
    assert chosen == "triton"
    assert cause in warning
    assert auto(torch.float16, 64) == ("triton", [])


def test_heads_that_only_16_bits_fit_warn_in_fp32():
    chosen, [warning] = auto(torch.float32, 512)
    assert chosen == "reference"
    assert "head size in torch.float32 is 256, not 512" in warning


def test_only_hoppers_cuda_kernels_are_deterministic(monkeypatch):
    assert auto(deterministic=True) == ("cuda", [])
    assert "not deterministic" in choice.unsupported_reason(
        "cuda:sm_86", torch.device("cuda:0"), Features(torch.bfloat16, 128, 128, deterministic=True)
    )


def test_a_missing_triton_warns_unless_it_is_not_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "ring_kernels.triton", None)
    assert auto() == ("cuda", [])
    assert auto(torch.float64) == ("reference", [])
    chosen, [warning] = auto(torch.float32)
    assert chosen == "reference"
    assert "'triton', because it failed to import" in warning


@pytest.mark.parametrize("modifier", ["dropout", "alibi_slopes"])
def test_a_modifier_takes_triton_and_cuda_refuses_it_by_name(modifier):
    assert auto(modifiers=(modifier,)) == ("triton", [])
    features = Features(torch.bfloat16, 128, 128, modifiers=(modifier,))
    with pytest.raises(RuntimeError, match=f"takes no {modifier}. Use backend='auto'"):
        choice.choose("cuda", torch.device("cuda:0"), features)


@pytest.mark.parametrize("capability", [(10, 0), (10, 3)])
def test_blackwell_takes_cudnn_or_is_told_once_of_the_extra(monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    beyond_it = [{"softcap": True}, {"decoding": True}, {"modifiers": ("dropout",)}]
    beyond_it += [{"dtype": torch.float32}, {"head_size": 256, "key_mask": True}]
    assert [auto(**options) for options in beyond_it] == [("triton", [])] * 5
    chosen, [warning] = auto()
    assert (chosen, auto(torch.float16, 64)) == ("triton", ("triton", []))
    assert "pip install 'ring-attention[cudnn]'" in warning

    fake_cudnn.install(monkeypatch)
    assert auto() == auto(key_mask=True, deterministic=True) == auto(head_size=256) == ("cudnn", [])
    assert [auto(**options) for options in beyond_it] == [("triton", [])] * 5
    assert "1.35.1" in choice._load("cudnn").trial_key("cuda:0", Features(torch.bfloat16, 64, 64))


@pytest.mark.parametrize(
    ("capability", "fastest"), [((9, 0), "cuda"), ((12, 0), "cuda"), ((12, 1), "triton")]
)
def test_cudnn_is_neither_taken_nor_missed_on_other_gpus(monkeypatch, capability, fastest):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert auto() == (fastest, [])
    with pytest.raises(RuntimeError, match=r"\[cudnn\]|needs compute capability"):
        choice.choose("cudnn", torch.device("cuda:0"), Features(torch.bfloat16, 128, 128))
    fake_cudnn.install(monkeypatch)
    assert auto() == (fastest, [])
