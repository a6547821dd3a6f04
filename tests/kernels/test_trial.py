"""The trial of kernels on a new kind of GPU. Here the reference plays the kernels, on the CPU."""

import math
import os
import signal
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("cuda.bindings", reason="needs PyTorch's CUDA build, which brings NVRTC")
pytest.importorskip("triton")

import fake_cudnn
import triton_interpreter
from ring_attention import attention, decode
from ring_kernels import choice, cuda, cudnn, reference, trial
from ring_kernels import triton as triton_backend
from ring_kernels.contract import Features, Partial
from ring_kernels.cuda import compiler
from ring_kernels.triton import targets

interpreted = triton_interpreter.interpreted

CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)
PLAIN = Features(torch.bfloat16, 64, 64)


class Kernels:
    """In place of a backend's kernels. `spoil(name, x, block)` may change each result."""

    def __init__(self, spoil=lambda name, x, block: x):
        self.runs, self.spoil, self.gpu, self.arch = 0, spoil, "RTX 4090", 89
        self.factors = {}  # Of the results that belong to no block.

    def output_dtype(self, dtype):
        return dtype

    def forward(self, q, block, settings, carry, result):
        self.runs += carry.out is None
        wide = Partial(result.out.float(), result.lse)
        reference.forward(q, block, settings, carry, wide)
        result.out.copy_(self.spoil("the output", wide.out, block))

    def Backward(self, saved, settings):
        backward, blocks = reference.Backward(saved, settings), []

        def step(block, *rest):
            blocks.append(block)
            dk, dv = backward.step(block, *rest)
            return self.spoil("dK", dk, block), self.spoil("dV", dv, block)

        return SimpleNamespace(
            step=step,
            finish=lambda: self.spoil("dQ", backward.finish(), blocks[0]),
            delta=backward.delta * self.factors.get("delta", 1),
        )

    def sum_rows(self, source, target, table, carry):
        reference.sum_rows(source, target, table, carry)
        name = "a copy of rows" if len(table.table) == 2 else "a sum of rows"
        target.v.mul_(self.factors.get(name, 1))


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    """Those of both backends on a stand-in GPU. No process starts, so trials run in this one."""
    fake, fault = Kernels(), trial._fault
    monkeypatch.setenv("RING_ATTENTION_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(fake.arch, 10))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: fake.gpu)
    monkeypatch.setattr(targets, "target_of", lambda device: targets.TritonTarget(fake.arch, 128))
    monkeypatch.setattr(trial.subprocess, "run", mock.Mock(side_effect=OSError))
    monkeypatch.setattr(trial, "_fault", lambda _, __, features: fault(fake, CPU, features))
    fake_cudnn.install(monkeypatch, present=False)
    new_process()
    yield fake
    new_process()
    fake_cudnn.forget()


def new_process():
    for cached in (choice._trial_failure, cuda._family, choice.warn_once, choice.choose):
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
    assert asked == [plain._replace(softcap=True), plain._replace(key_mask=True, decoding=True)]


@pytest.mark.parametrize("factor", [0, 1.02, math.nan])
@pytest.mark.parametrize(
    "wrong", ["the output", "dQ", "dK", "dV", "delta", "a copy of rows", "a sum of rows"]
)
def test_any_wrong_result_fails_and_is_not_remembered(kernels, wrong, factor):
    kernels.factors[wrong] = factor
    kernels.spoil = lambda name, x, block: x * factor if name == wrong else x
    assert f"on this RTX 4090: {wrong} differs from the reference" in unsupported_reason()
    assert not list(compiler.cache_folder().iterdir())


def test_auto_then_warns_and_takes_triton_and_cuda_raises(kernels):
    kernels.spoil = lambda name, x, block: 2 * x if kernels.runs == 1 else x
    with pytest.warns(RuntimeWarning, match="slower backend than 'cuda'.*failed their trial"):
        assert choice.choose("auto", GPU, PLAIN) is triton_backend
    assert kernels.runs == 2
    with pytest.raises(RuntimeError, match=r"failed their trial.*Use backend='auto'"):
        choice.choose("cuda", GPU, PLAIN)


@pytest.mark.filterwarnings("ignore:.*slower backend than 'cudnn'")
@pytest.mark.parametrize("arch", [100, 103, 121, "gfx942"])
def test_triton_stands_one_too(kernels, monkeypatch, arch):
    kernels.arch = arch
    if arch == "gfx942":
        monkeypatch.setattr(torch.version, "cuda", None)
    assert choice.choose("auto", GPU, PLAIN) is triton_backend
    assert choice.choose("auto", GPU, PLAIN._replace(deterministic=True)) is triton_backend
    assert kernels.runs == 1
    kernels.spoil = lambda name, x, block: x if block.alibi_slopes is None else 2 * x
    with pytest.warns(RuntimeWarning, match="uses 'reference'.*'triton'.*failed their trial"):
        assert choice.choose("auto", GPU, PLAIN._replace(modifiers=("alibi_slopes",))) is reference


@pytest.mark.parametrize("arch", [100, 103])
def test_cudnn_stands_one_on_blackwell_or_triton_takes_over(kernels, monkeypatch, arch):
    fake_cudnn.install(monkeypatch)
    properties = SimpleNamespace(shared_memory_per_block_optin=227 * 1024)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    kernels.arch = arch
    assert (choice.choose("auto", GPU, PLAIN), kernels.runs) == (cudnn, 1)
    kernels.spoil = lambda name, x, block: 2 * x if kernels.runs == 2 else x
    with pytest.warns(RuntimeWarning, match="slower backend than 'cudnn'.*failed their trial"):
        assert choice.choose("auto", GPU, PLAIN._replace(key_mask=True)) is triton_backend


def test_hopper_needs_none(kernels):
    kernels.arch = 90
    assert choice.choose("auto", GPU, PLAIN) is cuda
    assert choice.choose("auto", GPU, PLAIN._replace(dtype=torch.float32)) is triton_backend
    assert (kernels.runs, trial.subprocess.run.called) == (0, False)


@pytest.mark.parametrize(("device", "words"), [(GPU, "this GPU has 7.5"), ("mps", "for mps")])
def test_a_gpu_that_gets_only_the_reference_says_so(kernels, device, words):
    kernels.arch = 75
    with pytest.warns(RuntimeWarning, match=f"uses 'reference'.*{words}"):
        assert choice.choose("auto", torch.device(device), PLAIN) is reference


def test_a_cache_that_cannot_be_entered_costs_only_time(kernels, monkeypatch, tmp_path):
    def locked(function):  # No permission would stop root.
        def call(path, *rest, **options):
            if Path(path).is_relative_to(tmp_path):
                raise PermissionError(13, "Permission denied")
            return function(path, *rest, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("stat", "mkdir", "open", "utime"):
            patch.setattr(os, name, locked(getattr(os, name)))
        assert unsupported_reason() is None
    assert (kernels.runs, list(tmp_path.iterdir())) == (1, [])


def _kernels_that(behave, parent):
    """Only a process other than `parent` meets the behaviour."""

    def spoil(name, x, block):
        if behave == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if behave == "hang":
            time.sleep(600)
        if behave == "find no room":
            raise RuntimeError("The CUDA driver could not load it: CUDA_ERROR_OUT_OF_MEMORY.")
        print("A library's own output, with no end of line.", end="")
        return x

    if os.getpid() == parent:
        return Kernels(lambda name, x, block: x * math.nan)
    if behave == "are not admitted":
        raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable")
    return Kernels(spoil)


@pytest.mark.parametrize(
    ("behave", "fault"),
    [
        ("work", None),
        ("crash", "they ended their process, with status -9"),
        ("hang", "they did not finish in 3 s"),
        ("find no room", "the output differs from the reference by nan of its size"),
        ("are not admitted", "the output differs from the reference by nan of its size"),
    ],
)
def test_it_runs_in_a_process_of_its_own_wherever_one_can(monkeypatch, behave, fault):
    if behave == "hang":
        monkeypatch.setattr(trial, "DEADLINE", 3)
    assert trial._fault_apart(partial(_kernels_that, behave, os.getpid()), CPU, PLAIN) == fault


EVERYTHING = {"softcap": True, "key_mask": True, "modifiers": ("dropout", "alibi_slopes")}


def _triton_fault(features):
    return trial._fault(triton_backend, CPU, features)


@pytest.mark.parametrize(
    "features", [Features(torch.float32, 20, 8), Features(torch.float16, 1, 1, **EVERYTHING)]
)
def test_tritons_real_kernels_pass_it_in_the_interpreter(interpreted, features):
    assert interpreted(_triton_fault, features) is None


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("cuda:sm_86", PLAIN._replace(key_mask=True)),
        ("cudnn", PLAIN._replace(key_mask=True)),
        ("triton", Features(torch.float32, 64, 64)),
        ("triton", Features(torch.float16, 128, 128, **EVERYTHING)),
    ],
)
def test_real_kernels_pass_it_in_their_own_process(monkeypatch, name, features):
    if reason := choice._load(name).unsupported_reason(GPU, features):
        pytest.skip(reason)
    monkeypatch.setattr(trial, "_fault", lambda *_: "it ran in this process")
    assert trial._fault_apart(partial(choice._load, name), GPU, features) is None


def _faulting_kernels():
    def spoil(name, x, block):
        return x[torch.tensor([2**20], device=x.device)].cpu()  # A device-side assertion.

    return Kernels(spoil)


@pytest.mark.gpu
def test_a_fault_on_the_gpu_leaves_it_usable_here():
    assert trial._fault_apart(_faulting_kernels, GPU, PLAIN)
    assert torch.ones(3, device=GPU).sum() == 3


def test_an_error_fails_it_but_a_full_gpu_does_not(kernels):
    def fail(*arguments):
        raise error

    kernels.spoil, error = fail, torch.OutOfMemoryError("CUDA out of memory.")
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
