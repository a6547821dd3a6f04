"""From a call to the job that runs it, which is worked out once for each signature."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from ring_attention.masks.boundaries import Documents
from ring_attention.masks.handles import resolve
from ring_attention.masks.mask import MAX_LENGTH
from ring_attention.masks.pattern import rule_of
from ring_attention.masks.rules import Rule
from ring_attention.runtime.call import Call, compared_fields
from ring_attention.runtime.call_masks import Given, Masks, documents_of, masks_of, ring_masks
from ring_attention.runtime.options import Options, is_deterministic, kernel_settings
from ring_attention.runtime.passes import Job
from ring_attention.runtime.preparation import Rings, Shapes, prepare, with_places
from ring_attention.runtime.ring_state import Sharding
from ring_attention.transport.check.agreement import Terms
from ring_attention.transport.check.calls import UNCHECKED, Announced, Checked
from ring_kernels.cache import Cache
from ring_kernels.choice import choose
from ring_kernels.contract import Backend, Features, Modifiers

Result = TypeVar("Result")
Pass = Callable[[Call, Any, Announced], Result]  # It gets the job that its `Work` prepared.

# Calls without a ring share these two. A ring has its own.
_jobs, _plans = Cache(), Cache()


class _Signature(NamedTuple):
    """All that a job depends on, besides the queries' ring: the key of the job cache."""

    q_shape: torch.Size
    v_shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    has_sinks: bool
    has_key_mask: bool
    has_alibi: bool
    documents: Documents | None
    kv_documents: Documents | None
    mask: Rule | None
    kv_ring: int | None  # The number in its handle, which is never used again.
    options: Options
    deterministic_mode: bool
    work: "Work"

    @property
    def given(self) -> Given:
        return Given(self.documents, self.kv_documents, self.mask)


class Work(Protocol):
    """What a call does with the keys that it sees. Equal values share their jobs."""

    def operation(self, backward: bool) -> str:
        """What an error calls a pass."""

    def compared(self) -> dict[str, object]:
        """What else ranks compare, in the words of an error."""

    def check_rings(self, rings: Rings) -> None:
        """Refuse rings whose options it cannot honour."""

    def backend(self, call: Call) -> Any: ...

    def prepare(self, call: Call, masks: Masks, rings: Rings | None, backend: Any) -> Any:
        """The job: a named tuple with `nbytes` and a `name`, as `Job` is."""


class _Dense:
    """The `Work` of attention over all keys in sight."""

    def operation(self, backward: bool) -> str:
        return "the backward pass" if backward else "the forward pass"

    def compared(self) -> dict[str, object]:
        return {}

    def check_rings(self, rings: Rings) -> None:
        pass

    def backend(self, call: Call) -> Backend:
        return backend_for(call)

    def prepare(self, call: Call, masks: Masks, rings: Rings | None, backend: Backend) -> Job:
        shapes, plans = shapes_of(call), _plans if rings is None else rings.queries.plans
        settings = kernel_settings(call.options, shapes.d)
        job = prepare(shapes, masks.bound, rings, backend, settings, plans)
        return with_places(job, masks.keywords, rings) if _modifiers(call) else job


_DENSE = _Dense()


class _Prepared(NamedTuple):
    """What a ring keeps for each signature."""

    job: Any
    terms: Terms | None  # `None` if the ring does not check.


def run_job(
    call: Call, run_pass: Pass[Result], forward_id: int | None = None, work: Work = _DENSE
) -> Result:
    """Find the job of `call`, announce the call to the other ranks, and give both to `run_pass`.

    With `forward_id` it is a backward pass. If any rank's call contradicts its ring or another
    rank's call, all ranks raise: here, or in the announced call's `await_check`.
    """
    if call.handles.ring is None:
        key = _key(call, work)
        return run_pass(call, _jobs.get(key) or _new_job_alone(call, key), UNCHECKED)

    ring: Sharding = resolve(call.handles.ring)
    with Checked(ring.transport if ring.check else None):
        kv_ring = ring if call.handles.kv_ring is None else resolve(call.handles.kv_ring)
        ring.transport.check_network(ring.peer_memory, call.tensors.q.device)
        key = _key(call, work)
        prepared = ring.jobs.get(key)
        if prepared is None:
            rings, signature = Rings(queries=ring, keys=kv_ring), _Signature(*key)
            work.check_rings(rings)
            mask, backend = ring_masks(call, rings, signature.given), work.backend(call)
            named = _terms(call, rings, signature)
            terms = named if ring.check else None
        else:
            terms = prepared.terms
    if prepared is not None and ring.transport.size == 1:
        return run_pass(call, prepared.job, UNCHECKED)

    operation = work.operation(forward_id is not None)
    used = [ring] if kv_ring is ring else [ring, kv_ring]
    with ring.transport.taking_part(operation, terms, used, forward_id) as announced:
        if prepared is None:
            announced.await_check()  # Preparing may connect the ranks, which all must join.
            announced = Announced(announced.call_id)
            job = _prepare(work, call, mask, rings, backend)
            prepared = _Prepared(job._replace(name=named.digest), terms)
            ring.jobs.put(key, prepared, prepared.job.nbytes)
        return run_pass(call, prepared.job, announced)


