"""`cudnn.flex_attention` of nvidia-cudnn-frontend 1.35.1 on the CPU, for the backend over it.

It refuses what that refuses, in `plan/validation.py`, `execution.py`, `dispatch.py` and the
kernels' configurations. Like them, it sums in fp32, and rounds weights, dS and results to 16 bits.
"""

import math
import sys
import weakref
from types import SimpleNamespace

import torch

from ring_kernels import choice, cudnn, reference
from ring_kernels.cudnn import operands

HOPPER, BLACKWELL = (9, 0), (10, 0)
_SIZES = {*((d, dv) for d in range(8, 129, 8) for dv in range(8, 129, 8)), (192, 128), (256, 256)}
_WORKSPACE = 128


class MaskPlan:
    made, alive = 0, weakref.WeakSet()

    def __init__(self, ends, q, k, v, *, build_backward):
        (batch, n, heads, d), (_, m, kv_heads, dv) = q.shape, v.shape
        assert q.dtype == k.dtype == v.dtype in (torch.float16, torch.bfloat16)
        assert (d, dv) in _SIZES
        assert k.shape == (batch, m, kv_heads, d)
        assert q.stride(3) == k.stride(3) == v.stride(3) == 1
        assert (ends.shape, ends.dtype) == ((1, 3, batch * n), torch.int32)
        assert ends.is_contiguous()
        assert (ends.diff(dim=1) >= 0).all()
        assert 0 <= ends.min() <= ends.max() <= m
        if build_backward and torch.cuda.get_device_capability(q.device) == HOPPER:
            assert heads == kv_heads or d == dv
        first, start, end = ends.view(3, batch, 1, n, 1)
        keys = torch.arange(m)
        self.seen = (keys < first) | ((start <= keys) & (keys < end))
        self.geometry, self.has_backward = (q.dtype, q.shape, v.shape), build_backward
        MaskPlan.made += 1
        MaskPlan.alive.add(self)

    def logits(self, q, k, scale):
        """In base two. Each K/V head is repeated for its group."""
        scores = _by_head(q, q) @ _by_head(k, q).mT
        return (scores * (scale / math.log(2))).masked_fill(~self.seen, -math.inf)


class _Launch:
    def __init__(self, *samples, deterministic=False):
        self._bound, self.workspace_size = _layouts(samples), 0

    def check_support(self):
        return True

    def compile(self):
        self.workspace_size = _WORKSPACE

    def execute(self, *arguments, workspace, softmax_scale):
        assert _layouts(arguments) == self._bound
        assert (workspace.dtype, len(workspace)) == (torch.uint8, _WORKSPACE)
        q, _, v, *_ = arguments
        [plan] = [x for x in arguments if isinstance(x, MaskPlan)]
        assert plan.geometry == (q.dtype, q.shape, v.shape)
        for x in filter(torch.is_tensor, arguments):
            assert x.dtype == (q.dtype if x.ndim == 4 else torch.float32)
            alignment = self._alignment(q) if x.ndim == 4 else 4
            assert x.stride(-1) == 1
            assert x.data_ptr() % min(alignment, 64) == 0  # The CPU's allocator gives no more.
            assert all(stride * x.itemsize % alignment == 0 for stride in x.stride()[:-1])
        self._run(*arguments, softmax_scale)


class FlexAttentionFwd(_Launch):
    def _alignment(self, q):
        return 16

    def _run(self, q, k, v, out, plan, lse, scale):
        logits = plan.logits(q, k, scale)
        top = logits.amax(3, keepdim=True).nan_to_num(neginf=0)
        weights = (logits - top).exp2()
        total = weights.sum(3, keepdim=True)
        found = weights.to(q.dtype).float() @ _by_head(v, q) / total.masked_fill(total == 0, 1)
        _write(out, found.transpose(1, 2))
        _write(lse, (top + total.log2())[..., 0] * math.log(2))


