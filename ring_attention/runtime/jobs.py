"""From the arguments of a call to the job that runs it, worked out once for each signature."""

from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.masks import Mask, make_mask
from ring_attention.masks.boundaries import Documents, read_documents
from ring_attention.runtime.cache import Cache
from ring_attention.runtime.handles import resolve
from ring_attention.runtime.passes import Job
from ring_attention.runtime.preparation import Rings, Shapes, prepare
from ring_attention.runtime.sharding import MAX_LENGTH, Sharding
from ring_attention.transport.agreement import agree, refusing
from ring_kernels.choice import choose
from ring_kernels.contract import Backend, Settings

_cache_alone = Cache()


class Call(NamedTuple):
    """The arguments of both operators, in their order."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    key_mask: Tensor | None
    cu_seqlens: Tensor | None
    kv_cu_seqlens: Tensor | None
    ring: Tensor | None
    kv_ring: Tensor | None
    causal: bool
    left: int | None
    right: int | None
    scale: float | None
    softcap: float | None
    backend: str
    bucket_size: int | None
    deterministic: bool
    needs_grad: bool = False  # Only for a ring's check: in an operator, no tensor shows it.


_OPTIONS = slice(Call._fields.index("causal"), None)


def job_for(call: Call, direction: str = "forward") -> Job:
    """The job of `call`, or an error if the call contradicts its ring or another rank's call."""
    q, ring = call.q, None if call.ring is None else resolve(call.ring)
    if ring is not None and ring.check:
        documents, kv_documents = _agreed_documents(call, ring, direction)
    else:
        documents, kv_documents = _documents(call)
    signature = (
        q.shape,
        call.v.shape,
        q.dtype,
        q.device,
        documents,
        kv_documents,
        None if call.kv_ring is None else int(call.kv_ring),
        call.key_mask is None,
        call[_OPTIONS],
        torch.are_deterministic_algorithms_enabled(),
    )
    cache = _cache_alone if ring is None else ring.cache
    job = cache.get(signature)
    if job is None:
        make = _job_alone if ring is None else _job_in_ring
        job = make(call, documents, kv_documents)
        cache.put(signature, job, job.nbytes)
    return job


def backend_for(call: Call) -> Backend:
    """The backend that runs `call`."""
    head_size = max(int(call.q.shape[-1]), int(call.v.shape[-1]))
    deterministic = call.deterministic or torch.are_deterministic_algorithms_enabled()
    return choose(call.backend, call.q.device, call.q.dtype, head_size, deterministic)


def _documents(call: Call) -> tuple[Documents | None, Documents | None]:
    bounds, kv_bounds = call.cu_seqlens, call.kv_cu_seqlens
    return (
        None if bounds is None else read_documents("cu_seqlens", bounds),
        None if kv_bounds is None else read_documents("kv_cu_seqlens", kv_bounds),
    )


def _agreed_documents(
    call: Call, ring: Sharding, direction: str
) -> tuple[Documents | None, Documents | None]:
    """`_documents`, once every rank has found its call valid, and the same as the others'."""
    with refusing(ring.transport):
        documents, kv_documents = _documents(call)
        _, kv_ring, _ = _ring_setting(call, documents, kv_documents)
        backend = backend_for(call)
    (batch, _, heads, d), (_, _, kv_heads, dv) = call.q.shape, call.v.shape
    fields = {
        **ring.placement(),
        "strategy": ring.strategy,
        "head_split": ring.head_split,
        "kv_ring": None if kv_ring is ring else kv_ring.placement(),
        "batch": batch,
        "heads": heads,
        "kv_heads": kv_heads,
        "head size": d,
        "value head size": dv,
        "dtype": call.q.dtype,
        "device": call.q.device.type,
        "causal": call.causal,
        "window": (call.left, call.right),
        "cu_seqlens": documents,
        "kv_cu_seqlens": kv_documents,
        "whether there is a key_mask": call.key_mask is not None,
        "whether there are sinks": call.sinks is not None,
        "scale": call.scale,
        "softcap": call.softcap,
        "whether gradients are needed": call.needs_grad,
    }
    if ring.head_split > 1:  # Only then do outputs travel. Otherwise backends may differ.
        fields["the backend's output dtype"] = backend.output_dtype(call.q.dtype)
    agree(ring.transport, f"the {direction} pass", fields)
    return documents, kv_documents


