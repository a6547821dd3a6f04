"""Offloaded checkpoints. On a CPU the same copies are made, from host memory to host memory."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ring_attention import attention
from ring_attention.checkpointing import offloaded
from ring_attention.runtime import offload, passes


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(offload, "PIECE_BYTES", 256)


def _layer(x, weight, dropout=0.0, seen=None):
    out = attention(x * weight, x.cos(), x, causal=True, dropout=dropout)
    if seen is not None:
        seen.extend(StorageWeakRef(y.untyped_storage()) for y in (x, out))
    return x + out.tanh() * weight


def _stack(call, layers=4, shape=(2, 2, 9, 8), layer=_layer, like=None, **options):
    torch.manual_seed(0)
    x = torch.randn(shape, **like or {}).requires_grad_()
    weight = torch.nn.Parameter(torch.rand(shape[-1], **like or {}))
    y = x.transpose(1, 2) * 2  # It is dense, but not contiguous.
    for _ in range(layers):
        y = call(layer, y, weight, **options)
    return y.float().square().sum(), (x, weight)


def _plainly(function, *args, **kwargs):
    return function(*args, **kwargs)


@pytest.mark.parametrize(("keep_attention", "passes_run"), [(True, 4), (False, 12)])
def test_gradients_are_exact_in_every_backward_pass(keep_attention, passes_run):
    expected = torch.autograd.grad(*_stack(_plainly, dropout=0.3))
    with mock.patch.object(passes, "forward", wraps=passes.forward) as forward:
        loss, leaves = _stack(offloaded, dropout=0.3, keep_attention=keep_attention)
        for _ in range(2):
            found = torch.autograd.grad(loss, leaves, retain_graph=True)
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert forward.call_count == passes_run


def test_only_the_last_checkpoint_stays_on_the_device_and_nothing_outlives_the_graph():
    seen = []
    gc.disable()
    try:
        loss, _ = _stack(offloaded, seen=seen)
        assert [storage.expired() for storage in seen] == [True] * 6 + [False] * 2
        latest = weakref.ref(offload._thread.latest())
        del loss
        assert latest() is None
        assert all(storage.expired() for storage in seen)
    finally:
        gc.enable()


def test_a_checkpoint_returns_while_the_next_is_differentiated():
    offloads, on_device = [], []

    def layer(x, weight):
        if len(offloads) < 4:
            offloads.append(offload._thread.latest())
        else:
            on_device.append([o._copies[1]._resident is not None for o in offloads])
        return _layer(x, weight)

    _stack(offloaded, layer=layer)[0].backward()
    assert on_device == [[i in (now - 1, now) for i in range(4)] for now in (3, 2, 1, 0)]


def test_a_tensor_that_changes_while_it_is_copied_is_refused():
    x = torch.randn(3, requires_grad=True) * 2
    y = offloaded(torch.sin, x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


def test_a_device_without_streams_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "get_device_module", lambda device: torch.mps)
    with pytest.raises(ValueError, match="no streams to copy on"):
        offloaded(torch.sin, torch.ones(3, requires_grad=True))


def test_a_full_host_is_not_taken_for_a_full_device():
    full = mock.patch.object(torch, "empty", side_effect=RuntimeError("out of memory"))
    with full, pytest.raises(RuntimeError, match=r"host memory .* keep_attention=False"):
        offload.HostCopy(torch.ones(3))


@pytest.mark.parametrize("whole", [False, True], ids=["a layer", "the caller"])
def test_compiled(whole):
    expected = torch.autograd.grad(*_stack(_plainly, layers=2))
    if whole:
        found = _stack(torch.compile(lambda *a: offloaded(*a) * 1, backend="aot_eager"), layers=2)
    else:
        found = _stack(offloaded, layers=2, layer=torch.compile(_layer, backend="aot_eager"))
    torch.testing.assert_close(torch.autograd.grad(*found), expected)


@pytest.mark.gpu
def test_on_a_gpu_gradients_match_and_memory_does_not_grow_with_depth(monkeypatch):
    monkeypatch.setattr(offload, "PIECE_BYTES", 2**22)
    # Many short rows, so that a copy takes longer than the compute that it must not race.
    case = {"shape": (64, 8, 256, 128), "like": {"device": "cuda", "dtype": torch.bfloat16}}

    def run(call, layers):
        torch.cuda.reset_peak_memory_stats()
        grads = torch.autograd.grad(*_stack(call, layers, **case))
        return torch.cuda.max_memory_allocated(), [x.float().cpu() for x in grads]

    (_, expected), (shallow, _) = run(_plainly, 6), run(offloaded, 3)
    deep, found = run(offloaded, 6)
    for x, reference in zip(found, expected, strict=True):
        assert (x - reference).norm() < 2e-2 * reference.norm()
    assert deep - shallow < 2**24  # One layer's input has twice as many bytes.


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x[:1, 1],
        lambda x: x[1, 1].expand(1),
        lambda x: x[1, 1].expand(4),
        lambda x: (x * 1j).conj(),
        lambda x: x.to_sparse(),
    ],
)
def test_inputs_of_any_layout(make):
    def gradient(call):
        weight = torch.ones((), requires_grad=True)
        x = make(torch.arange(9.0).view(3, 3))
        y = call(lambda x, weight: (x.to_dense() * weight + 1j).abs(), x, weight)
        return torch.autograd.grad(call(torch.square, y).sum(), weight)

    assert gradient(offloaded) == gradient(_plainly)
