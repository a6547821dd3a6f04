"""`Call`: the checked arguments of one call, by name and in the flat form that operators take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_type_hints

from torch import Tensor

from ring_attention.runtime.options import Options, compared_options

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
}


class Tensors(NamedTuple):
    """The tensors that the user passed. The backward pass needs them all."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    key_mask: Tensor | None
    cu_seqlens: Tensor | None
    kv_cu_seqlens: Tensor | None
    seed: Tensor | None  # One int64 on q's device, if there is dropout.
    alibi_slopes: Tensor | None  # `(batch or 1, heads)`.


class Handles(NamedTuple):
    """The handles of the queries' `Ring`, of the keys', and of the mask."""

    ring: Tensor | None
    kv_ring: Tensor | None
    mask: Tensor | None


NO_HANDLES = Handles(ring=None, kv_ring=None, mask=None)


@dataclass(slots=True)
class Call:
    """All arguments of a call. An operator takes the fields of the three parts in this order."""

    tensors: Tensors
    handles: Handles
    options: Options


def flatten(call: Call) -> tuple[Any, ...]:
    """The arguments that stand for `call` in an operator."""
    return (*call.tensors, *call.handles, *call.options)


def unflatten(arguments: Sequence[Any]) -> Call:
    """The inverse of `flatten`."""
    first_handle = len(Tensors._fields)
    first_option = first_handle + len(Handles._fields)
    return Call(
        Tensors(*arguments[:first_handle]),
        Handles(*arguments[first_handle:first_option]),
        Options(*arguments[first_option:]),
    )


def schema() -> str:
    """The arguments of `flatten`, as an operator's schema declares them."""
    spellings = _SCHEMA_TYPES | {kind | None: f"{word}?" for kind, word in _SCHEMA_TYPES.items()}
    return ", ".join(
        f"{spellings[kind]} {name}"
        for part in get_type_hints(Call).values()
        for name, kind in get_type_hints(part).items()
    )


def compared_fields(call: Call) -> dict[str, object]:
    """What ranks compare in both `attention()` and `decode()`, in the words of an error."""
    q, v = call.tensors.q, call.tensors.v
    (batch, _, heads, d), (_, _, kv_heads, dv) = q.shape, v.shape
    return {
        "batch": batch,
        "heads": heads,
        "kv_heads": kv_heads,
        "head size": d,
        "value head size": dv,
        "dtype": q.dtype,
        "device": q.device.type,
        "whether there are sinks": call.tensors.sinks is not None,
        **compared_options(call.options),
    }
