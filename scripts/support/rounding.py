"""Dense float64 attention, with the error that rounding may add to each entry of each result.

A limit relative to a result's norm raises false alarms where the result is small by cancellation
(a query with one key has a dQ of 0) or has too few entries to average over. So each rounding of
flash attention counts as independent noise, whose variance is carried through the same products as
the values: the weights, dS and the results are rounded to the input's dtype, and delta is taken
from the rounded output. dQ may also have its keys' centre taken off, which is a sampled mean.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# The relative noise of all that is not rounded to 16 bits: sums, exponentials, the hardware's tanh.
_FINE = {torch.float64: 5e-13, torch.float32: 6e-6, torch.float16: 2e-5, torch.bfloat16: 2e-5}
_ENTRY_SIGMAS = 8  # Chance does not go this far, even among billions of entries.
_NORM_SIGMAS = 1.5  # With many tokens, this is the accuracy rule of the tests.


class Exact(NamedTuple):
    """A result `(batch, heads, tokens, size)`, and the variance of each entry's error."""

    value: Tensor
    variance: Tensor


def exact_results(
    tensors: dict[str, Tensor],
    seen: Tensor,
    scale: float,
    softcap: float | None,
    bias: Tensor | float = 0.0,
    gains: Tensor | float = 1.0,
) -> dict[str, Exact]:
    """The true `out`, `lse`, `dq`, `dk`, `dv` and `dsinks`, each with its rounding noise.

    `tensors` has `q`, `k`, `v`, `dout` and `dlse` as `(batch, heads, tokens, size)`, and `sinks`
    as `(1, heads, 1, 1)`. `seen` is the mask, `(batch, 1, queries, keys)`. `bias` is added to
    the logits, and dropout multiplies the weights by `gains`.
    """
    dtype, kv_heads = tensors["q"].dtype, tensors["k"].shape[1]
    q, k, v, dout, dlse, sinks = (
        tensors[name].double() for name in ("q", "k", "v", "dout", "dlse", "sinks")
    )
    k, v = (x.repeat_interleave(q.shape[1] // kv_heads, dim=1) for x in (k, v))
    limits, fine = torch.finfo(dtype), _FINE[dtype] ** 2
    underflow = (max(limits.smallest_normal * limits.eps, 1e-36) * max(1, abs(scale))) ** 2

    def rounding(x: Tensor) -> Tensor:
        return x.square() * ((limits.eps / 4) ** 2 + fine) + underflow

    def rounded(value: Tensor, variance: Tensor) -> Exact:
        return Exact(value, variance + rounding(value))

    def by_kv_head(x: Tensor) -> Tensor:
        return x.unflatten(1, (kv_heads, -1)).sum(2)

    scores = scale * q @ k.mT
    logits = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    slope = scale if softcap is None else scale * (1 - (logits / softcap).square())
    logits = logits + bias
    masked = logits.masked_fill(~seen, -math.inf)
    lse = torch.logaddexp(masked.logsumexp(-1, keepdim=True), sinks)
    finite_lse = lse.nan_to_num(neginf=0)
    p, p_sink = (masked - finite_lse).exp(), (sinks - finite_lse).exp()
    # The error of a large logit grows with the logit, and with the terms of its sum.
    sizes = logits.square() + finite_lse.square() + scale**2 * q.square() @ k.square().mT
    logit_noise = fine * (1 + sizes / 16)
    p_noise = (rounding(p) + p.square() * logit_noise) * seen
    kept, kept_noise = p * gains, p_noise * gains**2
    out = kept @ v

    dp = dout @ v.mT * gains
    delta = (dout * out).sum(-1, keepdim=True) - dlse
    delta_noise = fine * delta.square() + (dout.square() * rounding(out)).sum(-1, keepdim=True)
    delta_noise += (p_noise * dp.square()).sum(-1, keepdim=True)
    ds = p * (dp - delta) * slope
    cancelled = (
        logit_noise * (dp - delta).square() + fine * dout.square() @ v.square().mT * gains**2
    )
    ds_noise = (rounding(ds) + (scale * p).square() * cancelled) * seen
    leverage = p * slope  # An error in a query's delta moves its dS by this factor.
    lse_noise = (p * logit_noise).sum(-1, keepdim=True) + fine * (1 + finite_lse.square() / 16)
    sink_noise = p_sink.square() * (delta_noise + lse_noise * delta.square())

    def dq_noise(keys_squared: Tensor, mean_key: Tensor) -> Tensor:
        return keys_squared + delta_noise * mean_key.square()

    counts = seen.sum(-1, keepdim=True).clamp(min=1)
    centre, remainder = (seen / counts).double() @ k, ds_noise.sum(-1, keepdim=True)
    spread = ((seen / counts).double() @ k.square() - centre.square()).clamp(min=0)
    plain = ds_noise @ k.square()
    centred = dq_noise(
        plain - 2 * centre * (ds_noise @ k) + remainder * centre.square(),
        leverage @ k - leverage.sum(-1, keepdim=True) * centre,
    )
    # At least a quarter of a query's keys are sampled, or else over a hundred.
    sampling = spread / (counts / 4).clamp(1, 100)
    weight = p.sum(-1, keepdim=True) + lse_noise.sqrt()  # What a sink leaves, as a kernel finds it.
    centred += (remainder + delta_noise * (scale * weight).square()) * sampling
    # A sink's share of the remainder stays, and its weight enters the row's true sum.
    of_sink = remainder + lse_noise * (scale * weight * delta).square()
    centred += p_sink.square() * of_sink * (centre.square() + sampling)

    return {
        "out": rounded(out, kept_noise @ v.square()),
        "lse": Exact(lse, lse_noise),
        "dq": rounded(ds @ k, torch.maximum(dq_noise(plain, leverage @ k), centred)),
        "dk": rounded(
            by_kv_head(ds.mT @ q),
            by_kv_head((ds_noise + delta_noise * leverage.square()).mT @ q.square()),
        ),
        "dv": rounded(by_kv_head(kept.mT @ dout), by_kv_head(kept_noise.mT @ dout.square())),
        "dsinks": Exact(
            -(p_sink * delta).sum((0, 2), keepdim=True),
            sink_noise.sum((0, 2), keepdim=True) + underflow,
        ),
    }


def shares_of_limit(found: dict[str, Tensor], exact: dict[str, Exact]) -> dict[str, float]:
    """Each result's error divided by its limit, by worst entry or by norm. More than 1 fails."""
    shares = []
    for name, x in found.items():
        value, variance = exact[name]
        assert x.shape == value.shape, f"{name} has shape {x.shape}, not {value.shape}"
        if not x.numel():
            shares.append(value.new_zeros(()))
            continue
        squares = torch.where(x == value, 0, x - value).square()
        # One query's roundings reach all its keys, so errors average out only over the smaller
        # of two numbers: this result's tokens, and the queries.
        samples = torch.minimum(_samples(variance), _samples(exact["dq"].variance))
        by_norm = (squares.sum() / variance.sum()).sqrt() / (_NORM_SIGMAS + 6 / samples.sqrt())
        shares.append(torch.maximum(by_norm, (squares / variance).max().sqrt() / _ENTRY_SIGMAS))
    return dict(
        zip(found, torch.stack(shares).nan_to_num(math.inf, math.inf).tolist(), strict=True)
    )


def _samples(variance: Tensor) -> Tensor:
    """The effective number of tokens that contribute to a result's error."""
    by_token = variance.sum(-1)
    return (by_token.sum().square() / by_token.square().sum()).nan_to_num(1)
