"""The trial of kernels on a new kind of GPU. Here the reference plays the kernels, on the CPU."""

import math
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("cuda.bindings", reason="needs PyTorch's CUDA build, which brings NVRTC")

from ring_attention import attention, decode
from ring_kernels import choice, cuda, reference
from ring_kernels.contract import Features, Partial
from ring_kernels.cuda import compiler, trial

GPU = torch.device("cuda", 0)
PLAIN = Features(torch.bfloat16, 64, 64)


class Kernels:
    """In place of `step`. `spoil(name, x, block)` may change each result."""

    def __init__(self):
        self.runs, self.spoil, self.gpu = 0, lambda name, x, block: x, "RTX 4090"

    def forward(self, family, q, block, settings, carry, result):
        self.runs += carry.out is None
        wide = Partial(result.out.float(), result.lse)
        reference.forward(q, block, settings, carry, wide)
        result.out.copy_(self.spoil("the output", wide.out, block))

    def Backward(self, family, saved, settings):
        backward, blocks = reference.Backward(saved, settings), []

        def step(block, *rest):
            blocks.append(block)
            dk, dv = backward.step(block, *rest)
            return self.spoil("dK", dk, block), self.spoil("dV", dv, block)

        return SimpleNamespace(
            step=step, finish=lambda: self.spoil("dQ", backward.finish(), blocks[0])
        )


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    fake, fault = Kernels(), trial._fault
    monkeypatch.setenv("RING_ATTENTION_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: fake.gpu)
    monkeypatch.setattr(trial, "step", fake)
    monkeypatch.setattr(trial, "_fault", lambda x, _, *rest: fault(x, torch.device("cpu"), *rest))
    new_process()
    yield fake
    new_process()


def new_process():
    for cached in (trial.failure, cuda._family, choice._warn_once, choice.choose):
        cached.cache_clear()


def unsupported_reason(**changes):
    return choice.unsupported_reason("cuda", GPU, PLAIN._replace(**changes))


def test_a_pass_is_remembered_for_these_binaries_on_this_kind_of_gpu(kernels, monkeypatch):
    assert unsupported_reason() is None
    new_process()
    assert unsupported_reason() is None
    assert kernels.runs == 1
    assert unsupported_reason(dtype=torch.float16) is None
    assert unsupported_reason(d=40, dv=40) is None
    assert kernels.runs == 3
    kernels.gpu = "L40S"
    new_process()
    assert unsupported_reason() is None
    monkeypatch.setattr(compiler, "version", lambda: (99, 0))
    new_process()
    assert unsupported_reason() is None
    assert kernels.runs == 5


def test_every_binary_has_a_trial_of_its_own(kernels):
    for count, changes in enumerate([{}, {"dv": 40}, {"softcap": True}, {"key_mask": True}], 1):
        assert unsupported_reason(**changes) is None
        assert kernels.runs == count


def test_a_call_asks_for_the_trial_of_its_own_binaries(monkeypatch):
    asked = []
    monkeypatch.setattr(reference, "unsupported_reason", lambda *call: asked.append(call[-1]))
    choice.choose.cache_clear()
    q, k, v = torch.ones(1, 3, 1, 11), torch.ones(1, 3, 1, 11), torch.ones(1, 3, 1, 7)
    attention(q, k, v, softcap=3.0, backend="reference")
    decode(q, k, v, key_mask=torch.ones(1, 3, dtype=torch.bool), backend="reference")
    plain = Features(torch.float32, 11, 7)
    assert asked == [plain._replace(softcap=True), plain._replace(key_mask=True)]


@pytest.mark.parametrize("factor", [0, 1.02, math.nan])
@pytest.mark.parametrize("wrong", ["the output", "dQ", "dK", "dV"])
def test_any_wrong_result_fails_and_is_not_remembered(kernels, wrong, factor):
    kernels.spoil = lambda name, x, block: x * factor if name == wrong else x
    assert f"on this RTX 4090: {wrong} differs from the reference" in unsupported_reason()
    assert not list(compiler.cache_folder().iterdir())


def test_auto_then_warns_and_takes_triton_and_cuda_raises(kernels, monkeypatch):
    targets = pytest.importorskip("ring_kernels.triton.targets")
    monkeypatch.setattr(targets, "target_of", lambda device: targets.TritonTarget(89, 128))
    kernels.spoil = lambda name, x, block: x if block.key_mask is None else 2 * x
    call = GPU, PLAIN._replace(key_mask=True)
    with pytest.warns(RuntimeWarning, match="slower backend than 'cuda'.*failed their trial"):
        assert choice.choose("auto", *call).__name__.endswith("triton")
    with pytest.raises(RuntimeError, match=r"failed their trial.*Use backend='auto'"):
        choice.choose("cuda", *call)


def test_an_error_fails_it_but_a_full_gpu_does_not(kernels):
    def fail(*arguments):
        raise error

    kernels.spoil, error = fail, torch.OutOfMemoryError("full")
    with pytest.raises(torch.OutOfMemoryError):
        unsupported_reason()
    error = RuntimeError("The CUDA driver could not load fold_keys.")
    assert unsupported_reason().endswith("could not load fold_keys")


def test_it_leaves_the_callers_state_alone(kernels):
    before = torch.get_rng_state()
    with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
        assert unsupported_reason(dtype=torch.float16) is None
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("capability", "kib", "reason"), [((7, 5), 64, "8.0 or later"), ((8, 9), 99, "163 KiB")]
)
def test_a_stand_in_is_refused_where_it_does_not_fit(kernels, monkeypatch, capability, kib, reason):
    properties = SimpleNamespace(shared_memory_per_block_optin=kib * 1024)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert reason in choice.unsupported_reason("cuda:sm_80", GPU, PLAIN)