class FlexAttentionBwd(_Launch):
    def _alignment(self, q):
        return 128 if q.shape[3] == 256 else 16

    def _run(self, q, k, v, out, dout, lse, dq, dk, dv, plan, dlse, scale):
        assert plan.has_backward
        assert out.shape == dout.shape == (*q.shape[:3], v.shape[3])
        if q.shape[3] == 256 and torch.cuda.get_device_capability(q.device) != HOPPER:
            assert dlse is None
        delta = (out.float() * dout.float()).sum(3).mT - (0 if dlse is None else dlse)
        shift = (lse / math.log(2)).nan_to_num(neginf=0)
        weights = (plan.logits(q, k, scale) - shift[..., None]).exp2()
        ds = weights * (_by_head(dout, q) @ _by_head(v, q).mT - delta[..., None])
        weights, ds = weights.to(q.dtype).float(), ds.to(q.dtype).float()
        _write(dq, (scale * (ds @ _by_head(k, q))).transpose(1, 2))
        for x, found in (
            (dk, scale * (ds.mT @ _by_head(q, q))),
            (dv, weights.mT @ _by_head(dout, q)),
        ):
            _write(x, found.unflatten(1, (k.shape[2], -1)).sum(2).transpose(1, 2))


def _layouts(arguments):
    return [(x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else type(x) for x in arguments]


def _by_head(x, q):
    return x.float().repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2)


def _write(target, values):
    assert target.shape == values.shape
    target.copy_(values)


def merge(share, carry, result, first_head):
    """What `rows.merge` does."""
    heads = slice(first_head, first_head + share.lse.shape[1])
    _, n, _, dv = result.out.shape
    outs, lses = [*share.out[..., :dv].split(n, 1)], [*share.lse.split(n, 2)]
    if carry.lse is not None:
        lses.append(carry.lse[:, heads])
        outs.append(0 if carry.out is None else carry.out[:, :, heads])
    lse = torch.stack(lses).logsumexp(0)
    weights = ((own - lse).exp().nan_to_num(0).mT[..., None] for own in lses)
    out = sum(x * weight for x, weight in zip(outs, weights, strict=True))
    result.out[:, :, heads], result.lse[:, heads] = out, lse


def products(out, dout):
    """What `rows.products` does."""
    return (out.float() * dout.float()).sum(3).mT.contiguous()


def forget():
    """Empty all that remembers whether cuDNN is there, and which GPU this is."""
    caches = (
        choice.choose,
        choice._trial_failure,
        cudnn._step,
        cudnn._import_failure,
        operands._form,
    )
    for cache in caches:
        cache.cache_clear()


def install(monkeypatch, present=True):
    """Let `import cudnn` find this module, or else fail. Call `forget` after the test."""
    own = SimpleNamespace(
        create_mask_plan=MaskPlan,
        FlexAttentionFwd=FlexAttentionFwd,
        FlexAttentionBwd=FlexAttentionBwd,
        __version__="1.35.1",
    )
    for name in ("cudnn", "cudnn.flex_attention", "cutlass"):
        monkeypatch.setitem(sys.modules, name, own if present else None)
    for name in ("ring_kernels.cudnn.plans", "ring_kernels.cudnn.step"):
        monkeypatch.setitem(sys.modules, name, None)  # So that the one imported here goes again.
        del sys.modules[name]
    forget()


def serve_the_cpu(monkeypatch, capability):
    """Let `backend="cudnn"` take CPU tensors, as if they were on a GPU of that `capability`."""
    from ring_kernels.cudnn import rows

    install(monkeypatch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    properties = SimpleNamespace(multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0)
    monkeypatch.setattr(
        cudnn, "unsupported_reason", lambda _, wanted: cudnn._beyond_its_kernels(wanted, capability)
    )
    monkeypatch.setattr(cudnn, "trial_key", lambda *_: None)
    monkeypatch.setattr(cudnn, "sum_rows", reference.sum_rows)
    monkeypatch.setattr(rows, "merge", merge)
    monkeypatch.setattr(rows, "products", products)
