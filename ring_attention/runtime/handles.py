"""Python objects as CPU tensors, so that they pass through operators without recompiling.

PyTorch's opaque types would replace this, but they are still private (`torch._library`).
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor


class _Holder(bytearray):
    """The memory of a handle. Any alias of the tensor, such as a saved one, keeps `value` alive."""

    value: Any


_holders: weakref.WeakValueDictionary[int, _Holder] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def make_handle(value: Any) -> Tensor:
    """A one-element tensor that `resolve` turns back into `value`."""
    holder = _Holder(8)
    holder.value = value
    number = next(_numbers)
    _holders[number] = holder
    return torch.frombuffer(holder, dtype=torch.int64).fill_(number)


def resolve(handle: Tensor) -> Any:
    """The value behind `handle`."""
    try:
        return _holders[int(handle)].value
    except KeyError:
        raise RuntimeError(
            "This call's Ring no longer exists. Keep a reference to it until backward has run."
        ) from None
