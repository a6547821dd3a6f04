"""Dense attention, written independently of the library, and the accuracy rule that tests share."""

import math

import torch
import torch.distributed as dist

from ring_attention import attention
from ring_kernels.contract import Settings
from ring_kernels.reference import dropout_keeps, dropout_words
from support.mask_recipes import build_mask, dense_mask

_RECIPES = {}


def mask_of(recipe):
    """The library's mask for `recipe`, in such a way that `visible` can go back to the recipe."""
    mask = build_mask(recipe)
    _RECIPES[mask] = recipe
    return mask


def visible(batch, n, m, causal=False, window=None, cu_seqlens=None, kv_cu_seqlens=None, mask=None):
    """The dense `(batch, n, m)` mask, filled in one document at a time."""
    seen, places = _keywords(batch, n, m, causal, window, cu_seqlens, kv_cu_seqlens)
    return seen if mask is None else seen & dense_mask(_RECIPES[mask], torch.arange(m) - places)


def _keywords(batch, n, m, causal=False, window=None, cu_seqlens=None, kv_cu_seqlens=None):
    """What these keywords show, and each query's place among the keys, `(batch, n, 1)`."""

    def rows(boundaries, default):
        if boundaries is None:
            return default
        found = [row.tolist() if torch.is_tensor(row) else row for row in boundaries]
        found = found if isinstance(found[0], (list, tuple)) else [found]
        return found * batch if len(found) == 1 else found

    queries = rows(cu_seqlens, [[0, n]] * batch)
    keys = rows(kv_cu_seqlens, [[0, m]] * batch if cu_seqlens is None else queries)
    left, right = window or (None, None)
    mask = torch.zeros(batch, n, m, dtype=torch.bool)
    places = torch.zeros(batch, n, 1, dtype=torch.int64)
    for b in range(batch):
        for d in range(len(queries[b]) - 1):
            (q0, q1), (k0, k1) = queries[b][d : d + 2], keys[b][d : d + 2]
            shift = (k1 - k0) - (q1 - q0)
            part = torch.ones(q1 - q0, k1 - k0, dtype=torch.bool)
            if causal:
                part = part.tril(shift)
            if right is not None:
                part = part.tril(shift + right)
            if left is not None:
                part = part.triu(shift - left)
            mask[b, q0:q1, k0:k1] = part
            places[b, q0:q1, 0] = torch.arange(k1 - (q1 - q0), k1)
    return mask, places


class _RoundGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dtype):
        ctx.dtype = dtype
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.to(ctx.dtype).to(grad.dtype), None


def kept(seed, dropout, batch, heads, n, m):
    """The weights that dropout keeps. `test_modifiers.py` holds these bits to their definition."""
    words = dropout_words(torch.tensor(seed), batch, range(heads), torch.arange(n), torch.arange(m))
    return dropout_keeps(*words, Settings(1.0, dropout=dropout))


def dense(
    q,
    k,
    v,
    *,
    key_mask=None,
    scale=None,
    softcap=None,
    sinks=None,
    alibi_slopes=None,
    dropout=0,
    seed=None,
    rounding=None,
    **mask,
):
    """Output and log-sum-exp in q's dtype. `rounding` is a 16-bit type for the probabilities."""
    batch, n, heads, d = q.shape
    k, v = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (k, v))
    seen = visible(batch, n, k.shape[1], **mask).to(q.device)
    if key_mask is not None:
        seen = seen & key_mask.bool()[:, None]
    scores = torch.einsum("bihd,bjhd->bhij", q, k)
    if rounding is not None:
        scores = _RoundGradient.apply(scores, rounding)
    scores = scores * (d**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        packing = {name: mask.get(name) for name in ("cu_seqlens", "kv_cu_seqlens")}
        _, places = _keywords(batch, n, k.shape[1], **packing)
        distances = (places - torch.arange(k.shape[1])).abs().to(q)
        scores = scores - alibi_slopes.to(q)[..., None, None] * distances[:, None]
    sink = q.new_full((heads,), -math.inf) if sinks is None else sinks.to(q.dtype)
    logits = torch.cat(
        [
            scores.masked_fill(~seen[:, None], -math.inf),
            sink[:, None, None].expand(batch, -1, n, 1),
        ],
        dim=-1,
    )
    empty = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    weights = logits.softmax(-1).masked_fill(empty, 0)[..., :-1]
    if rounding is not None:
        weights = weights + (weights.to(rounding).to(q.dtype) - weights).detach()
    if dropout:
        weights = weights * kept(seed, dropout, *weights.shape).to(q) / (1 - dropout)
    lse = logits.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    return torch.einsum("bhij,bjhd->bihd", weights, v), lse


def error(x, ref):
    """`norm(x - ref) / norm(ref)`, or the largest entry where the true value is zero."""
    assert x.shape == ref.shape, f"shape {x.shape}, expected {ref.shape}"
    x, ref = x.detach().to(ref.device, torch.float64), ref.detach().double()
    infinite = ref.isinf()
    if not torch.equal(x[infinite], ref[infinite]):
        return math.inf
    x, ref = x[~infinite], ref[~infinite]
    if not ref.numel():
        return 0.0
    if ref.abs().max() < 1e-13:
        return x.abs().max().item()
    return ((x - ref).norm() / ref.norm()).item()


def draw(batch=2, n=64, heads=4, d=16, *, m=None, kv_heads=None, dv=None, seed=0, **like):
    """Random q, k and v. `like` holds the dtype and device."""
    m, kv_heads, dv = n if m is None else m, kv_heads or heads, dv or d
    generator = torch.Generator().manual_seed(seed)
    shapes = (batch, n, heads, d), (batch, m, kv_heads, d), (batch, m, kv_heads, dv)
    return [torch.randn(shape, generator=generator).to(**like) for shape in shapes]


def upstream_gradients(*outputs):
    """Seeded multiples of 1/16, which are the same numbers in every dtype."""
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(x.shape, generator=generator) * 16).round().div(16).to(x) for x in outputs]


