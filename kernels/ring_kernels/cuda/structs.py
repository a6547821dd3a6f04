"""The kernels' arguments. The C++ structs of the same names explain the fields."""

import ctypes
import enum
from ctypes import c_float, c_int32, c_int64, c_uint8, c_uint32, c_void_p
from typing import Any

_SOURCE_ALIGNMENT = 64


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
        unpadded=c_void_p,
        n=c_int32,
        m=c_int32,
        by_key=c_int32,
        blocks_per_row=c_int32,
    )


class Write(enum.IntEnum):
    ROUNDED = 0
    FLOAT = 1
    ADD_FLOAT = 2


class Inputs(Struct):
    __slots__ = ()
    _fields_ = fields(
        _SOURCE_ALIGNMENT,
        q=Source,
        k=Source,
        v=Source,
        key_mask=c_void_p,
        ranges=c_void_p,
        order=c_void_p,
        counter=c_void_p,
        band_stride=c_int64,
        items=c_int32,
        n=c_int32,
        m=c_int32,
        heads=c_int32,
        group=c_int32,
        all_heads=c_int32,
        logit_scale=c_float,
        tanh_scale=c_float,
        splits=c_void_p,
    )


class ForwardArguments(Struct):
    __slots__ = ()
    _fields_ = fields(
        _SOURCE_ALIGNMENT,
        inputs=Inputs,
        staged_out=Source,
        carry=c_void_p,
        out=c_void_p,
        lse=c_void_p,
        carries_lse=c_int32,
        write=c_int32,
        partials=c_void_p,
        arrivals=c_void_p,
    )


class Gradient(Struct):
    __slots__ = ()
    _fields_ = fields(data=c_void_p, strides=Strides)


class StridedInput(Struct):
    __slots__ = ()
    _fields_ = fields(data=c_void_p, strides=Strides)


class SeenKeys(Struct):
    __slots__ = ()
    _fields_ = fields(
        k=StridedInput,
        ranges=c_void_p,
        band_stride=c_int64,
        key_mask=c_void_p,
        unpadded=c_void_p,
        n=c_int32,
        m=c_int32,
    )


class Signal(Struct):
    __slots__ = ()
    _fields_ = fields(word=c_void_p, token=c_uint32)


class CentreArguments(Struct):
    __slots__ = ()
    _fields_ = fields(
        keys=SeenKeys, stored=c_void_p, units=c_int32, batch=c_int32, is_first=c_int32
    )


class BackwardArguments(Struct):
    __slots__ = ()
    _fields_ = fields(
        _SOURCE_ALIGNMENT,
        inputs=Inputs,
        dout=Source,
        statistics=c_void_p,
        dq=c_void_p,
        row_sums=c_void_p,
        stamps=c_void_p,
        dk=Gradient,
        dv=Gradient,
        padded_n=c_int32,
        heads_per_item=c_int32,
        period=c_int32,
        first_wave=c_int32,
        first_stamp=c_int32,
        scale=c_float,
        write=c_int32,
        rounded_dq=c_void_p,
        centres=CentreArguments,
        huge_logits=Signal,
    )


class DqSums(Struct):
    __slots__ = ()
    _fields_ = fields(
        data=c_void_p,
        stamps=c_void_p,
        row_sums=c_void_p,
        slots=c_int32,
        n=c_int32,
        padded_n=c_int32,
        heads=c_int32,
    )


class StatisticsArguments(Struct):
    __slots__ = ()
    _fields_ = fields(
        dq_sums=DqSums,
        out=StridedInput,
        dout=StridedInput,
        lse=c_void_p,
        dlse=c_void_p,
        true_dlse=c_void_p,
        sinks=c_void_p,
        statistics=c_void_p,
        deltas=c_void_p,
        logit_scale=c_float,
        huge_logits=Signal,
    )


class RoundingArguments(Struct):
    __slots__ = ()
    _fields_ = fields(
        dq_sums=DqSums,
        dq=c_void_p,
        keys=SeenKeys,
        stored=c_void_p,
        lse=c_void_p,
        sinks=c_void_p,
        batch=c_int32,
        group=c_int32,
        heads_per_block=c_int32,
        scale=c_float,
    )


class RowTensor(Struct):
    __slots__ = ()
    _fields_ = fields(data=c_void_p, strides=Strides)


class RowPair(Struct):
    __slots__ = ()
    _fields_ = fields(k=RowTensor, v=RowTensor)


class SumRowsArguments(Struct):
    __slots__ = ()
    _fields_ = fields(
        8,
        source=RowPair,
        target=RowPair,
        carry=RowPair,
        table=c_void_p,
        rows=c_int32,
        sources=c_int32,
        batch=c_int32,
        heads=c_int32,
        wide=c_int32,
    )
