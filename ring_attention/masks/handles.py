"""Masks and rings as CPU tensors, so that a new one passes through operators without recompiling.

PyTorch's opaque types would replace this, but they are still private (`torch._library`).
"""

import secrets
import sys
import weakref
from typing import Any

import torch
from torch import Tensor


class _Holder(bytearray):
    """The memory of a handle. Any alias of the tensor, such as a saved one, keeps `value` alive."""

    value: Any


_holders: weakref.WeakValueDictionary[int, _Holder] = weakref.WeakValueDictionary()


def make_handle(value: Any) -> Tensor:
    """A one-element tensor that `resolve` turns back into `value`."""
    # An exported program takes its handles to other processes, where a count would mean another
    # value. Drawing from the system also leaves the user's generators alone.
    number = secrets.randbits(63)
    holder = _holders[number] = _Holder(number.to_bytes(8, sys.byteorder))
    holder.value = value
    with torch.inference_mode(False):  # Autograd could not save an inference tensor.
        # This is how `torch.tensor` shows a new tensor to any mode, such as that of fake tensors.
        return torch.ops.aten.lift_fresh(torch.frombuffer(holder, dtype=torch.int64))


def resolve(handle: Tensor) -> Any:
    """The value behind `handle`."""
    try:
        return _holders[int(handle)].value
    except KeyError:
        raise RuntimeError(
            "This call's Ring or mask does not exist in this process. Keep a reference to it until "
            "backward has run, and export a program in the process that runs it."
        ) from None
