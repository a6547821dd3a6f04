"""From a call to the job that runs it, which is worked out once for each signature."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ring_attention.masks.boundaries import Documents, read_documents
from ring_attention.masks.handles import resolve
from ring_attention.masks.mask import MAX_LENGTH, BoundMask, WindowMask, depends_on_order, make_mask
from ring_attention.masks.pattern import call_rule, rule_of
from ring_attention.masks.rules import Rule, Window, bind
from ring_attention.runtime.call import Call, compared_fields
from ring_attention.runtime.options import Options, is_deterministic, kernel_settings
from ring_attention.runtime.passes import Job
from ring_attention.runtime.preparation import Rings, Shapes, prepare, with_places
from ring_attention.runtime.ring_state import POOLED, Sharding
from ring_attention.transport.check.agreement import Terms
from ring_attention.transport.check.calls import UNCHECKED, Announced, Checked
from ring_kernels.cache import Cache
from ring_kernels.choice import choose
from ring_kernels.contract import Backend, Features, Modifiers

Result = TypeVar("Result")
Pass = Callable[[Call, Any, Announced], Result]  # It gets the job that its `Work` prepared.

# Calls without a ring share these two. A ring has its own.
_jobs, _plans = Cache(), Cache()
_readings = Cache()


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


class _ReadBoundaries(NamedTuple):
    """A private copy of a `cu_seqlens` tensor, and what was read from it."""

    values: Tensor
    documents: Documents


class Masks(NamedTuple):
    """What a call's queries see."""

    keywords: WindowMask  # What `causal`, `window` and the documents show.
    bound: BoundMask  # What those and `mask` both show.
    rule: Rule | None  # That `mask`, or the ring's.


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
            mask, backend = _ring_mask(call, rings, signature), work.backend(call)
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
    mask = _mask(call, n, m, signature)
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
        None if bounds is None else _documents("cu_seqlens", bounds),
        None if kv_bounds is None else _documents("kv_cu_seqlens", kv_bounds),
        None if mask is None else rule_of(mask),
        None if kv_ring is None else int(kv_ring),
        call.options,
        torch.are_deterministic_algorithms_enabled(),
        work,
    )


def _documents(name: str, boundaries: Tensor) -> Documents:
    """`read_documents`, at the cost of one comparison if the last such tensor had these values.

    A tensor's identity and version would be cheaper still, but miss a write through NumPy.
    """
    boundaries = boundaries.cpu()
    key = name, boundaries.shape, boundaries.dtype
    last: _ReadBoundaries | None = _readings.get(key)
    if last is None or not torch.equal(last.values, boundaries):
        values = boundaries.clone()
        last = _ReadBoundaries(values, read_documents(name, values))
        _readings.put(key, last, 16 * values.numel())  # Python's integers make up the rest.
    return last.documents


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


def _ring_mask(call: Call, rings: Rings, signature: _Signature) -> Masks:
    """The mask of a call whose tensors fit its rings. What it leaves out, the rings supply."""
    _check_rings(call, rings)
    documents, kv_documents = signature.documents, signature.kv_documents
    if kv_documents is None and rings.keys is not rings.queries:
        kv_documents = rings.keys.documents
    if documents is None:
        documents = rings.queries.documents
        if kv_documents is None and documents == ((0, rings.queries.length),):
            documents = None  # One document has all keys, however many they are.
    mask = call_rule(signature.mask, rings.queries.mask)
    if rings.keys is not rings.queries and POOLED in rings.keys.notes:
        _check_no_diagonal(call.options, mask)
    whole = signature._replace(documents=documents, kv_documents=kv_documents, mask=mask)
    masks = _mask(call, rings.queries.length, rings.keys.length, whole)
    if signature.has_alibi or depends_on_order(masks.bound):
        for ring in rings:
            ring.check_layout_is_known()
    return masks


def _check_no_diagonal(options: Options, mask: Rule | None) -> None:
    """Queries and keys would align at their ends, and most tokens would see no group at all."""
    has_window = options.causal or (options.window_left, options.window_right) != (None, None)
    if has_window or (mask is not None and any(isinstance(x, Window) for x in mask.leaves())):
        raise ValueError(
            "kv_ring holds groups, but a causal mask or a window counts tokens. Pass "
            "mask=groups.mask in its place, which shows a token the groups that end by it."
        )


def _mask(call: Call, n: int, m: int, signature: _Signature) -> Masks:
    batch, options = len(call.tensors.q), call.options
    documents, kv_documents = signature.documents, signature.kv_documents
    for name, rows in (("cu_seqlens", documents), ("kv_cu_seqlens", kv_documents)):
        if rows is not None and len(rows) not in (1, batch):
            raise ValueError(
                f"{name} has {len(rows)} rows for a batch of {batch}. "
                "Pass one list of boundaries for all rows, or one for each."
            )
    window = options.window_left, options.window_right
    keywords = make_mask(n, m, options.causal, window, documents, kv_documents)
    mask = bind(signature.mask, keywords)
    if mask.rows not in (1, batch):
        raise ValueError(
            f"The mask has {mask.rows} rows for a batch of {batch}. "
            "Build one mask for all rows, or one with a row for each."
        )
    return Masks(keywords, mask, signature.mask)


def _check_rings(call: Call, rings: Rings) -> None:
    ring, kv_ring = rings
    rank, size = ring.transport.rank, ring.transport.size
    (_, n, heads, _), m = call.tensors.q.shape, call.tensors.k.shape[1]
    if (kv_ring.transport.rank, kv_ring.transport.size) != (rank, size):
        raise ValueError("ring and kv_ring are over different groups. Make both on one group.")
    neutral: dict[str, list[object]] = {
        "strategy": ["auto"],
        "head_split": ["auto", 1],
        "mask": [None],
        "peer_memory": [False],
    }
    for name, values in neutral.items():
        if getattr(kv_ring, name) not in (*values, getattr(ring, name)):
            raise ValueError(
                f"kv_ring has {name}={getattr(kv_ring, name)!r}, but ring, which decides, has "
                f"{getattr(ring, name)!r}. Give it to ring."
            )
    if isinstance(ring.head_split, int) and heads % ring.head_split:
        raise ValueError(
            f"head_split is {ring.head_split}, which does not divide q's {heads} heads. "
            "Make the Ring with a head_split that does, or with 'auto'."
        )
    held, kv_held = ring.positions.counts[rank], kv_ring.positions.counts[rank]
    if n != held:
        raise ValueError(
            f"q has {n} tokens, but rank {rank} holds {held} of the ring's {ring.length}. "
            "Pass this rank's shard: ring.shard(q)."
        )
    if m != kv_held:
        raise ValueError(
            f"k has {m} tokens, but rank {rank} holds {kv_held} of the ring's {kv_ring.length}. "
            "Pass this rank's shard, and kv_ring if keys have their own length."
        )
