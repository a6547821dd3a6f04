"""The means to mirror a kernel's C++ struct of arguments, and the structs of the shared sources."""

import ctypes
from ctypes import c_int32, c_int64, c_uint8, c_void_p
from typing import Any


class Struct(ctypes.Structure):
    """A C++ struct of the same name. With empty `__slots__`, a misspelt field is an error."""

    __slots__ = ()


def fields(alignment: int = 1, /, **types: Any) -> list[tuple[str, Any]]:
    """A struct's `_fields_`, padded as C++ pads it when a member has that `alignment`."""
    named = list(types.items())
    size = ctypes.sizeof(type("Unpadded", (ctypes.Structure,), {"_fields_": named}))
    return [*named, ("_padding", c_uint8 * (-size % alignment))] if size % alignment else named


class Source(Struct):
    """A tensor that kernels copy tiles from. Each architecture fills it in its own way."""

    __slots__ = ()
    _fields_ = fields(opaque=c_uint8 * 128)


class Strides(Struct):
    __slots__ = ()
    _fields_ = fields(batch=c_int64, token=c_int64, head=c_int64)


class ClipArguments(Struct):
    __slots__ = ()
    _fields_ = fields(
        mask=c_void_p,
        mask_batch_stride=c_int64,
        mask_key_stride=c_int64,
        ranges=c_void_p,
        band_stride=c_int64,
        kept=c_void_p,
        clipped=c_void_p,
        n=c_int32,
        m=c_int32,
        by_key=c_int32,
        blocks_per_row=c_int32,
    )
