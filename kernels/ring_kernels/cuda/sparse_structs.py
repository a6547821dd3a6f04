"""The sparse kernels' arguments. The C++ structs of the same names explain the fields."""

from ctypes import c_float, c_int32, c_int64, c_void_p

from ring_kernels.cuda.structs import _SOURCE_ALIGNMENT, Source, Strides, Struct, fields


class ListArguments(Struct):
    __slots__ = ()
    _fields_ = fields(
        indices=c_void_p,
        lengths=c_void_p,
        key_mask=c_void_p,
        rows=c_void_p,
        counts=c_void_p,
        lists=c_int32,
        lists_per_batch=c_int32,
        count=c_int32,
        block=c_int32,
        capacity=c_int32,
        m=c_int32,
    )


class LatentInputs(Struct):
    __slots__ = ()
    _fields_ = fields(
        _SOURCE_ALIGNMENT,
        q=Source,
        k=c_void_p,
        k_strides=Strides,
        rows=c_void_p,
        counts=c_void_p,
        counter=c_void_p,
        capacity=c_int32,
        lists_per_query=c_int32,
        items=c_int32,
        n=c_int32,
        heads=c_int32,
        group=c_int32,
        logit_scale=c_float,
    )


class LatentForwardArguments(Struct):
    __slots__ = ()
    _fields_ = fields(
        _SOURCE_ALIGNMENT, inputs=LatentInputs, sinks=c_void_p, out=c_void_p, lse=c_void_p
    )


class LatentBackwardArguments(Struct):
    __slots__ = ()
    _fields_ = fields(
        _SOURCE_ALIGNMENT,
        inputs=LatentInputs,
        dout=Source,
        out=c_void_p,
        out_strides=Strides,
        lse=c_void_p,
        dlse=c_void_p,
        delta=c_void_p,
        dq=c_void_p,
        dk=c_void_p,
        progress=c_void_p,
        m=c_int32,
        kv_heads=c_int32,
        scale=c_float,
    )


class IndexerArguments(Struct):
    __slots__ = ()
    _fields_ = fields(
        _SOURCE_ALIGNMENT,
        k=Source,
        q=c_void_p,
        q_strides=Strides,
        weights=c_void_p,
        key_mask=c_void_p,
        ranges=c_void_p,
        band_stride=c_int64,
        counter=c_void_p,
        lists=c_void_p,
        indices=c_void_p,
        scores=c_void_p,
        items=c_int32,
        batch=c_int32,
        n=c_int32,
        m=c_int32,
        heads=c_int32,
        d=c_int32,
        top_k=c_int32,
        capacity=c_int32,
    )