def _new_job_alone(call: Call, key: tuple[Any, ...]) -> Any:
    signature, n, m = _Signature(*key), call.tensors.q.shape[1], call.tensors.k.shape[1]
    if max(n, m) > MAX_LENGTH:
        raise ValueError(f"q or k has {max(n, m)} tokens. Use at most {MAX_LENGTH}.")
    mask = masks_of(call, n, m, signature.given)
    job = _prepare(signature.work, call, mask, None, signature.work.backend(call))
    _jobs.put(key, job, job.nbytes)
    return job


def backend_for(call: Call) -> Backend:
    """The backend that runs `call`."""
    q, options = call.tensors.q, call.options
    features = Features(
        dtype=q.dtype,
        d=int(q.shape[-1]),
        dv=int(call.tensors.v.shape[-1]),
        softcap=options.softcap is not None,
        key_mask=call.tensors.key_mask is not None,
        deterministic=is_deterministic(options),
        modifiers=_modifiers(call),
    )
    return choose(options.backend, q.device, features)


def _modifiers(call: Call) -> Modifiers:
    dropout: Modifiers = ("dropout",) if call.options.dropout else ()
    return dropout if call.tensors.alibi_slopes is None else (*dropout, "alibi_slopes")


def _key(call: Call, work: Work) -> tuple[Any, ...]:
    """The fields of a `_Signature`. A warm call only looks them up, and so need not name them."""
    tensors, (_, kv_ring, mask) = call.tensors, call.handles
    q, bounds, kv_bounds = tensors.q, tensors.cu_seqlens, tensors.kv_cu_seqlens
    return (
        q.shape,
        tensors.v.shape,
        q.dtype,
        q.device,
        tensors.sinks is not None,
        tensors.key_mask is not None,
        tensors.alibi_slopes is not None,
        None if bounds is None else documents_of("cu_seqlens", bounds),
        None if kv_bounds is None else documents_of("kv_cu_seqlens", kv_bounds),
        None if mask is None else rule_of(mask),
        None if kv_ring is None else int(kv_ring),
        call.options,
        torch.are_deterministic_algorithms_enabled(),
        work,
    )


def shapes_of(call: Call) -> Shapes:
    q, d = call.tensors.q, call.tensors.k.shape[3]
    (batch, queries, heads, _), (_, keys, kv_heads, dv) = q.shape, call.tensors.v.shape
    masked = call.tensors.key_mask is not None
    return Shapes(batch, queries, keys, heads, kv_heads, d, dv, q.dtype, q.device, masked)


def _prepare(work: Work, call: Call, mask: Masks, rings: Rings | None, backend: Any) -> Any:
    with torch.inference_mode(False), torch.no_grad():  # The job serves later calls in any mode.
        return work.prepare(call, mask, rings, backend)


def _terms(call: Call, rings: Rings, signature: _Signature) -> Terms:
    ring = rings.queries
    fields = {
        **ring.placement(),
        "strategy": ring.strategy,
        "head_split": ring.head_split,
        "peer_memory": ring.peer_memory,
        "kv_ring": None if rings.keys is ring else rings.keys.placement(),
        **compared_fields(call),
        "mask": signature.mask,
        "cu_seqlens": signature.documents,
        "kv_cu_seqlens": signature.kv_documents,
        "whether there is a key_mask": signature.has_key_mask,
        "whether there are alibi_slopes": signature.has_alibi,
        **signature.work.compared(),
    }
    return Terms(fields)
