"""Attention over selected latents on Hopper: a `sparse_contract.SparseBackend`."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ring_kernels.contract import Partial, Saved, Settings
from ring_kernels.cuda.compiler import Variant
from ring_kernels.cuda.driver import Context, context_of, tensor_map
from ring_kernels.cuda.sm90.variants import ARCHITECTURE, HOPPER
from ring_kernels.cuda.sparse_launch import address, cannot_run, counter, launch, macros
from ring_kernels.cuda.sparse_structs import (
    LatentBackwardArguments,
    LatentForwardArguments,
    LatentInputs,
    ListArguments,
)
from ring_kernels.cuda.structs import Source
from ring_kernels.sparse_contract import QueryGradients, Selected, SparseFeatures, Sums
from ring_kernels.strides import aligned

HEAD_SIZES = ((576, 512), (512, 512))
HEAD_TILE = 64  # The heads of one work item.
KEY_TILE = 64
_LIST_WARPS = 4  # Each makes one list.
LIST_ROWS = Variant(ARCHITECTURE, "list_rows.cu", "list_rows", macros(bfloat16=1), 32 * _LIST_WARPS)


def unsupported_reason(device: torch.device, features: SparseFeatures) -> str | None:
    if reason := cannot_run(device, features.dtype):
        return reason
    if not features.latent or (features.d, features.dv) not in HEAD_SIZES:
        return "it takes only latents of 576 or 512 whose first 512 columns are V"
    if features.dtype != torch.bfloat16:
        return f"it takes latents only in bfloat16, not in {features.dtype}"
    if features.softcap:
        return "it takes no softcap with a selection"
    if features.deterministic:
        return "it is not deterministic with a selection, as it adds up dK in any order"
    return None


def trial_key(device: torch.device, features: SparseFeatures) -> None:
    return None


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def forward(q: Tensor, keys: Selected, settings: Settings, sinks: Tensor | None) -> Partial:
    (batch, n, heads, d), context = q.shape, context_of(q.get_device())
    inputs = _prepare(context, q, keys, settings)
    out = q.new_empty(batch, n, heads, keys.v.shape[-1])
    lse = q.new_empty(batch, heads, n, dtype=torch.float32)
    arguments = LatentForwardArguments(
        inputs=inputs.struct, sinks=address(sinks), out=out.data_ptr(), lse=lse.data_ptr()
    )
    launch(context, forward_variant(d), inputs.blocks, arguments)
    return Partial(out, lse)


def backward(saved: Saved, keys: Selected, settings: Settings, sums: Sums) -> QueryGradients:
    context = context_of(saved.q.get_device())
    inputs = _prepare(context, saved.q, keys, settings)
    out, dout, lse = aligned(saved.out), aligned(saved.dout), saved.lse.contiguous()
    dlse = None if saved.dlse is None else saved.dlse.contiguous()
    dq, delta = saved.q.new_empty(saved.q.shape), lse.new_empty(lse.shape)
    progress = keys.indices.new_zeros(1)
    arguments = LatentBackwardArguments(
        inputs=inputs.struct,
        dout=_by_heads(context, dout),
        out=out.data_ptr(),
        out_strides=out.stride()[:3],
        lse=lse.data_ptr(),
        dlse=address(dlse),
        delta=delta.data_ptr(),
        dq=dq.data_ptr(),
        dk=sums.dk.data_ptr(),
        progress=progress.data_ptr(),
        m=keys.k.shape[1],
        kv_heads=keys.k.shape[2],
        scale=settings.scale,
    )
    launch(context, backward_variant(dq.shape[-1]), inputs.blocks, arguments)
    return QueryGradients(dq, delta)


@functools.cache
def forward_variant(d: int) -> Variant:
    # The softmax is the dense kernels', whose header needs the other sizes and options too.
    options = _macros(d) + macros(padded_d=d, padded_dv=512, key_mask=False)
    return HOPPER.persistent("latent_forward.cu", "attend_latents", options, 4 * 128)


@functools.cache
def backward_variant(d: int) -> Variant:
    options = _macros(d) + macros(padded_d=d)
    return HOPPER.persistent("latent_backward.cu", "differentiate_latents", options, 3 * 128)


def _macros(d: int) -> tuple[str, ...]:
    return macros(bfloat16=True, d=d, dv=512, key_tile=KEY_TILE, softcap=False)


class _Inputs(NamedTuple):
    struct: LatentInputs
    blocks: int
    memory: tuple[Tensor, ...]  # The struct points into these, so keep them until the launch.


def _prepare(context: Context, q: Tensor, keys: Selected, settings: Settings) -> _Inputs:
    q, k = aligned(q), aligned(keys.k)
    if k.stride(1) >= 2**32:  # The kernels keep this stride in 32 bits.
        k = k.contiguous()
    (batch, n, heads, _), kv_heads = q.shape, k.shape[2]
    (rows, counts), drawn = _list_rows(context, keys), counter(context)
    items = batch * n * kv_heads * -(-heads // kv_heads // HEAD_TILE)
    struct = LatentInputs(
        q=_by_heads(context, q),
        k=k.data_ptr(),
        k_strides=k.stride()[:3],
        rows=rows.data_ptr(),
        counts=counts.data_ptr(),
        counter=drawn.data_ptr(),
        capacity=rows.shape[1],
        lists_per_query=keys.indices.shape[2],
        items=items,
        n=n,
        heads=heads,
        group=heads // kv_heads,
        logit_scale=settings.base_two_scales()[0],
    )
    return _Inputs(struct, min(items, context.multiprocessors), (q, k, rows, counts, drawn))


def _list_rows(context: Context, keys: Selected) -> tuple[Tensor, Tensor]:
    """Each query's rows of K without gaps, and how many they are."""
    (batch, n, heads, count), m = keys.indices.shape, keys.k.shape[1]
    lists, longest = batch * n * heads, count * keys.block
    rows = keys.indices.new_empty(lists, -(-longest // KEY_TILE) * KEY_TILE)
    counts = keys.indices.new_empty(lists)
    key_mask = None if keys.key_mask is None else keys.key_mask.contiguous()
    arguments = ListArguments(
        indices=keys.indices.data_ptr(),
        lengths=address(keys.lengths),
        key_mask=address(key_mask),
        rows=rows.data_ptr(),
        counts=counts.data_ptr(),
        lists=lists,
        lists_per_batch=n * heads,
        count=count,
        block=keys.block,
        capacity=rows.shape[1],
        m=m,
    )
    launch(context, LIST_ROWS, -(-lists // _LIST_WARPS), arguments)
    return rows, counts


def _by_heads(context: Context, x: Tensor) -> Source:
    """An aligned `x`, for TMA to copy a tile of one query's heads at a time."""
    with context:
        return tensor_map(x.transpose(1, 2), HEAD_TILE)
