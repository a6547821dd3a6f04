"""Hybrids in `generate`: each convolution keeps its last inputs, and each scan its state.

The ring reads the prompt, and then every rank gets all the states, which do not grow. Later tokens
go on from them by transformers' own functions, of which each scan has a second for a single token.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from ring_attention.hf.context import ShardRun, Stock
from ring_attention.hf.generation.cache import ShardedCache
from ring_attention.nn import scan_by_heads, sum_over_ring, with_halo
from ring_attention.torch_helpers import upload

# `scan(heads, *inputs)` gives the output and the last state, which is `(batch, heads, ...)`.
FirstScan = Callable[..., tuple[Tensor, Tensor]]


def has_stock_cache(part: nn.Module, run: ShardRun, arguments: Iterable[Any]) -> bool:
    """Whether `part` got transformers' own cache, which it then fills as it does without a ring.

    Only a ring of one takes such a cache, since it holds the whole sequence.
    """
    if run.ring.size > 1 or not any(isinstance(x, Cache) for x in arguments):
        return False
    if any(len(set(row)) > 2 for row in run.ring.unbranched_documents()):
        raise ValueError(
            f"{type(part).__name__} got packed documents and a cache, whose state would run on "
            "from one document into the next. Pass use_cache=False, or one document in each row."
        )
    return True


def convolve_and_keep(
    cache: ShardedCache, convolve: Callable[[Tensor], Tensor], x: Tensor, reach: int
) -> Tensor:
    """`with_halo`, for a pass with a cache. `x` is `(batch, n, channels)`."""
    if cache.place is not None:
        extended = torch.cat([cache.state(), x], 1)
        cache.keep_state(extended[:, x.shape[1] :].clone())
        return convolve(extended)[:, reach:]
    slots = cache.ring.positions - (cache.prompt_length - reach)
    own = ((slots >= 0) & (slots < reach)).nonzero()[:, 0]
    last = x.new_zeros(len(x), reach, x.shape[2])
    last[:, upload(slots[own], x.device)] = x[:, upload(own, x.device)]
    cache.keep_state(sum_over_ring(last, cache.ring).to(x.dtype))
    return with_halo(convolve, x, cache.ring, reach)


def scan_prompt(cache: ShardedCache, scan: FirstScan, inputs: Sequence[Tensor]) -> Tensor:
    """`scan_by_heads`, which keeps the state after the prompt's last token."""
    ring, states = cache.ring, []

    def keeping(heads: slice, *whole: Tensor) -> Tensor:
        # A prompt that is shorter than the ring has been padded, and padding would decay the state.
        length = whole[0].shape[1]
        out, state = scan(heads, *(x[:, : cache.prompt_length] for x in whole))
        # A rank without heads scans a single token, which is of no use.
        states.append(state if length == ring.seq_len else state[:, :0])
        missing = out.new_zeros(len(out), length - out.shape[1], *out.shape[2:])
        return torch.cat([out, missing], 1) if missing.numel() else out

    out = scan_by_heads(keeping, inputs, ring)
    (own,), operation = states, "a scan's state"
    shapes = [(len(own), heads, *own.shape[2:]) for heads in ring.gather(own.shape[1], operation)]
    (parts,) = ring.all_to_all(([own.contiguous()] * ring.size, shapes), operation=operation)
    cache.keep_state(torch.cat(list(parts), 1))
    return out


def resume_delta_rule(cache: ShardedCache, scan: Stock, *inputs: Tensor, **options: Any) -> Tensor:
    """Its function for a single token takes the same arguments."""
    options |= {"initial_state": cache.state(), "output_final_state": True}
    out, state = scan(*inputs, **options)
    cache.keep_state(state)
    return out


def resume_mamba2(
    cache: ShardedCache, scan: Stock, step: Stock, *inputs: Tensor, **options: Any
) -> Tensor:
    x, dt, A, B, C = inputs
    if x.shape[1] > 1:
        options |= {"initial_states": cache.state(), "return_final_states": True}
        out, state = scan(*inputs, **options)
        cache.keep_state(state)
        return out

    def by_channel(of_heads: Tensor) -> Tensor:
        return of_heads[..., None].expand(*of_heads.shape, x.shape[-1])

    state = cache.state().clone()  # The step works in place.
    out = step(
        state,
        x[:, 0],
        by_channel(dt[:, 0]),
        A[:, None, None].expand(state.shape[1:]),
        B[:, 0],
        C[:, 0],
        by_channel(options["D"]),
        dt_bias=by_channel(options["dt_bias"]),
        dt_softplus=options["dt_softplus"],
    )
    cache.keep_state(state)
    return out[:, None]


def resume_mamba1(cache: ShardedCache, step: Stock, *inputs: Tensor, **options: Any) -> Tensor:
    """Its scan takes no state, so the tokens, which are the last dimension, go one by one."""
    x, dt, A, B, C, gate = inputs
    state = cache.state().clone()  # The step works in place.
    settings = {"dt_bias": options["delta_bias"], "dt_softplus": options["delta_softplus"]}
    outs = [
        step(
            state,
            x[..., i],
            dt[..., i],
            A,
            B[..., i],
            C[..., i],
            options["D"],
            z=gate[..., i],
            **settings,
        )
        for i in range(x.shape[-1])
    ]
    cache.keep_state(state)
    return torch.stack(outs, -1)
