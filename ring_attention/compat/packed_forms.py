"""flash-attn's `qkvpacked` and `kvpacked` forms, derived from a function of `q`, `k` and `v`."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ring_attention.ring import Ring, checked


def packed_form(function: Callable[..., Any], packed: str) -> Callable[..., Any]:
    """`function`, with the tensors that `packed` spells stacked in one argument of that name."""
    plain = inspect.signature(function)
    parameters = list(plain.parameters.values())
    place = 3 - len(packed)
    parameters[place:3] = [parameters[place].replace(name=packed)]
    signature = plain.replace(parameters=parameters)
    names = list(signature.parameters)

    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False))
        if len(args) > len(names) or given.keys() & kwargs.keys() or packed not in given | kwargs:
            signature.bind(*args, **kwargs)  # This raises Python's own error.
        given |= kwargs
        stacked = given.pop(packed)
        if not (isinstance(stacked, Tensor) and stacked.shape[-3:-2] == (len(packed),)):
            with checked(Ring(0, given.get("group")) if "group" in names else given.get("ring")):
                raise ValueError(
                    f"{packed} has shape {tuple(getattr(stacked, 'shape', ()))}. Pass a tensor "
                    f"(..., tokens, {len(packed)}, heads, head size)."
                )
        return function(**dict(zip(packed, stacked.unbind(-3), strict=True)), **given)

    name = function.__name__.lstrip("_").removesuffix("_func")
    call.__name__ = call.__qualname__ = f"{name}_{packed}packed_func"
    call.__doc__ = f"`{name}_func`, with `{packed}` as `(..., {len(packed)}, heads, head size)`."
    call.__module__ = function.__module__
    call.__signature__ = signature  # type: ignore[attr-defined]
    return call