def _job_alone(call: Call, documents: Documents | None, kv_documents: Documents | None) -> Job:
    n, m = call.q.shape[1], call.k.shape[1]
    if max(n, m) > MAX_LENGTH:
        raise ValueError(f"q or k has {max(n, m)} tokens. Use at most {MAX_LENGTH}.")
    mask = _mask(call, n, m, documents, kv_documents)
    return _job(call, mask, None, _cache_alone)


def _ring_setting(
    call: Call, documents: Documents | None, kv_documents: Documents | None
) -> tuple[Sharding, Sharding, Mask]:
    """The queries' ring, the keys' ring and the mask, checked against each other."""
    assert call.ring is not None
    ring: Sharding = resolve(call.ring)
    kv_ring: Sharding = ring if call.kv_ring is None else resolve(call.kv_ring)
    _check_rings(call, ring, kv_ring)
    if kv_documents is None and kv_ring is not ring:
        kv_documents = kv_ring.documents
    mask = _mask(call, ring.length, kv_ring.length, documents or ring.documents, kv_documents)
    return ring, kv_ring, mask


def _job_in_ring(call: Call, documents: Documents | None, kv_documents: Documents | None) -> Job:
    ring, kv_ring, mask = _ring_setting(call, documents, kv_documents)
    return _job(call, mask, Rings(ring, kv_ring), ring.cache)


def _job(call: Call, mask: Mask, rings: Rings | None, plans: Cache) -> Job:
    (batch, queries, heads, d), (_, keys, kv_heads, dv) = call.q.shape, call.v.shape
    dtype, device, masked = call.q.dtype, call.q.device, call.key_mask is not None
    shapes = Shapes(batch, queries, keys, heads, kv_heads, d, dv, dtype, device, masked)
    scale = d**-0.5 if call.scale is None else abs(call.scale) or 1.0
    settings = Settings(scale, call.softcap, call.bucket_size)
    return prepare(shapes, mask, rings, backend_for(call), settings, plans)


def _mask(
    call: Call, n: int, m: int, documents: Documents | None, kv_documents: Documents | None
) -> Mask:
    for name, rows in (("cu_seqlens", documents), ("kv_cu_seqlens", kv_documents)):
        if rows is not None and len(rows) not in (1, len(call.q)):
            raise ValueError(
                f"{name} has {len(rows)} rows for a batch of {len(call.q)}. "
                "Pass one list of boundaries for all rows, or one for each."
            )
    return make_mask(n, m, call.causal, (call.left, call.right), documents, kv_documents)


def _check_rings(call: Call, ring: Sharding, kv_ring: Sharding) -> None:
    rank, size = ring.transport.rank, ring.transport.size
    n, (_, m, kv_heads, _) = call.q.shape[1], call.k.shape
    if (kv_ring.transport.rank, kv_ring.transport.size) != (rank, size):
        raise ValueError("ring and kv_ring are over different groups. Make both on one group.")
    for name, default in (("strategy", "auto"), ("head_split", 1)):
        if getattr(kv_ring, name) not in (default, getattr(ring, name)):
            raise ValueError(
                f"kv_ring has {name}={getattr(kv_ring, name)!r}, but ring, which decides, has "
                f"{getattr(ring, name)!r}. Give it to ring."
            )
    if kv_heads % ring.head_split:
        raise ValueError(
            f"head_split is {ring.head_split}, which does not divide k's {kv_heads} heads. "
            "Make the Ring with a head_split that does."
        )
    if n != len(ring.positions[rank]):
        raise ValueError(
            f"q has {n} tokens, but rank {rank} holds {len(ring.positions[rank])} of the ring's "
            f"{ring.length}. Pass this rank's shard: ring.shard(q)."
        )
    if m != len(kv_ring.positions[rank]):
        raise ValueError(
            f"k has {m} tokens, but rank {rank} holds {len(kv_ring.positions[rank])} of the ring's "
            f"{kv_ring.length}. Pass this rank's shard, and kv_ring if keys have their own length."
        )