def results(function, q, k, v, **options):
    """Output, log-sum-exp and gradients of `function`, under seeded random upstream gradients."""
    leaves = {"dq": q, "dk": k, "dv": v, "dsinks": options.get("sinks")}
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items() if x is not None}
    if "dsinks" in leaves:
        options["sinks"] = leaves["dsinks"]
    out, lse = function(leaves["dq"], leaves["dk"], leaves["dv"], **options)
    grads = torch.autograd.grad((out, lse), list(leaves.values()), upstream_gradients(out, lse))
    return {"out": out.detach(), "lse": lse.detach(), **dict(zip(leaves, grads, strict=True))}


def expectations(q, k, v, **options):
    """For each of `results`, the float64 value and the error that q's dtype allows."""

    def run(dtype, **more):
        sinks = options.get("sinks")
        wide = {**options, "sinks": None if sinks is None else sinks.to(dtype)}
        return results(dense, q.to(dtype), k.to(dtype), v.to(dtype), **wide, **more)

    exact = run(torch.float64)
    if q.dtype == torch.float64:
        return {name: (ref, 1e-12) for name, ref in exact.items()}
    if q.dtype == torch.float32:
        plain = run(torch.float32)
        return {name: (ref, max(1e-5, 2 * error(plain[name], ref))) for name, ref in exact.items()}
    plain = run(torch.float32, rounding=q.dtype)
    allowed = {name: 1.5 * error(plain[name].to(q.dtype), ref) for name, ref in exact.items()}
    # The log-sum-exp is never rounded. The sinks' gradient has too few entries to give an error of
    # its own: it sums rows of the rounded output, whose error it may amplify by cancellation.
    allowed.update(lse=1e-5, dsinks=10 * allowed["out"])
    return {name: (ref, max(allowed[name], 1e-5)) for name, ref in exact.items()}


def assert_matches(found, expected):
    """Compare `results` with `expectations`, each tensor by itself."""
    assert found.keys() == expected.keys()
    errors = {name: (error(found[name], ref), limit) for name, (ref, limit) in expected.items()}
    assert all(limit < 0.5 for _, limit in errors.values()), f"zeros would pass: {errors}"
    wrong = {name: pair for name, pair in errors.items() if not pair[0] <= pair[1]}
    assert not wrong, f"(error, allowed): {wrong}"


def check(q, k, v, *, backend="auto", bucket_size=None, deterministic=False, **options):
    """Assert that one-device `attention()` matches float64, and return its results."""
    how = {"backend": backend, "bucket_size": bucket_size, "deterministic": deterministic}
    found = results(attention, q, k, v, **options, **how, return_lse=True)
    assert_matches(found, expectations(q, k, v, **options))
    return found


def check_ring(
    ring, q, k, v, *, group=None, kv_ring=None, backend="auto", bucket_size=None, **options
):
    """On each rank of `ring`, given the same whole tensors: assert that it matches float64."""
    keys = kv_ring or ring

    def sharded(q, k, v, key_mask=None, **options):
        out, lse = attention(
            ring.shard(q),
            keys.shard(k),
            keys.shard(v),
            key_mask=None if key_mask is None else keys.shard(key_mask),
            ring=ring,
            kv_ring=kv_ring,
            backend=backend,
            bucket_size=bucket_size,
            return_lse=True,
            **options,
        )
        return ring.unshard(out), ring.unshard(lse, dim=2)

    # Every rank sends the same upstream gradient into `unshard`, which would sum them.
    def once(*args, **options):
        outputs = sharded(*args, **options)
        for x in outputs:
            x.register_hook(lambda grad: grad * (ring.rank == 0))
        return outputs

    found = results(once, q, k, v, **options)
    for name in sorted(found.keys() - {"out", "lse"}):  # Each rank holds a share of a gradient.
        found[name] = found[name].double().contiguous()
        dist.all_reduce(found[name], group=group)
    assert_matches(found, expectations(q, k, v, **options))
    return found
