"""Time `decode()` on a long cache, as a share of the GPU's measured copy bandwidth.

One bf16 query is checked and timed on each GPU backend: plain, with a key mask, and with positions.
"""

from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from ring_attention import decode
from ring_kernels.choice import BACKENDS, unsupported_reason
from ring_kernels.contract import Features
from support.runner import Run, benchmark, count, seconds_option

TOLERANCE = 4e-3  # The relative error of bf16 attention is about 2.4e-3.


def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention of one query in float64, one K/V head at a time."""
    groups = rearrange(q.double(), "1 1 (h g) d -> h g d", h=k.shape[2]) * q.shape[-1] ** -0.5
    outs = [
        (group @ k[0, :, head].double().T).softmax(-1) @ v[0, :, head].double()
        for head, group in enumerate(groups)
    ]
    return torch.cat(outs)[None, None]


def measure(run: Run, keys: int, heads: int, kv_heads: int, head_size: int, seconds: float) -> None:
    q = torch.randn(1, 1, heads, head_size, device=run.device, dtype=torch.bfloat16)
    cache = torch.randn(2, 1, keys, kv_heads, head_size, device=q.device, dtype=q.dtype)
    k, v = cache
    positions = torch.arange(keys, device=q.device)
    filled = torch.ones(1, keys, dtype=torch.bool, device=q.device)

    calls, features = {}, Features(q.dtype, head_size, head_size, decoding=True)
    for backend in BACKENDS:
        if backend != "reference" and not unsupported_reason(backend, q.device, features):
            calls[backend] = partial(decode, q, k, v, backend=backend)
            calls[f"{backend}, zero-padded"] = partial(
                calls[backend], key_mask=filled, zero_padded=True
            )
            calls[f"{backend}, with positions"] = partial(
                calls[backend], query_positions=positions[-1:], key_positions=positions
            )
    true = exact(q, k, v)
    errors = torch.stack([(call() - true).norm() / true.norm() for call in calls.values()])
    run.require("largest error", float(errors.max()), at_most=TOLERANCE)

    times = run.time({**calls, "copy": partial(torch.empty_like(cache).copy_, cache)}, seconds)
    rates = {name: cache.nbytes / time / 1e9 for name, time in times.items()}
    rates["copy"] *= 2  # A copy reads and writes each byte.
    for name, rate in rates.items():
        run.row(name, ms=times[name] * 1e3, GB_a_second=rate, of_copy=rate / rates["copy"])


@benchmark(__doc__, ["decode"], devices=["cuda"])
@count("--keys", default=512 * 1024, help="Tokens in the cache.")
@count("--heads", default=32, help="Query heads.")
@count("--kv-heads", default=8, help="K/V heads.")
@count("--head-size", default=128, help="Of q, k and v.")
@seconds_option(0.25)
def main(run: Run, **options: Any) -> None:
    run.each(lambda _: measure(run, **options))


if __name__ == "__main__":
    main()
